"""Reading one local file. Its first bytes decide the format; only CSV and TSV go by the name."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.common.outages import raise_if_outage, unless_outage
from hsdump.prepare.rows.json_rows import split_rows
from hsdump.prepare.rows.records import Payload
from hsdump.prepare.rows.table_rows import table_rows
from hsdump.prepare.rows.text_stream import BrokenFileError, is_compressed, read_text

_ARROW_MAGICS = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_TABLE_NAME = re.compile(r"\.[ct]sv(\.\w+)?$", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def file_fingerprint(path: Path) -> str:
    """Return the `file_stamp` of a readable file, so that a wrong name stops a job at once."""
    _magic(path)
    return file_stamp(path)


def file_stamp(path: Path) -> str:
    """Return a file's path, size and time, which change when its content may have changed."""
    stat = path.stat()
    return f"{path.resolve()}:{stat.st_size}:{stat.st_mtime_ns}"


def file_rows(path: Path, columns: Collection[str]) -> Iterator[Payload]:
    """Iterate over a file's rows. The names in `columns` identify the header of a CSV file.

    Raises UsageError on reaching damage that hides how many rows are lost.
    """
    magic = _magic(path)
    if not magic.startswith(_ARROW_MAGICS):
        return _text_rows(path, magic, columns)
    from hsdump.prepare.rows.arrow_rows import ipc_rows, parquet_rows

    if magic.startswith(b"PAR1"):
        return parquet_rows(path)
    return ipc_rows(path, is_stream=not magic.startswith(b"ARROW1"))


def holds_rows(path: Path) -> bool:
    """Whether a file begins like Parquet, Arrow or JSON rows, whatever its name."""
    with unless_outage(UsageError, BrokenFileError):
        magic = _magic(path)
        if magic.startswith(_ARROW_MAGICS):
            return True
        with contextlib.closing(read_text(path, magic)) as chunks:
            return bool(_JSON_START.match(next(chunks, "")))
    return False


def require_intact(path: Path) -> None:
    """Read a compressed file to its checksum, which alone shows whether its first rows are right.

    Raises UsageError. It is for a caller that uses rows before it has read them all.
    """
    _read_to_end(path, file_stamp(path))


@functools.lru_cache(maxsize=4096)
def _read_to_end(path: Path, stamp: str) -> None:
    magic = _magic(path)
    try:
        for _ in read_text(path, magic) if is_compressed(magic) else ():
            pass
    except BrokenFileError as error:
        raise UsageError(f"cannot use {path}: {error}") from None


def arrow_rows_at(path: Path, rows: Sequence[int]) -> Iterator[Payload] | None:
    """Read only these ascending rows of a Parquet or Arrow file. None for a text file."""
    magic = _magic(path)
    if not magic.startswith(_ARROW_MAGICS):
        return None
    from hsdump.prepare.rows.arrow_rows import ipc_rows_at, parquet_rows_at

    if magic.startswith(b"PAR1"):
        return parquet_rows_at(path, rows)
    return ipc_rows_at(path, rows, is_stream=not magic.startswith(b"ARROW1"))


def _text_rows(path: Path, magic: bytes, columns: Collection[str]) -> Iterator[Payload]:
    try:
        chunks = read_text(path, magic)
        first = next(chunks, "")
        text = itertools.chain([first], chunks)
        if _TABLE_NAME.search(path.name) and not _JSON_START.match(first):
            yield from table_rows(text, str(path), columns)
        else:
            yield from split_rows(text)
    except BrokenFileError as error:
        raise UsageError(f"cannot use {path}: {error}") from None


def _magic(path: Path) -> bytes:
    """Return a file's first bytes. Raises UsageError for what cannot hold rows."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file; save the rows to a file and name that")
        with path.open("rb") as stream:
            magic = stream.read(64)
    except OSError as error:
        raise_if_outage(error, path)
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if magic.startswith(b"PK\x03\x04"):
        raise UsageError(f"{path} is a zip archive; unpack it, or save a workbook as CSV")
    if magic.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is only a Git LFS pointer; fetch the data with `git lfs pull`")
    return magic
