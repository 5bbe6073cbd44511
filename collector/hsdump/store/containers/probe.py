"""Testing that a file system can do what a dump needs. Mounts of object stores often cannot."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from hsdump.common.commit import storage_errors, temp_path
from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.store.containers.container import PAGE

_ADVICE = "dump to a disk, and copy the folder when it is done"
_UNSUPPORTED = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EXDEV}
_UPLOADS_LATER = "fuse.rclone"


def probe_file_system(root: Path) -> None:
    """Raise UsageError if a dump cannot be written in `root`."""
    with storage_errors(root):
        folder, renamed = temp_path(root), temp_path(root)
        try:
            folder.mkdir()
            with (folder / "first").open("xb", buffering=0) as file:
                with _needs(root, "set a file's size in advance"):
                    os.ftruncate(file.fileno(), 2 * PAGE)
                with _needs(root, "write a file out of order"):
                    os.pwrite(file.fileno(), b"b" * PAGE, PAGE)
                    os.pwrite(file.fileno(), b"a" * PAGE, 0)
                    os.fsync(file.fileno())
            with _needs(root, "rename files and folders"):
                (folder / "first").rename(folder / "second")
                folder.rename(renamed)
            with _needs(root, "read back what was written"):
                if (renamed / "second").read_bytes() != b"a" * PAGE + b"b" * PAGE:
                    raise OSError(errno.EINVAL, "other bytes")
        finally:
            for path in (folder, renamed):
                shutil.rmtree(path, ignore_errors=True)
    if _file_system_type(root) == _UPLOADS_LATER:
        log(
            f"warning: rclone uploads a file only after it is closed, so a commit in {root} can be "
            f"lost with this machine. To be safe, {_ADVICE}"
        )


@contextlib.contextmanager
def _needs(root: Path, ability: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise UsageError(
            f"the file system of {root} cannot {ability} ({error.strerror}), like most mounts of "
            f"an object store: {_ADVICE}"
        ) from None


def _file_system_type(root: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    place = root.resolve()
    return next((mounts[path] for path in (place, *place.parents) if path in mounts), "")
