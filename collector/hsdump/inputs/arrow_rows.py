"""The rows of Parquet and Arrow files, a few at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hsdump.inputs.conversation import RowError, unsupported
from hsdump.inputs.records import Payload

BATCH_ROWS = 64


def parquet_rows(path: Path) -> Iterator[Payload]:
    with path.open("rb") as stream:
        try:
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            yield _damage(error, "all its rows are lost")
            return
        for group in range(file.num_row_groups):
            left = file.metadata.row_group(group).num_rows
            try:
                for batch in file.iter_batches(BATCH_ROWS, [group], use_threads=False):
                    yield from table_rows(batch)
                    left -= len(batch)
            except (pa.ArrowException, OSError) as error:
                lost = _damage(error, "this row is lost")
                yield from (RowError(lost.reason, lost.detail) for _ in range(left))


def ipc_rows(path: Path, *, is_stream: bool) -> Iterator[Payload]:
    with path.open("rb") as stream:
        try:
            if is_stream:
                batches = pa.ipc.open_stream(stream)
            else:
                file = pa.ipc.open_file(stream)
                batches = map(file.get_batch, range(file.num_record_batches))
            for batch in batches:
                batch.validate(full=True)
                for start in range(0, len(batch), BATCH_ROWS):
                    yield from table_rows(batch.slice(start, BATCH_ROWS))
        except (pa.ArrowException, OSError) as error:
            yield _damage(error, "any rows from here on are lost")


def table_rows(table: Any) -> list[Payload]:
    try:
        return table.to_pylist()
    except (ValueError, OverflowError) as error:  # a string that is not UTF-8, a wild date
        if len(table) == 1:
            return [unsupported(f"a value cannot be read ({error}); mend or remove the row")]
        return [row for index in range(len(table)) for row in table_rows(table.slice(index, 1))]


def _damage(error: Exception, loss: str) -> RowError:
    if getattr(error, "errno", None):
        raise error  # the disk's fault, not the content's: another try may succeed
    return RowError(
        "bad_json", f"the file is cut or corrupt ({error}), and {loss}; copy or download it again"
    )
