"""A range of a file as a tensor of bytes that the caller may change freely.

Each call makes its own copy-on-write mapping, so a change reaches neither the file nor another
read. Python's mmap would hold a descriptor for as long as the tensor lives; this holds none.
"""

import ctypes
import mmap
import os
import sys
import weakref

import torch

MIN_MAPPED_BYTES = 1 << 17  # below this a plain read is cheaper
MAX_MAPPINGS = 16384  # Linux allows a process 65,530; later items are copied instead

_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_live: set[int] = set()


def private_bytes(descriptor: int, offset: int, size: int) -> torch.Tensor:
    """The range must lie within the file: touching a mapping past its end kills the process."""
    if size >= MIN_MAPPED_BYTES and len(_live) < MAX_MAPPINGS:
        mapped = _map(descriptor, offset, size)
        if mapped is not None:
            return mapped
    data = torch.empty(size, dtype=torch.uint8)
    read_into(descriptor, offset, data)
    return data


def read_into(descriptor: int, offset: int, target: torch.Tensor) -> None:
    view = target.numpy().data
    while view:
        count = os.preadv(descriptor, [view], offset)
        if not count:
            raise EOFError
        view, offset = view[count:], offset + count


def _map(descriptor: int, offset: int, size: int) -> torch.Tensor | None:
    lead = offset % mmap.ALLOCATIONGRANULARITY
    length, access = lead + size, mmap.PROT_READ | mmap.PROT_WRITE
    address = _LIBC.mmap(None, length, access, mmap.MAP_PRIVATE, descriptor, offset - lead)
    if address == -1:  # some object-store mounts cannot map
        return None
    buffer = (ctypes.c_uint8 * size).from_address(address + lead)
    _live.add(address)
    weakref.finalize(buffer, _unmap, address, length).atexit = False
    # Linux then reads ahead in megabytes, and maps as much at each fault.
    if sys.platform != "linux" or _LIBC.madvise(address, length, mmap.MADV_HUGEPAGE):
        _LIBC.madvise(address, length, mmap.MADV_WILLNEED)
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _unmap(address: int, length: int) -> None:
    _live.discard(address)
    _LIBC.munmap(address, length)
