"""A dump's folder: its settings, its format, and what a listing says is done.

A conversation that fails is recorded before its unit is committed. So a unit that has a commit
and no failure record is complete, and resuming opens no other unit's file.
"""

import itertools
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from hsdump.dump.names import FAILURES
from hsdump.dump.plan import Plan
from hsdump.dump.settings import DumpSettings
from hsdump.files.commit import commit_bytes, list_folder, storage_errors
from hsdump.formats.base import FORMATS

_FAILURE_NAME = re.compile(r"(\d+)-(\d+)\.json")


@dataclass(frozen=True)
class Failure:
    unit: int
    reason: str
    detail: str


@dataclass(frozen=True)
class Survey:
    committed: dict[int, list[Path]]  # each unit's commits
    partial: dict[int, set[int]]  # the indexes that each incomplete unit does hold
    failures: dict[int, Failure]  # by conversation index

    def is_complete(self, unit: int) -> bool:
        return unit in self.committed and unit not in self.partial

    def is_dumped(self, units: np.ndarray) -> np.ndarray:
        """For each conversation of the plan, given its unit, whether it is committed."""
        dumped = np.isin(units, [unit for unit in self.committed if self.is_complete(unit)])
        dumped[[index for present in self.partial.values() for index in present]] = True
        return dumped


class Dump:
    def __init__(self, root: Path) -> None:
        self.root = Path(root).absolute()
        self.settings = DumpSettings.of(self.root)
        self.format = FORMATS[self.settings.format](self.root, self.settings.spec)
        self._failures = self.root / FAILURES

    def plan(self) -> Plan:
        """As it is now. Call it after `survey`, so that it has every unit that was listed."""
        return Plan(self.root)

    def survey(self) -> Survey:
        committed = self.format.commits()  # listed first, since failures are recorded before them
        present: dict[int, set[int]] = {}
        failures = {}
        for name in list_folder(self._failures):
            if match := _FAILURE_NAME.fullmatch(name):
                unit, index = int(match[1]), int(match[2])
                if unit not in present:
                    present[unit] = self.format.indexes_in(committed.get(unit, []))
                if index not in present[unit] and (failure := self.failure(unit, index)):
                    failures[index] = failure
        partial = {f.unit: present[f.unit] for f in failures.values() if f.unit in committed}
        return Survey(committed, partial, failures)

    def stored_bytes(self, survey: Survey) -> int:
        commits = itertools.chain.from_iterable(survey.committed.values())
        return sum(map(self.format.committed_bytes, commits))

    def failure(self, unit: int, index: int) -> Failure | None:
        try:
            return Failure(**json.loads(self._failure_path(unit, index).read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return Failure(unit, "unknown", "its record is damaged")

    def record_failure(self, index: int, failure: Failure) -> None:
        path = self._failure_path(failure.unit, index)
        commit_bytes(self.root, path, json.dumps(asdict(failure)).encode(), replace=True)

    def forget_failure(self, unit: int, index: int) -> None:
        """Only for a conversation that is now committed."""
        with storage_errors(self._failures):
            self._failure_path(unit, index).unlink(missing_ok=True)

    def _failure_path(self, unit: int, index: int) -> Path:
        return self._failures / f"{unit}-{index}.json"
