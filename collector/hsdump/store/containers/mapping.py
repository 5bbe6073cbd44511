"""Reading ranges of a file into one tensor of bytes, which the caller may change freely.

Each call makes its own copy-on-write mapping, so a change reaches neither the file nor another
read. It calls libc, since Python's mmap would keep a descriptor open for as long as a tensor lives.
"""

from __future__ import annotations

import ctypes
import errno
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
_MAP_FIXED, _MADV_POPULATE_READ, _FAILED = 0x10, 22, -1

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_live: set[int] = set()  # the address of every mapped extent


def private_bytes(descriptor: int, extents: Sequence[Extent]) -> torch.Tensor:
    """Join the extents into one tensor, by mapping them or else by reading them."""
    total = sum(size for _, size in extents)
    # Pages can be mapped side by side, so a shared prefix costs no copy if rows are whole pages.
    joinable = len(extents) == 1 or not any(n % mmap.PAGESIZE for pair in extents for n in pair)
    affordable = total >= MIN_MAPPED_BYTES and len(_live) + len(extents) <= MAX_MAPPINGS
    if joinable and affordable:
        mapped = _map(descriptor, extents, total)
        if mapped is not None:
            return mapped
    data = fresh_tensor([total], torch.uint8)
    for (offset, _), part in zip(extents, data.split([n for _, n in extents]), strict=True):
        read_into(descriptor, offset, part)
    return data


def block_rows(states: torch.Tensor) -> int:
    """Choose how many rows to convert to float32 at once: few for a CPU's cache, many for a GPU."""
    block_values = 1 << 18 if states.is_cpu else 1 << 24
    row_values = max(math.prod(states.shape[1:]), 1)
    return max(block_values // row_values, 1)


def fresh_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None
) -> torch.Tensor:
    """Like `torch.empty`, but NumPy allocates it: its huge pages take far fewer faults."""
    if device and device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(data).view(dtype).view(shape)


def read_into(descriptor: int, offset: int, target: torch.Tensor) -> None:
    """Fill `target` from the file. Raise EOFError if the file ends first."""
    view = target.numpy().data
    while view:
        count = os.preadv(descriptor, [view], offset)
        if not count:
            raise EOFError
        view, offset = view[count:], offset + count


def _map(descriptor: int, extents: Sequence[Extent], total: int) -> torch.Tensor | None:
    """Map the extents side by side. Return None if that fails, as on some object-store mounts."""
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
    return torch.frombuffer(buffer, dtype=torch.uint8) if _page_in(base, length) else None


def _page_in(base: int, length: int) -> bool:
    """Read a mapping's pages now, and say if that worked. Touching one that fails is a SIGBUS."""
    if sys.platform != "linux" or not _LIBC.madvise(base, length, _MADV_POPULATE_READ):
        return True
    return ctypes.get_errno() == errno.EINVAL  # Linux before 5.14 has no such call


def _unmap(places: list[int], length: int) -> None:
    _live.difference_update(places)
    _LIBC.munmap(places[0], length)
