"""Reading the rows of all sources in batches, with a progress bar."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from hsdump.common.errors import HsdumpError
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.sources import Source

BATCH_ROWS = 64
_BATCH_CHARS = 2**20
_CHECK_SECONDS = 2

Batch = tuple[int, list[Record]]  # a source's number, and some of its rows


@dataclass(frozen=True)
class RowReader:
    sources: Sequence[Source]
    check: Callable[[], None] = lambda: None  # called every few seconds; it may raise to stop
    rows_read: dict[int, int] = field(default_factory=dict)  # how far, by source number

    @property
    def files(self) -> list[str]:
        return [source.name for source in self.sources]

    def batches(
        self,
        title: str,
        wanted_rows: Callable[[int], Iterator[int]] | None = None,
        limit: int | None = None,
    ) -> Iterator[Batch]:
        """Yield at most `limit` rows. `wanted_rows(source)` selects rows, in ascending order."""
        last_check = time.monotonic()
        with tqdm(desc=title, unit=" rows", disable=None, leave=False) as bar:
            for number, source in enumerate(self.sources):
                records = source.records(checked=limit is not None)
                if wanted_rows:
                    records = _select(records, wanted_rows(number))
                for batch in _batched(source.name, itertools.islice(records, limit)):
                    self.rows_read[number] = max(self.rows_read.get(number, 0), batch[-1].row + 1)
                    yield number, batch
                    bar.update(len(batch))
                    if limit is not None:
                        limit -= len(batch)
                    if time.monotonic() - last_check > _CHECK_SECONDS:
                        self.check()
                        last_check = time.monotonic()
                if limit == 0:
                    return


def _select(records: Iterator[Record], rows: Iterator[int]) -> Iterator[Record]:
    next_row = 0
    for row in rows:
        record = next(itertools.islice(records, row - next_row, None), None)
        if record is None:
            raise OSError("it has become shorter while it was read")
        yield record
        next_row = row + 1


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
