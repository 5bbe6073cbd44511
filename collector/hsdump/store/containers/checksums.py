"""Checking a file's CRC-32s, and reading its stamp.

The stamp is a pair of hashes that ties a file to its dump, so that a stray or swapped file is
noticed. A safetensors file has both in its header. A torch file has the zip's own CRC-32s, and the
stamp in the zip's comment.
"""

from __future__ import annotations

import os
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from zlib_ng import zlib_ng

from hsdump.common.errors import DamagedError, is_the_machines_fault
from hsdump.common.lazy import torch
from hsdump.common.outages import raise_if_outage
from hsdump.store.containers.container import STAMP_KEY, STAMP_LENGTH
from hsdump.store.containers.mapping import read_into
from hsdump.store.containers.safetensors import TensorFile, held_open

_STAMP = re.compile(r"hsdump:([0-9a-f]{16})-([0-9a-f]{16})")

BLOCK_BYTES = 4 << 20  # smaller ones make threads wait for the GIL, and larger ones leave the cache
_NAME_LENGTHS_AT, _LOCAL_HEADER_BYTES = 26, 30

Inspector = Callable[[str, int, "torch.Tensor"], None]  # takes a name, a first row, and the rows


class Stamp(NamedTuple):
    settings_hash: str  # a hash of the settings and the engine that decide the states
    contents: str  # a hash of the file's conversations

    def __str__(self) -> str:
        return f"hsdump:{self.settings_hash}-{self.contents}"

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return None if the file has no stamp. Raise DamagedError for a bad safetensors header."""
        with held_open(path) as descriptor:
            if os.pread(descriptor, 1, 8) == b"{":
                text = str(TensorFile(path).facts.get(STAMP_KEY))
            else:
                start = max(os.fstat(descriptor).st_size - STAMP_LENGTH, 0)
                text = os.pread(descriptor, STAMP_LENGTH, start).decode("latin-1")
        match = _STAMP.fullmatch(text)
        return cls(*match.groups()) if match else None


def check_safetensors(path: Path, *, foreign: bool = False) -> None:
    """Raise DamagedError unless every checksum holds. A `foreign` file need not have any."""
    file = TensorFile(path)
    if file.facts or not foreign:
        check_tensors(file)


def check_tensors(file: TensorFile, inspect: Inspector | None = None) -> None:
    """Check each tensor's checksum, and pass each block of rows to `inspect` as it is read."""
    # Not through mmap, where a bad sector would kill the process with SIGBUS.
    with held_open(file.path) as descriptor:
        for name, entry in file.entries.items():
            size, crc, row = entry.stop - entry.start, 0, 0
            width = size // entry.shape[0] if size and entry.shape else 1
            step = max(BLOCK_BYTES // width, 1) * width
            for block in _blocks(file.path, descriptor, entry.start, size, step):
                crc = zlib_ng.crc32(block.numpy().data, crc)
                if inspect and entry.shape:
                    inspect(name, row, block.view(entry.dtype).view(-1, *entry.shape[1:]))
                row += len(block) // width
            file.check_crc(name, crc)


def check_zip(path: Path, *, foreign: bool = False) -> None:
    """Like `check_safetensors`, for a file of `torch.save`."""
    with path.open("rb") as raw:
        if foreign and raw.read(2) != b"PK":
            return  # torch's old format has no checksum, and gzip's is checked on loading
        try:
            records = zipfile.ZipFile(raw).infolist()
        except Exception as error:  # zipfile raises many kinds for a damaged directory
            raise_if_outage(error, path)  # zipfile hides an OSError behind its own error
            if is_the_machines_fault(error):
                raise
            raise DamagedError(f"{path} is cut short, or its zip directory is damaged") from None
        is_compressed = any(record.compress_type for record in records)
        has_checksums = any(record.CRC for record in records)  # torch can turn them off
        if foreign and (is_compressed or not has_checksums):
            return
        size = os.fstat(raw.fileno()).st_size
        for record in records:
            if not 0 <= record.header_offset <= size - _LOCAL_HEADER_BYTES:
                raise DamagedError(f"{path} has a damaged zip directory")
            raw.seek(record.header_offset + _NAME_LENGTHS_AT)
            start = raw.tell() + 4 + sum(struct.unpack("<2H", raw.read(4)))
            crc = 0
            for block in _blocks(path, raw.fileno(), start, record.file_size, BLOCK_BYTES):
                crc = zlib_ng.crc32(block.numpy().data, crc)
            if crc != record.CRC:
                raise DamagedError(f"{path} fails the checksum of {record.filename!r}")


def _blocks(
    path: Path, descriptor: int, start: int, size: int, step: int
) -> Iterator[torch.Tensor]:
    """Read a range of the file in blocks. They share one buffer, so each overwrites the last."""
    buffer = torch.empty(min(size, step), dtype=torch.uint8)
    for at in range(0, size, step):
        block = buffer[: size - at]
        try:
            read_into(descriptor, start + at, block)
        except EOFError:
            raise DamagedError(f"{path} is cut short") from None
        yield block
