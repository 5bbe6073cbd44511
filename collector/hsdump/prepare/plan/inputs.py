"""Which input each planned conversation came from, and whether this run names that input."""

import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from hsdump.common.outages import exists, is_folder, unless_outage
from hsdump.prepare.rows.sources import SUBSET_MARK, Source
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import ABSENT, PLANNED

# What `EarlierInputs.source_of` returns in place of a source's number.
_NOT_NAMED = -1
_DELETED = -2  # a file that has gone from a folder or a glob which this run names


class EarlierInputs:
    """Relates the inputs in a plan's ledger, by their `Source.identity`, to this run's sources."""

    def __init__(self, plan: Plan, sources: Sequence[Source], given: Sequence[str]) -> None:
        """`given` has the values of --input-file."""
        self._part = plan.parts[-1] if plan.parts else None
        self._numbers = {_resolved(source.identity): n for n, source in enumerate(sources)}
        self._file_names = {os.path.basename(source.path) for source in sources}
        self._given = [os.path.expanduser(name) for name in given]

    def identity_of(self, file: str, status: str, detail: str | None) -> str:
        """Return the input of a ledger line. What 0.1 kept without its row belongs to none."""
        assert self._part
        if status != PLANNED and (detail or status == ABSENT):
            return detail or ""
        return self._part.inputs.get(file) or _from_fingerprints(
            file, self._part.input.fingerprints
        )

    def source_of(self, identity: str) -> int:
        """Return the number of the source that is this input, or a negative one."""
        number = self._numbers.get(_resolved(identity))
        if number is not None:
            return number
        is_deleted = os.path.isabs(identity) and _is_gone(_without_subset(identity))
        return _DELETED if is_deleted and self._would_be_read(Path(identity)) else _NOT_NAMED

    def is_read(self, identity: str, *, is_mostly_found: bool) -> bool:
        """Whether this run reads the input, in its old place or in a new one.

        An input whose rows are mostly found has moved, if it is gone or a source has its file name.
        """
        source, path = self.source_of(identity), _without_subset(identity)
        if source != _NOT_NAMED:
            return True
        if not (path and is_mostly_found):
            return False
        return _is_gone(path) or Path(path).name in self._file_names

    def _would_be_read(self, path: Path) -> bool:
        for name in self._given:
            if is_folder(name):
                if path.resolve().is_relative_to(Path(name).resolve()):
                    return True
            elif any(_matches(each, Path(os.path.abspath(name))) for each in (path, *path.parents)):
                return True
        return False


def _matches(path: Path, pattern: Path) -> bool:
    if "**" in pattern.parts:
        return fnmatch.fnmatchcase(str(path), str(pattern).replace("**/", "*"))
    return path.match(str(pattern))


def _resolved(identity: str) -> str:
    return os.path.realpath(identity) if os.path.isabs(identity) else identity


def _without_subset(identity: str) -> str:
    return identity.partition(SUBSET_MARK)[0]


def _from_fingerprints(file: str, fingerprints: Sequence[str]) -> str:
    """Find the path of a file that 0.1 planned. It did not record a dataset's config and split."""
    tail = "/" + os.path.normpath(file).replace("../", "").lstrip("/")
    paths = [fingerprint.rsplit(":", 2)[0] for fingerprint in fingerprints]  # path:size:mtime
    if os.path.realpath(file) in paths:
        return os.path.realpath(file)
    return next((path for path in paths if path.endswith(tail)), file + SUBSET_MARK)


def _is_gone(path: str) -> bool:
    """Its rows are then removed, so neither an outage nor a cached "no" may decide this."""
    with unless_outage(OSError, ValueError):
        return not exists(Path(path))
    return True
