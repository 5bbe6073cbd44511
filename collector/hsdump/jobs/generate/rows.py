"""A generation job's input rows, and the outcome of answering one."""

import json
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import xxhash

from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.sources import Source


@dataclass
class Row:
    index: int  # from 0, over the non-blank rows of all sources
    file: str
    record: Record
    id: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.record.row}"

    @cached_property
    def digest(self) -> int:
        """A hash of the row's content and index."""
        text = str(self.record.payload).encode(errors="backslashreplace")
        return xxhash.xxh3_64_intdigest(text, seed=self.index)


@dataclass(frozen=True)
class Sample:
    """One reply, as the progress log counts it."""

    tokens: int
    closed: bool = True  # False if its chain of thought never ended
    answered: bool | None = None  # None where no answer is looked for


@dataclass
class Outcome:
    """A row's output lines, which are saved all or not at all."""

    lines: list[dict[str, Any]]
    samples: list[Sample] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # added up in GenerationSummary.counts

    @cached_property
    def data(self) -> bytes:
        return b"".join(map(json_line, self.lines))


def json_line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n"
    for separator in "\x85\u2028\u2029":  # str.splitlines would cut the line at these
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def read_rows(sources: Iterable[Source], limit: int | None = None) -> Generator[Row, None, None]:
    records = ((source.name, record) for source in sources for record in source.records())
    return (Row(index, *found) for index, found in enumerate(islice(records, limit)))
