"""A file that `torch.load(weights_only=True)` reads, laid out before its tensors exist.

`torch.save` wants every tensor whole in memory. Its format is an uncompressed zip of a small
pickle and one record per tensor, so each row can be written straight to its place instead.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hsdump.common.dtypes import ELEMENTS
from hsdump.common.lazy import torch
from hsdump.store.containers.container import PAGE, STAMP_LENGTH, TensorSpec, round_up

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_ZIP64, _DOS_EPOCH, _SEE_EXTRA = 45, 0x21, 0xFFFFFFFF  # sizes always take zip64's 64-bit fields
_LOCAL_EXTRA_BYTES, _CENTRAL_EXTRA_BYTES, _END_BYTES = 24, 28, 98


@dataclass(frozen=True)
class _ZipRecord:
    name: bytes
    header_at: int
    data_at: int
    size: int
    content: bytes | str  # its bytes, or the name of its tensor


class TorchFile:
    def __init__(self, tensors: Mapping[str, TensorSpec], texts: Mapping[str, str]) -> None:
        self._records: list[_ZipRecord] = []
        self._end = 0
        small = {"data.pkl": _pickle(tensors, texts), "byteorder": b"little", "version": b"3\n"}
        for name, content in small.items():
            self._add(name, len(content), content, 64)
        self.offsets = {
            name: self._add(
                f"data/{key}", spec.nbytes, name, 64 if spec.element == "int64" else PAGE
            )
            for key, (name, spec) in enumerate(tensors.items())
        }
        entries = (_CENTRAL.size + len(r.name) + _CENTRAL_EXTRA_BYTES for r in self._records)
        self.size = self._end + sum(entries) + _END_BYTES + STAMP_LENGTH

    def _add(self, name: str, size: int, content: bytes | str, alignment: int) -> int:
        path = f"archive/{name}".encode()
        data_at = round_up(self._end + _LOCAL.size + len(path) + _LOCAL_EXTRA_BYTES, alignment)
        self._records.append(_ZipRecord(path, self._end, data_at, size, content))
        self._end = data_at + size
        return data_at

    def framing(self, crcs: Mapping[str, int], stamp: str = "") -> list[tuple[int, bytes]]:
        pieces, directory = [], b""
        for record in self._records:
            name, size, content = record.name, record.size, record.content
            crc, data = (
                (crcs[content], b"") if isinstance(content, str) else (zlib.crc32(content), content)
            )
            shared = _ZIP64, 0, 0, 0, _DOS_EPOCH, crc, _SEE_EXTRA, _SEE_EXTRA, len(name)
            extra_bytes = record.data_at - record.header_at - _LOCAL.size - len(name)
            padding = extra_bytes - _LOCAL_EXTRA_BYTES
            extra = struct.pack("<2H2Q2sH", 1, 16, size, size, b"FB", padding) + bytes(padding)
            local = _LOCAL.pack(b"PK\3\4", *shared, extra_bytes) + name + extra
            pieces.append((record.header_at, local + data))
            rest = _CENTRAL_EXTRA_BYTES, 0, 0, 0, 0, _SEE_EXTRA
            directory += _CENTRAL.pack(b"PK\1\2", _ZIP64, *shared, *rest) + name
            directory += struct.pack("<2H3Q", 1, 24, size, size, record.header_at)
        comment = stamp.ljust(STAMP_LENGTH).encode()
        return [*pieces, (self._end, directory + self._ending(len(directory)) + comment)]

    def _ending(self, directory_bytes: int) -> bytes:
        count = len(self._records)
        where = count, count, directory_bytes
        return (
            struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _ZIP64, _ZIP64, 0, 0, *where, self._end)
            + struct.pack("<4sIQI", b"PK\6\7", 0, self._end + directory_bytes, 1)
            + struct.pack(
                "<4s4H2IH", b"PK\5\6", 0, 0, *where, min(self._end, _SEE_EXTRA), STAMP_LENGTH
            )
        )


@dataclass(frozen=True)
class _Storage:
    key: int
    spec: TensorSpec


@dataclass(frozen=True)
class _Tensor:
    storage: _Storage

    def __reduce__(self) -> tuple[Any, ...]:
        shape = self.storage.spec.shape
        strides = tuple(max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape)))
        arguments: tuple[Any, ...] = self.storage, 0, shape, strides, False, OrderedDict()
        return torch._utils._rebuild_tensor_v2, arguments


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, _Storage):
            return None
        spec = value.spec
        storage = getattr(torch, str(ELEMENTS[spec.element].storage_class))
        return "storage", storage, str(value.key), "cpu", math.prod(spec.shape)


def _pickle(tensors: Mapping[str, TensorSpec], texts: Mapping[str, str]) -> bytes:
    stand_ins = {name: _Tensor(_Storage(key, tensors[name])) for key, name in enumerate(tensors)}
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=2).dump({**stand_ins, **texts})
    return buffer.getvalue()
