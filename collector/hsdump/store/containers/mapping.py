"""Parts of a file, joined, as a tensor of bytes that the caller may change freely.

Each call makes its own copy-on-write mapping, so a change reaches neither the file nor another
read. Python's mmap would hold a descriptor for as long as the tensor lives; this holds none.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence

import numpy as np

from hsdump.common.lazy import torch

Extent = tuple[int, int]  # an offset and a size

MIN_MAPPED_BYTES = 1 << 17  # below this a plain read is cheaper
MAX_MAPPINGS = 16384  # Linux allows a process 65,530; later items are copied instead
_MAP_FIXED, _FAILED = 0x10, -1

_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_live: set[int] = set()  # the address of every mapped extent


def private_bytes(descriptor: int, extents: Sequence[Extent]) -> torch.Tensor:
    """The extents must lie within the file: touching a mapping past its end kills the process."""
    total = sum(size for _, size in extents)
    # Pages can be mapped side by side, so a shared prefix costs no copy if rows are whole pages.
    joinable = len(extents) == 1 or not any(n % mmap.PAGESIZE for pair in extents for n in pair)
    affordable = total >= MIN_MAPPED_BYTES and len(_live) + len(extents) <= MAX_MAPPINGS
    if joinable and affordable and (mapped := _map(descriptor, extents, total)) is not None:
        return mapped
    data = fresh_tensor([total], torch.uint8)
    for (offset, _), part in zip(extents, data.split([n for _, n in extents]), strict=True):
        read_into(descriptor, offset, part)
    return data


def block_rows(states: torch.Tensor) -> int:
    """How many rows to take at once as float32: few for a CPU's cache, many for a GPU's cores."""
    return max((1 << 18 if states.is_cpu else 1 << 24) // max(math.prod(states.shape[1:]), 1), 1)


def fresh_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None
) -> torch.Tensor:
    """`torch.empty`, but from NumPy, which asks for huge pages and so takes far fewer faults."""
    if device and device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(data).view(dtype).view(shape)


def read_into(descriptor: int, offset: int, target: torch.Tensor) -> None:
    view = target.numpy().data
    while view:
        count = os.preadv(descriptor, [view], offset)
        if not count:
            raise EOFError
        view, offset = view[count:], offset + count


def _map(descriptor: int, extents: Sequence[Extent], total: int) -> torch.Tensor | None:
    """None if the system refuses, as some object-store mounts do."""
    lead = extents[0][0] % mmap.PAGESIZE  # zero when there are several extents
    length, access = lead + total, mmap.PROT_READ | mmap.PROT_WRITE
    # The last extent is usually the longest. Map around it, so that it can use huge pages.
    origin = max(extents[-1][0] + extents[-1][1] - length, 0)
    base = _LIBC.mmap(None, length, access, mmap.MAP_PRIVATE, descriptor, origin)
    if base == _FAILED:
        return None
    buffer = (ctypes.c_uint8 * total).from_address(base + lead)
    places = (base + np.cumsum([0, *(size for _, size in extents[:-1])])).tolist()
    _live.update(places)
    weakref.finalize(buffer, _unmap, places, length).atexit = False
    for place, (offset, size) in zip(places, extents, strict=True):
        if offset - lead != origin + place - base:
            flags = mmap.MAP_PRIVATE | _MAP_FIXED  # replaces part of our own mapping
            if _LIBC.mmap(place, size, access, flags, descriptor, offset) == _FAILED:
                return None
    # Linux then reads ahead in megabytes, and maps as much at each fault.
    if sys.platform != "linux" or _LIBC.madvise(base, length, mmap.MADV_HUGEPAGE):
        _LIBC.madvise(base, length, mmap.MADV_WILLNEED)
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _unmap(places: list[int], length: int) -> None:
    _live.difference_update(places)
    _LIBC.munmap(places[0], length)
