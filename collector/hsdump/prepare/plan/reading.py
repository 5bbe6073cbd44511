"""A pass over the input, in batches of rows."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from hsdump.common.errors import HsdumpError
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.sources import Source

Batch = tuple[int, list[Record]]  # a source's number, and some of its rows

BATCH_ROWS = 64
_BATCH_CHARS = 2**20
_CHECK_SECONDS = 2


@dataclass(frozen=True)
class RowReader:
    sources: Sequence[Source]
    check: Callable[[], None] = lambda: None  # called now and then; it may raise to end the pass

    @property
    def files(self) -> list[str]:
        return [source.name for source in self.sources]

    def batches(
        self,
        title: str,
        rows_of: Callable[[int], Iterator[int]] | None = None,
        limit: int | None = None,
    ) -> Iterator[Batch]:
        """`rows_of` lists the rows of a source that are wanted, in order."""
        checked = time.monotonic()
        with tqdm(desc=title, unit=" rows", disable=None, leave=False) as bar:
            for number, source in enumerate(self.sources):
                records = _only(source.records(), rows_of(number)) if rows_of else source.records()
                for batch in _batched(source.name, itertools.islice(records, limit)):
                    yield number, batch
                    bar.update(len(batch))
                    limit = None if limit is None else limit - len(batch)
                    if time.monotonic() - checked > _CHECK_SECONDS:
                        self.check()
                        checked = time.monotonic()
                if limit == 0:
                    return


def _only(records: Iterator[Record], rows: Iterator[int]) -> Iterator[Record]:
    at = 0
    for row in rows:
        if (record := next(itertools.islice(records, row - at, None), None)) is None:
            raise OSError("it has become shorter while it was read")
        yield record
        at = row + 1


def _batched(name: str, records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, chars = [], 0
    try:
        for record in records:
            batch.append(record)
            chars += record.size
            if len(batch) >= BATCH_ROWS or chars >= _BATCH_CHARS:
                yield batch
                batch, chars = [], 0
    except OSError as error:  # the caller would report it as a failed write
        raise HsdumpError(
            f"cannot read {name}: {error.strerror or error}. Mend that and run the same command "
            "again"
        ) from error
    if batch:
        yield batch
