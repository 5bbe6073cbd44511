"""The faults that users see: each becomes one message and an exit status, never a traceback."""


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
    """Another library's error, short enough to quote inside a sentence."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
