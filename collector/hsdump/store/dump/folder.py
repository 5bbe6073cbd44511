"""A dump's folder: its settings, its format, and which conversations it holds.

A conversation counts as dumped when a commit of its unit lists it, and its file exists. A record in
failures/ only says why a conversation is not dumped. One that was removed from its input is neither
dumped, lost nor failed, whatever is on the disk.
"""

import functools
import json
import os
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from hsdump.common.commit import commit_bytes, storage_errors
from hsdump.common.errors import DamagedError
from hsdump.common.outages import if_present, list_folder
from hsdump.common.tasks import check_all
from hsdump.store.dump.names import FAILURES
from hsdump.store.dump.ownership import refuse_view, starts_like
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import REMOVED
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats import FORMATS
from hsdump.store.formats.base import Format
from hsdump.store.states.layout import StateSpec

CACHED_COMMITS = 2**17  # a job surveys its dump several times, and a monitor repeatedly

_FAILURE_NAME = re.compile(r"(\d+)-(\d+)\.json")
_FAILURE_START = b'{"unit": '


@dataclass(frozen=True)
class Failure:
    unit: int
    reason: str
    detail: str


@dataclass(frozen=True, eq=False)
class Survey:
    """A snapshot of which conversations a dump holds."""

    plan: Plan  # read after the commits, so it has all their units even while a job runs
    committed: dict[int, list[Path]]  # each unit's commits
    bytes: int  # that the commits hold that were read
    failures: dict[int, Failure]  # by conversation index
    # The arrays have an entry for each conversation.
    units: np.ndarray
    dumped: np.ndarray
    lost: np.ndarray  # it was committed, but its file is gone or its commit cannot be read
    pass_numbers: np.ndarray  # of the first commit that lists it
    is_read: np.ndarray  # false outside the share that was surveyed, where `dumped` is presumed


class Dump:
    def __init__(self, root: Path) -> None:
        self.root = Path(root).absolute()
        refuse_view(self.root)
        self.settings = DumpSettings.of(self.root)
        self.format = FORMATS[self.settings.format](self.root, self.settings.spec)
        self._failures = self.root / FAILURES

    def plan(self) -> Plan:
        """Read the plan again, since a running job may have extended it."""
        return Plan(self.root)

    def survey(self, share: Collection[int] | None = None) -> Survey:
        """Find what is dumped, from listings and the commits' indexes. `audit` checks more.

        With `share`, only those units' files are opened, so that a job's load on the file server
        does not grow with workers times units. Any other unit that has a commit is presumed to
        hold all its conversations, except those with a failure record.
        """
        committed, plan = self.format.commits(), self.plan()
        require_planned(committed, len(plan.units))
        units = plan.catalog(["unit"])["unit"].to_numpy()
        is_read = np.ones(len(units), bool) if share is None else np.isin(units, list(share))
        to_read = sorted(committed.keys() if share is None else committed.keys() & share)
        dumped, lost = np.zeros((2, len(units)), bool)
        pass_numbers = np.zeros(len(units), np.int16)
        listed, unreadable, size = {}, [], 0
        readings = check_all(lambda unit: self._read(unit, committed[unit], units), to_read)
        for unit, passes in zip(to_read, readings, strict=True):
            if passes is None:
                unreadable.append(unit)
                continue
            for number, (indexes, num_bytes) in reversed(list(enumerate(passes))):
                pass_numbers[indexes] = number
                size += num_bytes
            indexes = np.unique(np.concatenate([np.empty(0, np.int64), *(p[0] for p in passes)]))
            listed[unit] = indexes[~plan.removed[indexes]]
            dumped[listed[unit]] = True
        lost[self.format.lost(listed, plan)] = True
        lost |= np.isin(units, unreadable) & ~plan.removed
        dumped &= ~lost
        failures = self._list_failures(units, ~dumped & ~plan.removed, is_read)
        dumped |= ~is_read & np.isin(units, list(committed)) & ~plan.removed
        dumped[list(failures)] = False
        return Survey(plan, committed, size, failures, units, dumped, lost, pass_numbers, is_read)

    def hide_removed(self) -> None:
        """Make the trainer's files agree with a plan in which rows were removed or came back."""
        if any(part.counts.get(REMOVED) for part in self.plan().parts):
            self.format.publish(self.plan)

    def failure(self, unit: int, index: int) -> Failure | None:
        """Read why a conversation failed. Return None if hsdump has written no such record."""
        try:
            data = self._failure_path(unit, index).read_bytes()
        except (FileNotFoundError, IsADirectoryError):
            return None
        try:
            return Failure(**json.loads(data) | {"unit": unit})
        except (ValueError, TypeError):
            is_cut = starts_like(data, _FAILURE_START)
            return Failure(unit, "unknown", "its record is damaged") if is_cut else None

    def record_failure(self, index: int, failure: Failure) -> None:
        path, data = self._failure_path(failure.unit, index), json.dumps(asdict(failure)).encode()
        commit_bytes(self.root, path, data, replace=bool(self.failure(failure.unit, index)))

    def forget_failure(self, unit: int, index: int) -> None:
        with storage_errors(self._failures):
            if self.failure(unit, index):
                self._failure_path(unit, index).unlink(missing_ok=True)

    def _failure_path(self, unit: int, index: int) -> Path:
        return self._failures / f"{unit}-{index}.json"

    def _list_failures(
        self, units: np.ndarray, lacking: np.ndarray, is_read: np.ndarray
    ) -> dict[int, Failure]:
        failures = {}
        for match in filter(None, map(_FAILURE_NAME.fullmatch, list_folder(self._failures))):
            unit, index = map(int, match.groups())
            if index < len(units) and units[index] == unit and lacking[index]:
                unread = Failure(unit, "in other shares", "`hsdump status` gives the reasons")
                if failure := self.failure(unit, index) if is_read[index] else unread:
                    failures[index] = failure
        return failures

    def _read(
        self, unit: int, commits: list[Path], units: np.ndarray
    ) -> list[tuple[np.ndarray, int]] | None:
        """Read the indexes and the bytes of each of a unit's passes. None means damage."""
        passes = []
        for path in self.format.up_to_gap(unit, commits):
            try:
                reading = if_present(path, self._read_commit)
            except (DamagedError, OverflowError):
                return None
            indexes = reading[0] if reading else np.empty(0, np.int64)
            in_plan = len(indexes) and indexes.min() >= 0 and indexes.max() < len(units)
            if not reading or not in_plan or (units[indexes] != unit).any():
                return None
            passes.append(reading)
        return passes

    def _read_commit(self, path: Path) -> tuple[np.ndarray, int]:
        status = os.stat(path)
        identity = status.st_ino, status.st_size, status.st_ctime_ns
        return _read_commit(type(self.format), self.format.spec, path, identity)


@functools.lru_cache(CACHED_COMMITS)
def _read_commit(
    kind: type[Format], spec: StateSpec, path: Path, identity: tuple[int, ...]
) -> tuple[np.ndarray, int]:
    format = kind(path.parent.parent, spec)
    return np.array(format.committed_indexes(path), np.int64), format.committed_bytes(path)


def require_planned(commits: dict[int, list[Path]], num_units: int) -> None:
    """Raise DamagedError if there is a commit for a unit that the plan lacks."""
    last = max(commits, default=-1)
    if last >= num_units:
        raise DamagedError(
            f"{commits[last][0]} is not in the plan. If it is not this dump's, move it out of the "
            "folder. Else restore plan/ from a copy, or start again in another --output-dir"
        )
