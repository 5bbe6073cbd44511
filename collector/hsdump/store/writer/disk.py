"""A file on its way to the disk: written under a temporary name, then synced and linked."""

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

# A feed's folder has this suffix. It lies in shared memory, so nothing is reserved or synced there.
FEED_FOLDER_SUFFIX = ".hsdump-feed"

_LIBC = ctypes.CDLL(None, use_errno=True)


def sync_names(root: Path, names: Iterable[str]) -> None:
    """Sync the folders of committed files, so that their names survive a power cut."""
    if root.suffix != FEED_FOLDER_SUFFIX:
        for folder in {(root / name).parent for name in names}:
            with commit.storage_errors(folder):
                commit.sync(folder)


class PendingFile:
    """A file of a known size that nobody can see before `commit`."""

    def __init__(self, root: Path, name: str, size: int) -> None:
        temp = commit.temp_path(root)
        self._temp, self._final = temp, root / name
        self._is_durable = root.suffix != FEED_FOLDER_SUFFIX
        # The buffered descriptor, then the direct one if there is one.
        self._descriptors = [os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)]
        self._direct = False
        if not self._is_durable:
            return
        try:
            _reserve(self._descriptors[0], size)
        except OSError:
            self.discard()
            raise
        with contextlib.suppress(OSError, AttributeError):  # not every file system has O_DIRECT
            self._descriptors.append(os.open(temp, os.O_WRONLY | os.O_DIRECT))
            self._direct = True

    def write(self, offset: int, rows: np.ndarray) -> None:
        """Write rows [rows, bytes per row]. Several threads may call this, in any order.

        It bypasses or flushes the page cache, since a flush at the end would stall the engine.
        """
        data = rows.reshape(-1).data
        is_aligned = not (rows.shape[1] % PAGE or offset % PAGE or rows.ctypes.data % PAGE)
        if self._direct and is_aligned:
            try:
                return _write_all(self._descriptors[1], data, offset)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._direct = False
        _write_all(self._descriptors[0], data, offset)
        if self._is_durable:
            _start_flush(self._descriptors[0], offset, rows.size)

    def commit(self, rest: Iterable[tuple[int, bytes]]) -> None:
        """Write the remaining bytes, by offset, and name the file. The first writer wins."""
        descriptor = self._descriptors[0]
        for offset, data in rest:
            _write_all(descriptor, data, offset)
        if self._is_durable:
            os.fsync(descriptor)
            _start_flush(descriptor, 0, 0)
        self._close()
        commit.link(self._temp, self._final)

    def discard(self) -> None:
        """Close and remove the temporary file. Call it also after `commit`. It never raises."""
        with contextlib.suppress(OSError):
            self._close()
        with contextlib.suppress(OSError):
            self._temp.unlink()

    def _close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def _start_flush(descriptor: int, offset: int, size: int) -> None:
    """Ask Linux to start writing these pages back, and to drop those that are clean."""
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
