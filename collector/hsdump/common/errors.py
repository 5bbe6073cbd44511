"""The errors that users see: each becomes one message and an exit status, never a traceback."""

import errno
import os

# The remedy for a damaged record that cannot be rebuilt.
RESTORE = "restore it from a copy, or start again in another --output-dir"
_OUT_OF_RESOURCES = errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENODEV, errno.EIO


class HsdumpError(Exception):
    """The job could not be finished. What was committed is kept."""

    exit_status = 1


class UsageError(HsdumpError):
    """The call is wrong, or its settings differ from the dump's."""

    exit_status = 2


class StorageError(HsdumpError):
    """A file could not be written or synced."""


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
