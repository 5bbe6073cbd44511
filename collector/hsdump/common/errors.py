"""The errors that users see: each becomes one message and an exit status, never a traceback."""

import errno
import os

# The remedy for a damaged record that cannot be rebuilt.
RESTORE = "restore it from a copy, or start again in another --output-dir"
_OUT_OF_RESOURCES = errno.ENOMEM, errno.ENODEV


class HsdumpError(Exception):
    """The job could not be finished. What was committed is kept."""

    exit_status = 1


class UsageError(HsdumpError):
    """The call is wrong, or its settings differ from the dump's."""

    exit_status = 2


class StorageError(HsdumpError):
    """A file could not be written or synced."""


class OutageError(StorageError):
    """A file cannot be read or written just now, which says nothing against it. See outages.py."""

    is_routine = False  # a short wait for it is not worth a line in the log
    remedy = "Check the mount or disk, then run the same command again; what was committed is kept"

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.fault}. {self.remedy}"

    def after(self, seconds: float) -> "OutageError":
        return type(self)(f"{self.fault}, and {seconds:.0f} s of waiting did not help")


class DamagedError(HsdumpError):
    """A stored file is not what its format says."""


class EngineDownError(HsdumpError):
    """An engine died, hung or cannot be reached. Its work can go to another."""


def first_line(error: BaseException) -> str:
    """Shorten another library's error, so that it can be quoted inside a sentence."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def is_the_machines_fault(error: Exception) -> bool:
    """Whether a read failed because of the machine, and not because of the file."""
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)  # a damaged offset gives EINVAL
    if isinstance(error, MemoryError | ImportError):
        return True
    return any(os.strerror(code) in str(error) for code in _OUT_OF_RESOURCES)  # torch quotes them
