"""Writing and reading safetensors files that have a CRC-32 for every tensor.

A file's `facts` are hsdump's own metadata: a JSON object under METADATA_KEY in the header.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from hsdump.common.dtypes import ELEMENTS, Element
from hsdump.common.errors import DamagedError
from hsdump.common.lazy import torch
from hsdump.store.containers.container import PAGE, STAMP_KEY, STAMP_LENGTH, TensorSpec, round_up
from hsdump.store.containers.mapping import Extent, private_bytes

METADATA_KEY, METADATA_CRC_KEY = "hsdump", "hsdump_crc32"

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ELEMENTS = {element.safetensors_code: element for element in ELEMENTS.values()}
_held: ContextVar[tuple[Path, int] | None] = ContextVar("held", default=None)


@contextlib.contextmanager
def held_open(path: Path) -> Iterator[int]:
    """Yield a descriptor to read by offset. Blocks inside this one, in this thread, share it.

    On a network file system each `open` is a call to the server, so wrap a series of reads in this.
    """
    held = _held.get()
    if held and held[0] == path:
        yield held[1]
        return
    with path.open("rb", buffering=0) as file:
        outer = _held.set((path, file.fileno()))
        try:
            yield file.fileno()
        finally:
            _held.reset(outer)


def facts_checksum(facts: str) -> str:
    return f"{zlib_ng.crc32(facts.encode()):08x}"


class SafetensorsFile:
    """The layout of a file to write. Its header, with the checksums, is written last."""

    def __init__(self, tensors: Mapping[str, TensorSpec], facts: Mapping[str, Any]) -> None:
        self._facts = facts
        self._entries: dict[str, Any] = {}
        end = 0
        for name, spec in tensors.items():
            start, end = end, end + spec.nbytes
            code = ELEMENTS[spec.element].safetensors_code
            self._entries[name] = {"dtype": code, "shape": spec.shape, "data_offsets": [start, end]}
        longest = self._header(dict.fromkeys(tensors, 2**32 - 1), "0" * STAMP_LENGTH)
        self._start = round_up(8 + len(longest), PAGE)
        self.offsets = {n: self._start + e["data_offsets"][0] for n, e in self._entries.items()}
        self.size = self._start + end

    def framing(self, crcs: Mapping[str, int], stamp: str = "") -> list[tuple[int, bytes]]:
        length = self._start - 8
        return [(0, struct.pack("<Q", length) + self._header(crcs, stamp).ljust(length))]

    def _header(self, crcs: Mapping[str, int], stamp: str) -> bytes:
        checks = {"crc32": crcs} | ({STAMP_KEY: stamp} if stamp else {})
        facts = json.dumps({**self._facts, **checks}, separators=(",", ":"))
        metadata = {METADATA_KEY: facts}
        if self._facts.get("format_version", 1) > 1:
            metadata[METADATA_CRC_KEY] = facts_checksum(facts)
        header = {"__metadata__": metadata, **self._entries}
        return json.dumps(header, separators=(",", ":")).encode()


@dataclass(frozen=True)
class TensorEntry:
    element: Element
    shape: tuple[int, ...]
    start: int  # in the file
    stop: int

    @property
    def dtype(self) -> torch.dtype:
        return self.element.dtype


class TensorFile:
    """A file to read, whose header has been checked against its size. It holds no descriptor.

    Any flaw is a DamagedError.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with held_open(path) as descriptor:
            size = os.fstat(descriptor).st_size
            length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
            if length > MAX_HEADER_BYTES:
                raise DamagedError(f"{path} has a damaged header")
            if 8 + length > size:
                raise DamagedError(f"{path} is cut short: it ends inside its header")
            header = os.pread(descriptor, length, 8)
        try:
            self.entries, self.facts, self._size = _parse(header)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise DamagedError(f"{path} has a damaged header") from None
        self._check_size(size)

    def entry(self, name: str) -> TensorEntry:
        if name not in self.entries:
            raise DamagedError(f"{self.path} has no tensor {name!r}")
        return self.entries[name]

    def read(self, name: str) -> torch.Tensor:
        entry = self.entry(name)
        return self._load([(entry.start, entry.stop - entry.start)], entry.dtype, entry.shape)

    def read_integers(self, name: str) -> list[int]:
        """Read a table of int64 without torch, whose import takes seconds."""
        entry = self.entry(name)
        size = entry.stop - entry.start
        with held_open(self.path) as descriptor:
            data = os.pread(descriptor, size, entry.start)
        if entry.element != ELEMENTS["int64"] or len(data) != size:
            raise DamagedError(f"{self.path} has a damaged {name!r}")
        return np.frombuffer(data, "<i8").tolist()

    def read_checked(self, name: str) -> torch.Tensor:
        tensor = self.read(name)
        self.check_crc(name, zlib_ng.crc32(tensor.numpy().tobytes()))
        return tensor

    def check_crc(self, name: str, crc: int) -> None:
        if self.facts.get("crc32", {}).get(name) != crc:
            raise DamagedError(f"{self.path} fails the checksum of {name!r}")

    def rows(self, name: str, ranges: Sequence[tuple[int, int]]) -> torch.Tensor:
        """Read and join rows of a tensor, given pairs of a first row and a number of rows."""
        entry = self.entry(name)
        limit = entry.shape[0] if entry.shape else 0
        if not ranges or any(row < 0 or n <= 0 or row + n > limit for row, n in ranges):
            raise DamagedError(f"{self.path} points at rows that {name!r} does not have")
        width, total = (entry.stop - entry.start) // limit, sum(count for _, count in ranges)
        extents = [(entry.start + row * width, count * width) for row, count in ranges]
        return self._load(extents, entry.dtype, (total, *entry.shape[1:]))

    def _load(
        self, extents: list[Extent], dtype: torch.dtype, shape: tuple[int, ...]
    ) -> torch.Tensor:
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        with held_open(self.path) as descriptor:
            self._check_size(os.fstat(descriptor).st_size)
            try:
                data = private_bytes(descriptor, extents)
            except EOFError:
                raise DamagedError(f"{self.path} is cut short") from None
        if data.data_ptr() % dtype.itemsize:
            data = data.clone()
        return data.view(dtype).view(shape)

    def _check_size(self, size: int) -> None:
        if size != self._size:
            flaw = "is cut short" if size < self._size else "is too long"
            raise DamagedError(f"{self.path} {flaw}: it has {size:,} bytes, not {self._size:,}")


def _parse(header: bytes) -> tuple[dict[str, TensorEntry], dict[str, Any], int]:
    """Return the tensors, hsdump's facts if there are any, and the size that the file must have."""
    document = json.loads(header.decode())
    metadata = document.pop("__metadata__", None) or {}
    text = metadata.get(METADATA_KEY, "{}")
    facts = json.loads(text)
    if metadata.get(METADATA_CRC_KEY) not in (None, facts_checksum(text)):
        raise ValueError("the facts fail their checksum")
    if not isinstance(facts.get("crc32", {}), dict):
        raise ValueError("no checksums")
    entries, base = {}, 8 + len(header)
    end = base
    for name, spec in sorted(document.items(), key=lambda item: item[1]["data_offsets"]):
        element, shape = _ELEMENTS[spec["dtype"]], tuple(spec["shape"])
        if not all(type(n) is int and n >= 0 for n in (*shape, *spec["data_offsets"])):
            raise ValueError("not a size")
        start, stop = (base + offset for offset in spec["data_offsets"])
        if start != end or stop - start != math.prod(shape) * element.size:
            raise ValueError("the tensors do not tile the file")
        entries[name], end = TensorEntry(element, shape, start, stop), stop
    return entries, facts, end
