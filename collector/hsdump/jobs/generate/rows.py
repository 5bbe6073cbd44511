"""The input rows of `generate`, `batch` and `readout`, and the answer to one."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import xxhash

from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.sources import Source
from hsdump.store.replies.records import Outcome


@dataclass
class Row:
    """A row as the plan stores it, so that workers need no input file."""

    index: int  # from 0, over the non-blank rows of all sources
    digest: int  # of its content and index
    file: str
    row: int
    path: str  # of its own file, beside which its images lie
    table_columns: Sequence[str]
    data: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    has_crashed: bool = False  # it has killed a server in an earlier run
    error: RowError | None = None  # why it is in no unit

    @classmethod
    def of(cls, record: Record, file: str = "", index: int = 0) -> Self:
        text = str(record.payload).encode(errors="backslashreplace")
        digest, path = xxhash.xxh3_64_intdigest(text, seed=index), str(record.place[0].absolute())
        row = cls(index, digest, file, record.row, path, record.table_columns)
        try:
            row.data = record.load()
        except RowError as error:
            row.error = error
        return row

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.row}"

    def outcome(self, **fields: Any) -> Outcome:
        return Outcome(self.index, self.digest, self.file, self.row, self.id, **fields)

    def unanswered(self, status: str, reason: str, detail: str, **fields: Any) -> Outcome:
        detail = detail.encode(errors="backslashreplace").decode()
        return self.outcome(status=status, reason=reason, detail=detail, **fields)


@dataclass(frozen=True)
class Sample:
    """One reply, as the progress log counts it."""

    tokens: int
    closed: bool = True  # False if its chain of thought never ended
    answered: bool | None = None  # None where no answer is looked for


@dataclass
class RowAnswer:
    """A row's output lines, which are saved all or not at all."""

    lines: list[dict[str, Any]]
    samples: list[Sample] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # added up in GenerationSummary.counts
    left_out: tuple[str, str] = "", ""  # the reason and the detail, if there is no line

    def outcome(self, row: Row) -> Outcome:
        totals = self.counts | {"tokens": sum(sample.tokens for sample in self.samples)}
        if not self.lines:
            return row.unanswered("skipped", *self.left_out, totals=totals)
        return row.outcome(text=b"".join(map(json_line, self.lines)).decode(), totals=totals)


def json_line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n"
    for separator in "\x85\u2028\u2029":  # str.splitlines would cut the line at these
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def read_rows(sources: Iterable[Source]) -> Iterator[Row]:
    records = ((record, source.name) for source in sources for record in source.records())
    return (Row.of(*found, index) for index, found in enumerate(records))
