"""A file's text in chunks, whatever its compression and Unicode encoding."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hsdump.common.text import decode_chunks

_CHUNK_BYTES = 1 << 16
_DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


class StreamDamage(Exception):
    """Nothing more can be read. All the text before the damage has been given out."""


def _open_zstd(path: Path) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(path.open("rb"), "zstd")


_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a skippable frame
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def read_text(path: Path, magic: bytes) -> Iterator[str]:
    """Bytes that are not UTF-8 become lone surrogates, so they spoil only their own row."""
    try:
        yield from decode_chunks(_read_bytes(path, magic), strict=False)
    except UnicodeError as error:
        raise StreamDamage(error) from None


def _read_bytes(path: Path, magic: bytes) -> Iterator[bytes]:
    opener = next((opener for start, opener in _OPENERS.items() if magic.startswith(start)), None)
    chunks_read = 0
    with opener(path) if opener else path.open("rb") as stream:
        try:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk
                chunks_read += 1
        except _DECOMPRESSION_ERRORS as error:
            if opener is None or getattr(error, "errno", None):
                raise  # the disk's fault, not the content's: another try may succeed
            if rest := _salvage(opener(path), chunks_read):
                yield rest
            raise StreamDamage(error) from None


def _salvage(stream: Any, chunks_read: int) -> bytes:
    """A failed read drops what it had decompressed, so go over that chunk again bytewise."""
    rest = bytearray()
    with stream, suppress(*_DECOMPRESSION_ERRORS):
        for _ in range(chunks_read):
            stream.read(_CHUNK_BYTES)
        while len(rest) < _CHUNK_BYTES and (byte := stream.read(1)):
            rest += byte
    return bytes(rest)
