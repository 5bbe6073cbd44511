"""Files on a disk: written under a temporary name, past the page cache, then synced and linked."""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hsdump.common import commit
from hsdump.store.containers.container import PAGE
from hsdump.store.writer.sinks.base import PendingFile, Sink


class Disk(Sink):
    name = "disk"
    is_default = True

    @classmethod
    def takes(cls, root: Path) -> bool:
        return True

    def create(self, name: str, size: int) -> PendingFile:
        return _TempFile(commit.temp_path(self.root), self.root / name, size)

    def sync(self, names: Iterable[str]) -> None:
        for folder in {(self.root / name).parent for name in names}:
            with commit.storage_errors(folder):
                commit.sync(folder)


class _TempFile(PendingFile):
    def __init__(self, temp: Path, final: Path, size: int) -> None:
        self._temp, self._final = temp, final
        # The buffered one, then the direct one if there is one.
        self._descriptors = [os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)]
        self._direct = False
        try:
            _reserve(self._descriptors[0], size)
        except OSError:
            self.discard()
            raise
        with contextlib.suppress(OSError, AttributeError):  # not every file system has O_DIRECT
            self._descriptors.append(os.open(temp, os.O_WRONLY | os.O_DIRECT))
            self._direct = True

    def write(self, offset: int, rows: np.ndarray) -> None:
        """Keep the page cache from filling: a flush at the end would stall the engine."""
        data = rows.reshape(-1).data
        if self._direct and not (rows.shape[1] % PAGE or offset % PAGE or rows.ctypes.data % PAGE):
            try:
                return write_all(self._descriptors[1], data, offset)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._direct = False
        write_all(self._descriptors[0], data, offset)
        _start_flush(self._descriptors[0], offset, rows.size)

    def commit(self, rest: Iterable[tuple[int, bytes]]) -> None:
        descriptor = self._descriptors[0]
        for offset, data in rest:
            write_all(descriptor, data, offset)
        os.fsync(descriptor)
        _start_flush(descriptor, 0, 0)
        self._close()
        commit.link(self._temp, self._final)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._close()
        with contextlib.suppress(OSError):
            self._temp.unlink()

    def _close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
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
