"""One local file. Its first bytes decide how it is read, and only a table needs its name."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.prepare.rows.json_rows import split_rows
from hsdump.prepare.rows.records import Payload
from hsdump.prepare.rows.table_rows import table_rows
from hsdump.prepare.rows.text_stream import StreamDamage, read_text

_ARROW_MAGICS = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_TABLE_NAME = re.compile(r"\.[ct]sv(\.\w+)?$", re.IGNORECASE)


def file_fingerprint(path: Path) -> str:
    """Checks that the file can be read, so that a wrong name stops a job before it starts."""
    _magic(path)
    return file_stamp(path)


def file_stamp(path: Path) -> str:
    """Changes when the content may have."""
    stat = path.stat()
    return f"{path.resolve()}:{stat.st_size}:{stat.st_mtime_ns}"


def file_rows(path: Path, columns: Collection[str]) -> Iterator[Payload]:
    """A table's header is the line that has some of these `columns`."""
    magic = _magic(path)
    if not magic.startswith(_ARROW_MAGICS):
        if _TABLE_NAME.search(path.name) and not _starts_as_json(read_text(path, magic)):
            return table_rows(read_text(path, magic), str(path), columns)
        return split_rows(read_text(path, magic))
    from hsdump.prepare.rows.arrow_rows import ipc_rows, parquet_rows

    if magic.startswith(b"PAR1"):
        return parquet_rows(path)
    return ipc_rows(path, is_stream=not magic.startswith(b"ARROW1"))


def arrow_rows_at(path: Path, rows: Sequence[int]) -> Iterator[Payload] | None:
    """Some ascending rows, without reading the others. None for a file of text."""
    if not (magic := _magic(path)).startswith(_ARROW_MAGICS):
        return None
    from hsdump.prepare.rows.arrow_rows import ipc_rows_at, parquet_rows_at

    if magic.startswith(b"PAR1"):
        return parquet_rows_at(path, rows)
    return ipc_rows_at(path, rows, is_stream=not magic.startswith(b"ARROW1"))


def _starts_as_json(chunks: Iterator[str]) -> bool:
    with contextlib.suppress(StreamDamage):
        return bool(re.match(r'\s*(\[\s*)?\{\s*"', next(chunks, "")))
    return False


def _magic(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file; save the rows to a file and name that")
        with path.open("rb") as stream:
            magic = stream.read(64)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if magic.startswith(b"PK\x03\x04"):
        raise UsageError(f"{path} is a zip archive; unpack it, or save a workbook as CSV")
    if magic.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is only a Git LFS pointer; fetch the data with `git lfs pull`")
    return magic
