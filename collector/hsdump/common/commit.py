"""Giving files their final names: write elsewhere, sync, link, sync the folder.

A final name therefore means complete. The first writer wins, so no lock is needed.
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
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if full else "Make the folder writable"
        remedy = "Check the disk" if error.errno == errno.EIO else remedy
        raise StorageError(
            f"cannot write {path}: {error.strerror or error}. {remedy}, then run the same "
            "command again; what was committed is kept"
        ) from error


@functools.cache
def _host() -> str:
    """Names the space in which our pid means something: containers can share a host name."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(name.encode()):08x}"


def temp_path(root: Path) -> Path:
    """A fresh name inside the folder `root` that says who owns it and matches no trainer's glob."""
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
    """Bring a derived file up to date. One that already is stays untouched."""
    with contextlib.suppress(FileNotFoundError):
        if final.read_bytes() == data:
            return
    commit_bytes(root, final, data, replace=True)


def remove_dead_temps(root: Path) -> None:
    """Remove what killed writers left behind, and nothing of a live one's."""
    with contextlib.suppress(OSError):
        for path in _temps(root):
            with contextlib.suppress(OSError):
                if _is_dead(path):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def temp_bytes(root: Path) -> int:
    """The disk space of unfinished files. It comes free, or becomes part of the dump."""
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
    """Sorted names; none if the folder does not exist yet."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
