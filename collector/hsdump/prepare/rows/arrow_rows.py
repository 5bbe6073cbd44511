"""The rows of Parquet and Arrow files, a few at a time."""

import mmap
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from hsdump.common.errors import UsageError
from hsdump.prepare.rows.conversation import RowError, unsupported
from hsdump.prepare.rows.records import JsonObject, Payload, parse_json

_BATCH_ROWS = 64


def _open_parquet(stream: BinaryIO) -> Any:
    return pq.ParquetFile(
        stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


def parquet_rows(path: Path) -> Iterator[Payload]:
    """Yield a Parquet file's rows. Each row of a damaged row group is a RowError.

    Raises UsageError if its index is damaged, as then nothing shows how many rows are lost.
    """
    with path.open("rb") as stream:
        try:
            file = _open_parquet(stream)
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"cannot use {path}: {_damage(error)}") from None
        for group in range(file.num_row_groups):
            left = file.metadata.row_group(group).num_rows
            try:
                for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    yield from _table_rows(batch)
                    left -= len(batch)
            except (pa.ArrowException, OSError) as error:
                detail = _damage(error)
                yield from (RowError("bad_json", detail) for _ in range(left))


def parquet_rows_at(path: Path, rows: Sequence[int]) -> Iterator[Payload]:
    """Yield these ascending rows of a Parquet file, reading only their row groups."""
    with path.open("rb") as stream:
        file, start = _open_parquet(stream), 0
        for group in range(file.num_row_groups):
            stop = start + file.metadata.row_group(group).num_rows
            wanted = [row - start for row in rows if start <= row < stop]
            if wanted:
                yield from _pick(file.iter_batches(_BATCH_ROWS, [group], use_threads=False), wanted)
            start = stop


def ipc_rows_at(path: Path, rows: Sequence[int], *, is_stream: bool) -> Iterator[Payload]:
    """Yield these ascending rows of an Arrow file. It is mapped, so other batches cost little."""
    with path.open("rb") as stream:
        mapped = pa.py_buffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    return _pick(_ipc_batches(mapped, is_stream), rows)


def _pick(batches: Iterable[Any], rows: Sequence[int]) -> Iterator[Payload]:
    start = 0
    for batch in batches:
        for row in rows[bisect_left(rows, start) : bisect_left(rows, start + len(batch))]:
            yield from _table_rows(batch.slice(row - start, 1))
        start += len(batch)
        if start > rows[-1]:
            return


def _ipc_batches(source: Any, is_stream: bool) -> Iterable[Any]:
    if is_stream:
        return pa.ipc.open_stream(source)
    file = pa.ipc.open_file(source)
    return map(file.get_batch, range(file.num_record_batches))


def ipc_rows(path: Path, *, is_stream: bool) -> Iterator[Payload]:
    """Yield an Arrow file's rows. Raises UsageError on reaching any damage."""
    with path.open("rb") as stream:
        try:
            for batch in _ipc_batches(stream, is_stream):
                batch.validate(full=True)
                for start in range(0, len(batch), _BATCH_ROWS):
                    yield from _table_rows(batch.slice(start, _BATCH_ROWS))
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"cannot use {path}: {_damage(error)}") from None


def _table_rows(table: Any) -> list[Payload]:
    """Convert a table to rows. A value that cannot be converted costs only its row."""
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
    """Return a function that parses the JSON fields in values of this type, if it has any.

    `datasets` stores a field of mixed types as Arrow's JSON type, which arrives as text.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: None if text is None else _with_own_nulls(parse_json(text))
    if pa.types.is_struct(kind):
        inner = {field.name: decode for field in kind if (decode := _json_decoder(field.type))}
        if inner:
            return lambda row: row and row | {key: inner[key](row[key]) for key in inner}
    elif hasattr(kind, "value_field") and (decode_item := _json_decoder(kind.value_type)):
        return lambda items: items and [decode_item(item) for item in items]
    return None


def _with_own_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_own_nulls, value))
    return JsonObject(value) if isinstance(value, dict) else value


def _damage(error: Exception) -> str:
    if getattr(error, "errno", None):
        raise error  # the disk's fault, not the content's: another try may succeed
    return f"the file is cut or corrupt ({error}); copy or download it again"
