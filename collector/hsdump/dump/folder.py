"""A dump's folder: where things go, and what a listing says is done.

A unit is committed in passes. The first holds all its conversations, unless some failed; those
are recorded before it is committed, and a later pass can add them. So a unit that has a commit
and no failure record is complete, and resuming opens no other unit's file.
"""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hsdump.capture.order import Order
from hsdump.core.errors import DamagedError
from hsdump.dump.settings import DumpSettings
from hsdump.files.commit import commit_bytes, storage_errors, sync
from hsdump.formats.speculators_rows import RowNumbers, incoming_name
from hsdump.states.conversation import Conversation
from hsdump.states.layout import SUFFIXES, file_stem
from hsdump.states.norm import FinalNorm

_COMMIT_NAME = re.compile(r"unit-(\d+)(?:\.\d+)?\.(?:safetensors|json)")
_FAILURE_NAME = re.compile(r"(\d+)-(\d+)\.json")


@dataclass(frozen=True)
class Failure:
    unit: int
    reason: str
    detail: str


@dataclass(frozen=True)
class Survey:
    committed: dict[int, list[Path]]  # each unit's shards, or its markers
    partial: dict[int, set[int]]  # for committed units that lack conversations: those they have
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
        self.settings = DumpSettings.load(self.root)
        self._shards = self.settings.format == "shards"
        self._commits = self.root / ("shards" if self._shards else "units")
        self._failures = self.root / "failures"
        self.row_numbers = RowNumbers(self.root)  # speculators only

    def survey(self) -> Survey:
        committed = defaultdict(list)
        for name in _listing(self._commits):  # first: a record precedes its unit's commit
            if match := _COMMIT_NAME.fullmatch(name):
                committed[int(match[1])].append(self._commits / name)
        present: dict[int, set[int]] = {}
        failures = {}
        for name in _listing(self._failures):
            if match := _FAILURE_NAME.fullmatch(name):
                unit, index = int(match[1]), int(match[2])
                if unit not in present:
                    present[unit] = self.indexes_in(committed.get(unit, []))
                if index not in present[unit] and (failure := self._read_failure(name)):
                    failures[index] = failure
        partial = {f.unit: present[f.unit] for f in failures.values() if f.unit in committed}
        return Survey(dict(committed), partial, failures)

    def stored_bytes(self, survey: Survey) -> int:
        paths = itertools.chain.from_iterable(survey.committed.values())
        if self._shards:
            return sum(path.stat().st_size for path in paths)
        return sum(self._marker(path)["bytes"] for path in paths)

    def commit_path(self, unit: int, number: int = 0) -> Path:
        """The shard, or the marker, of one pass over a unit."""
        name = f"unit-{unit:07d}" + (f".{number}" if number else "")
        return self._commits / (name + (".safetensors" if self._shards else ".json"))

    def passes(self, unit: int) -> list[Path]:
        paths = (self.commit_path(unit, number) for number in itertools.count())
        return list(itertools.takewhile(os.path.exists, paths))

    def indexes_in(self, commits: Sequence[Path]) -> set[int]:
        indexes = set()
        for path in commits:
            if not self._shards:
                indexes.update(self._marker(path)["indexes"])
                continue
            try:
                with safe_open(path, "np") as shard:
                    indexes.update(shard.get_tensor("conversation_index").tolist())
            except SafetensorError:
                raise self._damaged(path) from None
        return indexes

    def conversation_file(self, unit: int, index: int, conversation_id: str) -> str:
        """Where a writer puts a conversation, under the root, in formats with a file for each."""
        if self.settings.format == "speculators":
            return incoming_name(index)
        return f"data/{unit:07d}/{file_stem(conversation_id)}{SUFFIXES[self.settings.format]}"

    def conversation_path(self, unit: int, index: int, conversation_id: str) -> Path:
        """Where that file is now: speculators' move when they are published."""
        if self.settings.format == "speculators":
            return self.row_numbers(index)
        return self.root / self.conversation_file(unit, index, conversation_id)

    def order(
        self,
        unit: int,
        number: int,
        conversations: Sequence[Conversation],
        norm: FinalNorm | None,
        share_prefixes: bool,
    ) -> Order | None:
        """What is left to write for a pass. None when an earlier attempt wrote every file."""
        if self._shards:
            files = [str(self.commit_path(unit, number).relative_to(self.root))]
        else:
            conversations = [
                c for c in conversations if not self.conversation_path(unit, c.index, c.id).exists()
            ]
            files = [self.conversation_file(unit, c.index, c.id) for c in conversations]
        if not conversations:
            return None
        fields = {"format", "layers", "final_state", "dtype", "hidden_size"}
        return Order(
            root=self.root,
            files=files,
            norm=norm if self._shards else None,
            share_prefixes=share_prefixes and self._shards,
            conversations=list(conversations),
            **self.settings.model_dump(include=fields),
        )

    def finish_pass(self, unit: int, number: int, conversations: Sequence[Conversation]) -> None:
        """Mark a pass as done, once its order has a clean receipt. A shard is its own mark."""
        marker = self.commit_path(unit, number)
        if self._shards or marker.exists():
            return
        paths = [self.conversation_path(unit, c.index, c.id) for c in conversations]
        try:
            with storage_errors(marker):
                size = sum(path.stat().st_size for path in paths)
                for folder in {path.parent for path in paths}:
                    sync(folder)  # an attempt that died may have left names unsynced
        except Exception:
            if marker.exists():  # another worker finished first, and has moved the files on
                return
            raise
        document = {"indexes": [c.index for c in conversations], "bytes": size}
        commit_bytes(self.root, marker, json.dumps(document).encode())

    def record_failure(self, index: int, failure: Failure) -> None:
        path = self._failures / f"{failure.unit}-{index}.json"
        commit_bytes(self.root, path, json.dumps(asdict(failure)).encode(), replace=True)

    def forget_failure(self, unit: int, index: int) -> None:
        """Only for a conversation that is now committed."""
        with storage_errors(self._failures):
            (self._failures / f"{unit}-{index}.json").unlink(missing_ok=True)

    def _read_failure(self, name: str) -> Failure | None:
        try:
            return Failure(**json.loads((self._failures / name).read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return Failure(int(name.partition("-")[0]), "unknown", "its record is damaged")

    def _marker(self, path: Path) -> dict[str, Any]:
        try:
            document = json.loads(path.read_bytes())
            return {"indexes": list(document["indexes"]), "bytes": int(document["bytes"])}
        except (ValueError, KeyError, TypeError):
            raise self._damaged(path) from None

    def _damaged(self, path: Path) -> DamagedError:
        return DamagedError(f"{path} is damaged: run `hsdump verify --repair` on {self.root}")


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []
