"""The rows of Parquet and Arrow files, a few at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hsdump.inputs.conversation import RowError, unsupported
from hsdump.inputs.records import Payload, parse_json

_BATCH_ROWS = 64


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
                for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    yield from _table_rows(batch)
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
                for start in range(0, len(batch), _BATCH_ROWS):
                    yield from _table_rows(batch.slice(start, _BATCH_ROWS))
        except (pa.ArrowException, OSError) as error:
            yield _damage(error, "any rows from here on are lost")


def _table_rows(table: Any) -> list[Payload]:
    try:
        rows = table.to_pylist()
        decode = _json_decoder(pa.struct(table.schema))
        return [decode(row) for row in rows] if decode else rows
    except (ValueError, OverflowError, RowError) as error:  # text that is not UTF-8, a wild date
        if len(table) > 1:
            return [row for at in range(len(table)) for row in _table_rows(table.slice(at, 1))]
        if isinstance(error, RowError):
            return [error]
        return [unsupported(f"a value cannot be read ({error}); mend or remove the row")]


def _json_decoder(kind: Any) -> Callable[[Any], Any] | None:
    """Fields of Arrow's JSON type, which `datasets` uses for mixed types, arrive as JSON text."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: None if text is None else parse_json(text)
    if pa.types.is_struct(kind):
        inner = {field.name: decode for field in kind if (decode := _json_decoder(field.type))}
        if inner:
            return lambda row: row and row | {key: inner[key](row[key]) for key in inner}
    elif hasattr(kind, "value_field") and (decode_item := _json_decoder(kind.value_type)):
        return lambda items: items and [decode_item(item) for item in items]
    return None


def _damage(error: Exception, loss: str) -> RowError:
    if getattr(error, "errno", None):
        raise error  # the disk's fault, not the content's: another try may succeed
    return RowError(
        "bad_json", f"the file is cut or corrupt ({error}), and {loss}; copy or download it again"
    )
