"""Telling apart a file that is absent, one that is damaged, and one that cannot be used just now.

The last is an *outage*: the file server is away, a handle has gone stale, or the machine is out of
descriptors. It says nothing about the file, so it is waited out, and never called damage.

A network file system also caches "no such file", for up to a minute after another node has made
the file. Listings come from the server, so the functions here confirm every "no" by a listing.
"""

import asyncio
import contextlib
import errno
import math
import os
import stat
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from hsdump.common.errors import HsdumpError, OutageError
from hsdump.common.terminal import log

T = TypeVar("T")

DEFAULT_TIMEOUT = 600  # seconds; it is also the default of --timeout
CACHE_SECONDS = 65.0  # NFS trusts a cached lookup for at most 60 s, unless it is mounted otherwise
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0
STALE_HANDLE_RETRIES = 3  # opening again finds the file that has replaced the old one

# GlusterFS gives ENOTCONN, Lustre ESHUTDOWN, and a soft NFS mount EIO or ETIMEDOUT.
_PASSING = errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.EMFILE, errno.ENFILE
# Sockets give these too, so they count only where a file is named.
_PASSING_FOR_FILES = errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ECONNABORTED


def is_outage(error: BaseException | None) -> bool:
    """Whether this error, or one that led to it, may pass by itself."""
    if error is None or isinstance(error, OutageError):
        return error is not None
    if isinstance(error, OSError) and error.errno:
        return error.errno in (_PASSING + _PASSING_FOR_FILES if error.filename else _PASSING)
    # torch, Arrow and safetensors only quote the system's error.
    if quotes_outage(str(error)) and not isinstance(error, HsdumpError):
        return True
    return is_outage(error.__cause__ or error.__context__)


def quotes_outage(message: str) -> bool:
    return any(os.strerror(code) in message for code in _PASSING)


def raise_if_outage(error: BaseException, path: Path | str, verb: str = "read") -> None:
    """Call this before an error is blamed on the file at `path`."""
    if isinstance(error, OutageError):
        raise error
    if is_outage(error) or getattr(error, "errno", None) in _PASSING_FOR_FILES:
        cause = getattr(error, "strerror", None) or error
        raise OutageError(f"cannot {verb} {path} just now ({cause})") from error


@contextlib.contextmanager
def unless_outage(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but an outage is still raised."""
    try:
        yield
    except kinds as error:
        if is_outage(error):
            raise


class Patience:
    """Repeats an action until an outage has passed, for up to `seconds` from its first failure."""

    def __init__(self, seconds: float, gives_up: Callable[[], bool] = lambda: False) -> None:
        self._seconds, self._gives_up = seconds, gives_up

    def call(self, action: Callable[[], T]) -> T:
        pauses = self._pauses()
        while True:
            try:
                return action()
            except Exception as error:
                pause = pauses(error)
            time.sleep(pause)

    async def wait_for(self, action: Callable[[], Awaitable[T]]) -> T:
        pauses = self._pauses()
        while True:
            try:
                return await action()
            except Exception as error:
                pause = pauses(error)
            await asyncio.sleep(pause)

    def _pauses(self) -> Callable[[Exception], float]:
        """Return a function that gives the pause after each error, or raises that error."""
        began_at, has_told = None, False

        def pause_after(error: Exception) -> float:
            nonlocal began_at, has_told
            if not (is_outage(error) or _has_appeared(error)):
                raise error
            began_at = began_at or time.monotonic()
            waited = time.monotonic() - began_at
            outage = error if isinstance(error, OutageError) else OutageError(str(error))
            if waited >= self._seconds or self._gives_up():
                raise outage.after(waited) from error
            if not has_told and (waited > LONGEST_PAUSE or not outage.is_routine):
                limit = f" for up to {self._seconds:g} s" if self._seconds < math.inf else ""
                log(f"Waiting{limit}: {outage.fault}.")
                has_told = True
            return min(max(waited / 2, FIRST_PAUSE), LONGEST_PAUSE, self._seconds - waited)

        return pause_after


def if_present(path: Path, use: Callable[[Path], T]) -> T | None:
    """Return `use(path)`, or None if the file server confirms that there is no such file."""
    began_at, num_stale, pause = time.monotonic(), 0, 0.0
    while True:
        try:
            return use(path)
        except NotADirectoryError:
            return None
        except FileNotFoundError:
            if path.name not in _names_beside(path) or path.is_symlink():
                return None
            if time.monotonic() - began_at > CACHE_SECONDS:
                raise _hidden(path) from None
        except OSError as error:
            num_stale += 1
            if error.errno != errno.ESTALE or num_stale > STALE_HANDLE_RETRIES:
                raise_if_outage(error, path)
                raise
            _names_beside(path)
        time.sleep(pause)  # usually the listing has already refreshed the cache
        pause = min(2 * pause + FIRST_PAUSE, 1)


def exists(path: Path) -> bool:
    return if_present(path, os.stat) is not None


def is_file(path: Path | str) -> bool:
    """Like `os.path.isfile`, which would take an outage for absence. A "no" may be a cached one."""
    return stat.S_ISREG(_mode(path))


def is_folder(path: Path | str) -> bool:
    return stat.S_ISDIR(_mode(path))


def is_present(path: Path | str) -> bool:
    """Like `exists`, but without the listing, so a "no" may be a cached one."""
    return bool(_mode(path))


def is_taken(path: Path | str) -> bool:
    """Like `is_present`, but a link that leads nowhere counts too."""
    return bool(_mode(path, follow_links=False))


def read_if_present(path: Path) -> bytes | None:
    return if_present(path, Path.read_bytes)


def open_stored(path: Path) -> BinaryIO:
    """Open a file to read. A FileNotFoundError from here has been confirmed."""
    file = if_present(path, lambda path: path.open("rb"))
    if file is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return file


def list_folder(folder: Path) -> list[str]:
    """List a folder's names in sorted order. A missing folder has none."""
    return sorted(if_present(folder, os.listdir) or [])


def confirm_absent(paths: Iterable[Path]) -> None:
    """Raise OutageError if a listing shows any of these files, which could not be opened."""
    by_folder = defaultdict(set)
    for path in paths:
        by_folder[path.parent].add(path.name)
    for folder, names in by_folder.items():
        for name in names.intersection(list_folder(folder)):
            if not (folder / name).is_symlink():
                raise _hidden(folder / name)


def refresh_name(path: Path) -> None:
    """Make this node see the file that has this name now, if another node has replaced it."""
    with unless_outage(OSError, ValueError):
        _names_beside(Path(os.path.realpath(path)))


def _has_appeared(error: Exception) -> bool:
    """Whether the file that was not found is there now."""
    name = error.filename if isinstance(error, FileNotFoundError) else None
    try:
        return isinstance(name, str) and exists(Path(name))
    except (OSError, OutageError) as later:
        return is_outage(later)


def _mode(path: Path | str, *, follow_links: bool = True) -> int:
    with unless_outage(OSError, ValueError):
        return os.stat(path, follow_symlinks=follow_links).st_mode
    return 0


def _names_beside(path: Path) -> list[str]:
    with contextlib.suppress(PermissionError):  # a folder may be entered and yet not listed
        return if_present(path.parent, os.listdir) or []
    return []


def _hidden(path: Path) -> OutageError:
    return OutageError(f"cannot read {path} just now (it is listed, but this node cannot open it)")
