"""Atomic commits: write under a temporary name, sync, link to the final name, sync the folder.

A file that has its final name is therefore complete. The first writer wins, so no lock is needed.
"""

import contextlib
import errno
import functools
import os
import random
import re
import shutil
import socket
import stat
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from hsdump.common.errors import OutageError, StorageError
from hsdump.common.outages import exists, is_outage, list_folder, raise_if_outage, read_if_present

TEMP_FOLDER = ".partial"
FOREIGN_TEMP_SECONDS = 3600  # another host's file is dead once it has been idle for this long
MAX_LIVE_FILES_SEEN = 8
_LINK_PAUSES = 0.02, 0.2
_NO_HARD_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}
_TEMP_NAME = re.compile(r"[0-9a-f]{8}-\d+-[0-9a-f]{12}\.tmp")


@contextlib.contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a StorageError that names the path and a remedy."""
    try:
        yield
    except OSError as error:
        raise_if_outage(error, path, "write")
        if _missed_a_folder_that_is_there(error, path):
            raise OutageError(
                f"cannot write {path} just now (a new folder did not show)"
            ) from error
        remedy = "Make the folder writable"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space"
        raise StorageError(
            f"cannot write {path}: {error.strerror or error}. {remedy}, then run the same "
            "command again; what was committed is kept"
        ) from error


def _missed_a_folder_that_is_there(error: OSError, path: Path) -> bool:
    """A cached "no such file" can come back after a listing has dropped it, as on MooseFS."""
    if not (isinstance(error, FileNotFoundError) and error.filename):
        return False
    source, target = Path(error.filename), Path(error.filename2 or error.filename)
    is_ours = (
        TEMP_FOLDER in source.parts or path in (target, target.parent) or target == path.parent
    )
    return is_ours and exists(target.resolve().parent)


@functools.cache
def _host() -> str:
    """Identify the processes whose ids this one can look up.

    Machines can share a host name, and containers a kernel. Every Linux gives its first pid
    namespace the same number.
    """
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += Path("/proc/sys/kernel/random/boot_id").read_text()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(name.encode()):08x}"


def temp_path(root: Path) -> Path:
    """Make a new temporary name under `root`. It names this process, and no trainer loads it."""
    make_folder(root / TEMP_FOLDER, durable=False)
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


def make_folder(folder: Path, *, durable: bool = True) -> None:
    """Create a folder, so that it survives a power cut. Other nodes may do so at the same time."""
    if folder.is_dir():
        return
    make_folder(folder.parent, durable=durable)
    try:
        folder.mkdir()
    except FileExistsError:
        if not (exists(folder) and folder.is_dir()):  # `exists` gets past this node's cached "no"
            raise
    except FileNotFoundError as error:
        if folder.parent.is_dir():  # so this is no cached "no": /proc refuses in this way
            raise PermissionError(errno.EACCES, error.strerror, str(folder)) from None
        raise
    if durable:
        sync(folder.parent)


def make_file(path: Path) -> None:
    """Create an empty file unless there is one. Other nodes may do so at the same time."""
    try:
        path.open("ab").close()
    except FileExistsError:  # MooseFS says so while this node has the file cached as absent
        if not exists(path):
            raise


def link(temp: Path, final: Path) -> bool:
    """Move a synced file to its final name, unless that is taken. Return whether it was free."""
    make_folder(final.parent)
    try:
        _link_despite_blips(temp, final)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if exists(final):
            return False
        temp.rename(final)
    finally:
        temp.unlink(missing_ok=True)
    return True


def _link_despite_blips(temp: Path, final: Path) -> None:
    """Try a few times, since giving this file up means computing its states again."""
    for pause in _LINK_PAUSES:
        try:
            return os.link(temp, final)
        except OSError as error:
            if not is_outage(error):
                raise
        time.sleep(pause)
    os.link(temp, final)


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
    if read_if_present(final) != data:
        commit_bytes(root, final, data, replace=True)


def remove_dead_temps(root: Path) -> None:
    """Remove the temporary files of dead processes."""
    with contextlib.suppress(OSError, OutageError):
        temps = _temps(root)
        for path in temps:
            if path.name.startswith(_host()):
                _remove_if(_is_dead, path)
        remove_idle([p for p in temps if not p.name.startswith(_host())], FOREIGN_TEMP_SECONDS)


def remove_idle(paths: Sequence[Path], seconds: float) -> None:
    """Remove those of other workers' files that have not changed for this long.

    It stops once it has met a few that are in use, or else each of N workers would look at N files.
    """
    num_kept = 0
    for path in random.SystemRandom().sample(paths, len(paths)):
        num_kept += not _remove_if(lambda path: _is_idle(path, seconds), path)
        if num_kept == MAX_LIVE_FILES_SEEN:
            return


def _remove_if(is_due: Callable[[Path], bool], path: Path) -> bool:
    with contextlib.suppress(OSError):
        if is_due(path):
            remove: Callable[[Path], None] = shutil.rmtree if path.is_dir() else os.unlink
            remove(path)
            return True
    return False


def _is_idle(path: Path, seconds: float) -> bool:
    """Look into a folder only if it seems idle: this node would cache its files' present sizes."""
    since = time.time() - seconds
    return path.stat().st_mtime < since and _last_change(path) < since


def _last_change(path: Path) -> float:
    status = path.stat()
    parts = path.iterdir() if stat.S_ISDIR(status.st_mode) else ()
    return max([status.st_mtime, *(part.stat().st_mtime for part in parts)])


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
    pid, changed = path.name.split("-")[1], _last_change(path)
    try:
        owner = psutil.Process(int(pid))
        # A process that started after the file was written has only been given the same pid.
        reused = owner.create_time() > changed + 60
        return reused or owner.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
