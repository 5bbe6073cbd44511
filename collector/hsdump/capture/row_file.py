"""One output file, filled row by row, in any order, from any thread, then committed."""

import contextlib
import ctypes
import errno
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from hsdump.files import commit
from hsdump.files.container import PAGE
from hsdump.formats.contents import Contents


class RowFile:
    """Opens on the first write. The caller must not commit or discard while a write is running."""

    def __init__(self, root: Path, final: Path, contents: Callable[[], Contents]) -> None:
        self.final = final
        self._root, self._make_contents = root, contents
        self._lock = threading.Lock()
        self._temp: Path | None = None
        self._descriptors: list[int] = []  # the buffered one, then the direct one if there is one
        self._direct = False
        self._extents: dict[str, list[tuple[int, int, int]]] = defaultdict(list)

    def write(self, first_row: int, tensors: Mapping[str, np.ndarray]) -> None:
        """Store the same rows of each tensor, given as bytes [rows, bytes per row]."""
        with commit.storage_errors(self.final):
            with self._lock:
                if self._temp is None:
                    self._open()
            for name, rows in tensors.items():
                if (held := self._contents.held.get(name)) is not None:
                    held[first_row : first_row + len(rows), :, 0] = rows.view(held.dtype)
                elif rows.size:
                    offset = self._contents.container.offsets[name] + first_row * rows.shape[1]
                    crc = zlib_ng.crc32(rows.data)
                    self._write_through(rows, offset)
                    with self._lock:
                        self._extents[name].append((offset, rows.size, crc))

    def commit(self) -> int:
        """Finish, sync and name the file; return its size. The caller syncs the folder."""
        assert self._temp is not None
        container, descriptor = self._contents.container, self._descriptors[0]
        crcs = dict.fromkeys(container.offsets, 0)
        try:
            with commit.storage_errors(self.final):
                for name, extents in self._extents.items():
                    for _, size, crc in sorted(extents):
                        crcs[name] = zlib_ng.crc32_combine(crcs[name], crc, size)
                for name, array in self._contents.held.items():
                    data = array.tobytes()
                    crcs[name] = zlib_ng.crc32(data)
                    _write_all(descriptor, data, container.offsets[name])
                for offset, data in container.framing(crcs):
                    _write_all(descriptor, data, offset)
                os.fsync(descriptor)
                _start_flush(descriptor, 0, 0)
                self._close()
                commit.link(self._temp, self.final)
        finally:
            self.discard()
        return container.size

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._close()
        if self._temp:
            with contextlib.suppress(OSError):
                self._temp.unlink()

    def _open(self) -> None:
        self._close()  # another thread may have failed half-way through
        self._contents = self._make_contents()
        temp = commit.temp_path(self._root)
        self._descriptors.append(os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        self._temp = temp
        _reserve(self._descriptors[0], self._contents.container.size)
        with contextlib.suppress(OSError, AttributeError):  # not every file system has O_DIRECT
            self._descriptors.append(os.open(temp, os.O_WRONLY | os.O_DIRECT))
            self._direct = True

    def _close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _write_through(self, rows: np.ndarray, offset: int) -> None:
        """Keep the page cache from filling: a flush at the end would stall the engine."""
        data = rows.reshape(-1).data
        if self._direct and not (rows.shape[1] % PAGE or offset % PAGE or rows.ctypes.data % PAGE):
            try:
                return _write_all(self._descriptors[1], data, offset)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._direct = False
        _write_all(self._descriptors[0], data, offset)
        _start_flush(self._descriptors[0], offset, rows.size)


def _write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def _start_flush(descriptor: int, offset: int, size: int) -> None:
    """Linux starts writing these pages back, and drops those that are clean."""
    with contextlib.suppress(OSError, AttributeError):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def _reserve(descriptor: int, size: int) -> None:
    # Not posix_fallocate: where the file system cannot reserve, that writes every block instead.
    if sys.platform == "linux":
        if _LIBC.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)) == 0:
            return
        if (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(number, os.strerror(number))
    os.ftruncate(descriptor, size)


_LIBC = ctypes.CDLL(None, use_errno=True)
