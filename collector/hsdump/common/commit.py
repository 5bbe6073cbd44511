"""Atomic commits: write under a temporary name, sync, link to the final name, sync the folder.

A file that has its final name is therefore complete. The first writer wins, so no lock is needed.
"""

import contextlib
import errno
import functools
import os
import re
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from hsdump.common.errors import StorageError

TEMP_FOLDER = ".partial"
FOREIGN_TEMP_SECONDS = 3600  # another host's file is dead once it has been idle for this long
_NO_HARD_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}
_TEMP_NAME = re.compile(r"[0-9a-f]{8}-\d+-[0-9a-f]{12}\.tmp")


@contextlib.contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a StorageError that names the path and a remedy."""
    try:
        yield
    except OSError as error:
        remedy = "Make the folder writable"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space"
        elif error.errno == errno.EIO:
            remedy = "Check the disk"
        raise StorageError(
            f"cannot write {path}: {error.strerror or error}. {remedy}, then run the same "
            "command again; what was committed is kept"
        ) from error


@functools.cache
def _host() -> str:
    """Identify this host and its pid namespace, since containers can share a host name."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(name.encode()):08x}"


def temp_path(root: Path) -> Path:
    """Make a new temporary name under `root`. It names this process, and no trainer loads it."""
    (root / TEMP_FOLDER).mkdir(parents=True, exist_ok=True)
    return root / TEMP_FOLDER / f"{_host()}-{os.getpid()}-{os.urandom(6).hex()}.tmp"


def sync(path: Path) -> None:
    """Sync a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync folders
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder so that it survives a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def link(temp: Path, final: Path) -> bool:
    """Move a synced file to its final name, unless that is taken. Return whether it was free."""
    make_folder(final.parent)
    try:
        os.link(temp, final)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if final.exists():
            return False
        temp.rename(final)
    finally:
        temp.unlink(missing_ok=True)
    return True


def commit_bytes(root: Path, final: Path, data: bytes, *, replace: bool = False) -> bool:
    """Commit a small file somewhere under `root`. Return whether this call's bytes won."""
    with storage_errors(final):
        temp = temp_path(root)
        try:
            with temp.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if replace:
                make_folder(final.parent)
                temp.replace(final)
            won = replace or link(temp, final)
        finally:
            temp.unlink(missing_ok=True)
        sync(final.parent)
        return won


def commit_if_changed(root: Path, final: Path, data: bytes) -> None:
    """Replace a file, unless it already holds these bytes."""
    with contextlib.suppress(FileNotFoundError):
        if final.read_bytes() == data:
            return
    commit_bytes(root, final, data, replace=True)


def remove_dead_temps(root: Path) -> None:
    """Remove the temporary files of dead processes."""
    with contextlib.suppress(OSError):
        for path in _temps(root):
            with contextlib.suppress(OSError):
                if not _is_dead(path):
                    continue
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()


def temp_bytes(root: Path) -> int:
    """Sum the disk space of temporary files, which will be freed or become part of the dump."""
    total = 0
    for path in _temps(root):
        with contextlib.suppress(OSError):
            total += path.stat().st_blocks * 512
    return total


def _temps(root: Path) -> list[Path]:
    folder = root / TEMP_FOLDER
    return [folder / name for name in list_folder(folder) if _TEMP_NAME.fullmatch(name)]


def _is_dead(path: Path) -> bool:
    host, pid, _ = path.name.split("-", 2)
    changed = max(part.stat().st_mtime for part in [path, *path.glob("*")])
    if host != _host():
        return time.time() - changed > FOREIGN_TEMP_SECONDS
    try:
        owner = psutil.Process(int(pid))
        # A process that started after the file was written has only been given the same pid.
        reused = owner.create_time() > changed + 60
        return reused or owner.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def list_folder(folder: Path) -> list[str]:
    """List a folder's names in sorted order. A missing folder has none."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
