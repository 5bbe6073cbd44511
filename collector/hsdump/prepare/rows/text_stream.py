"""Reading a text file in chunks, whatever its compression and Unicode encoding."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from hsdump.common.text import decode_chunks

_CHUNK_BYTES = 1 << 16


class BrokenFileError(Exception):
    """A file cannot be split into rows. The message gives the line, the cause and the remedy."""


def _open_zstd(path: Path) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(path.open("rb"), "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {  # by a file's first bytes
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a skippable frame
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def is_compressed(magic: bytes) -> bool:
    return magic.startswith(tuple(_DECOMPRESSORS))


def read_text(path: Path, magic: bytes) -> Generator[str, None, None]:
    """Yield the text of a file that starts with the bytes `magic`. Raises BrokenFileError.

    Bytes that are not UTF-8 become lone surrogates, so they spoil only their own row.
    """
    opener = next((o for start, o in _DECOMPRESSORS.items() if magic.startswith(start)), None)
    line = 1
    with opener(path) if opener else path.open("rb") as stream:
        try:
            for text in decode_chunks(iter(lambda: stream.read(_CHUNK_BYTES), b""), strict=False):
                line += text.count("\n")
                yield text
        except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise  # the disk's fault, not the content's: another try may succeed
            raise BrokenFileError(
                f"reading stopped at line {line}, as the file is cut or corrupt ({error}); "
                "copy or download it again"
            ) from None
