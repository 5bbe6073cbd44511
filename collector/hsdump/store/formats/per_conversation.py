"""The base of the trainers' formats, which have one file for each conversation.

A pass's commit is a small JSON marker in units/, written after all the files of the pass. The
trainers load whatever they find, so the file of a conversation that was removed from its input is
moved to removed/.
"""

import contextlib
import json
import operator
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
import xxhash

from hsdump.common.commit import commit_bytes, make_folder, storage_errors, sync
from hsdump.common.errors import DamagedError
from hsdump.common.outages import exists, is_taken, list_folder, raise_if_outage
from hsdump.store.formats.base import Format, Place, Planned, PlanTables, check_planned
from hsdump.store.formats.contents import Contents, Output
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.findings import Findings, check_values
from hsdump.store.states.layout import Layout
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import Stored, at_positions

T = TypeVar("T")
SAMPLES, REMOVED = "data", "removed"
_REMOVED_FILE = re.compile(r"(\d+)\.removed")  # after its index; no trainer loads this ending
_NOT_PLANNED = "is not in the plan, yet the trainer would load it"
STILL_LOADED = "was removed from its input, yet the trainer would load it"
_PORTABLE_ID = re.compile(r"[a-z0-9][a-z0-9_.-]{0,99}")


class FilePerConversation(Format):
    commit_folder, commit_suffix = "units", ".json"
    folders: ClassVar[tuple[str, ...]] = (commit_folder, SAMPLES)
    endings: ClassVar[tuple[str, ...]] = ()  # what the trainer loads, besides `suffix`
    file_per_unit = False
    token_bytes = 16

    @classmethod
    @abstractmethod
    def contents(cls, layout: Layout, conversation: Conversation) -> Contents: ...

    @abstractmethod
    def read_file(self, path: Path, norm: FinalNorm | None) -> Stored: ...

    def file_name(self, place: Place) -> str:
        """Name the file that a writer creates, relative to the root."""
        return f"{_unit_folder(place.unit)}/{file_stem(place.id)}{self.suffix}"

    def path(self, place: Place) -> Path:
        """Give the file's current path. `publish` may move a file, once."""
        return self.root / self.file_name(place)

    @classmethod
    def outputs(
        cls,
        layout: Layout,
        conversations: Sequence[Conversation],
        norm: FinalNorm | None,
        share_prefixes: bool,
        window: int | None,
    ) -> list[Output]:
        return [
            Output([[(0, len(c))]], len(c), partial(cls.contents, layout, c)) for c in conversations
        ]

    def unwritten(
        self, unit: int, number: int, conversations: Sequence[Conversation]
    ) -> tuple[list[str], list[Conversation]]:
        left = [c for c in conversations if not self._exists(Place(unit, c.index, c.id))]
        return [self.file_name(Place(unit, c.index, c.id)) for c in left], left

    def finish_pass(self, unit: int, number: int, conversations: Sequence[Conversation]) -> None:
        marker = self.commit_path(unit, number)
        if marker.exists():
            return
        paths = self.files_of(unit, conversations)
        try:
            with storage_errors(marker):
                size = sum(path.stat().st_size for path in paths)
                for folder in {path.parent for path in paths}:
                    sync(folder)  # an attempt that died may have left names unsynced
        except Exception:
            if exists(marker):  # another worker finished first, and has published the files
                return
            raise
        document = {"indexes": [c.index for c in conversations], "bytes": size}
        commit_bytes(self.root, marker, json.dumps(document).encode())

    def publish(self, open_plan: Callable[[], PlanTables]) -> None:
        """Move the files of removed conversations away, and bring back those that have returned."""
        hidden = numbered_files(self.root / REMOVED, _REMOVED_FILE)  # before the plan, which grows
        plan = open_plan()
        returned = [i for i in hidden if i < len(plan.removed) and not plan.removed[i]]
        move_files((path, self.removed_path(i)) for i, path in self._exposed(plan).items())
        move_files((hidden[i], path) for i, path in self._written_paths(plan, returned).items())

    def removed_path(self, index: int) -> Path:
        return self.root / REMOVED / f"{index}.removed"

    def files_with(self, place: Place) -> list[Path]:
        paths = self.path(place), self.removed_path(place.conversation_index)
        return list(filter(Path.exists, paths))

    def dumped(self, unit: int, commits: Sequence[Path], planned: Planned) -> set[int]:
        listed = self.indexes_in(commits) & planned.keys()
        return {index for index in listed if self._exists(Place(unit, index, planned[index].id))}

    def lost(self, listed: Mapping[int, np.ndarray], plan: PlanTables) -> list[int]:
        lost: list[int] = []
        for unit, indexes in listed.items():
            if len(self._samples_in(_unit_folder(unit))) != len(indexes):
                ids = {c.index: c.id for c in plan.read_unit(unit)}
                lost += (i for i in indexes.tolist() if not self._exists(Place(unit, i, ids[i])))
        return lost

    def committed_indexes(self, commit: Path) -> list[int]:
        return self._read_marker(commit)[0]

    def committed_bytes(self, commit: Path) -> int:
        return self._read_marker(commit)[1]

    def load(self, place: Place, norm: FinalNorm | None, position_ids: np.ndarray | None) -> Stored:
        self._with_path(
            place, partial(self.check_bytes, foreign=True)
        )  # with any checksums that it has
        return at_positions(self._load_checked(place, norm), position_ids)

    def files_of(self, unit: int, conversations: Sequence[Conversation]) -> list[Path]:
        return [self.path(Place(unit, c.index, c.id)) for c in conversations]

    def check_unit(
        self,
        unit: int,
        commits: Sequence[Path],
        planned: Planned,
        norm: FinalNorm | None,
        findings: Findings,
        removed: np.ndarray,
    ) -> set[int]:
        present = self._check_markers(commits, planned, findings)
        for index, conversation in planned.items():
            place = Place(unit, index, conversation.id)
            path = self.path(place)
            # A run also reuses uncommitted files.
            if not removed[index] and (index in present or path.exists()):
                with findings.checking(path):
                    findings.num_bytes += self._with_path(place, self.check_file)
                    stored = self._load_checked(place, norm)
                    self.check_place(stored, place)
                    stored.check_tokens(conversation)
                    check_values(stored, self.spec.layers)
        return present

    def check_file(self, path: Path) -> int:
        """Check one of this dump's files without decoding it, and return its size."""
        self.check_bytes(path)
        return path.stat().st_size

    def found_files(
        self, unit: int, commits: Sequence[Path], planned: Planned, findings: Findings
    ) -> Iterator[tuple[Path, list[Conversation]]]:
        self._check_markers(commits, planned, findings)
        folder = _unit_folder(unit)  # confirming that it is absent would list all units' folders
        names = self._samples_in(folder) if (self.root / folder).exists() else []
        strays = {self.root / name for name in names}
        for index, conversation in planned.items():
            for path in self.possible_paths(Place(unit, index, conversation.id)):
                strays.discard(path)
                if is_taken(path):
                    yield path, [conversation]
        for path in sorted(strays):
            findings.add_foreign(path, _NOT_PLANNED)

    def possible_paths(self, place: Place) -> list[Path]:
        return [self.path(place)]

    def check_tables(
        self, path: Path, conversations: Sequence[Conversation], norm: FinalNorm | None
    ) -> None:
        stored, (conversation,) = self.read_file(path, norm), conversations
        if stored.id != conversation.id:
            raise DamagedError(f"{path} holds {stored.id!r}, not {conversation.id!r}")
        stored.check_tokens(conversation)
        stored.check_spec(self.spec)

    def check_folder(self, open_plan: Callable[[], PlanTables], findings: Findings) -> None:
        """Report files outside the units' folders that a trainer would load."""
        # The files are listed before the plan is read, since a running job may extend it.
        names = names_under(self.root, (self.suffix, *self.endings))
        folders = set(map(os.path.dirname, names))
        plan = open_plan()
        findings.unfinished += (f"{path} {STILL_LOADED}" for path in self._exposed(plan).values())
        unit_folders = set(map(_unit_folder, range(len(plan.units))))
        for folder in sorted(folders - unit_folders):
            for name in self._samples_in(folder):
                findings.add_foreign(self.root / name, _NOT_PLANNED)

    def _exposed(self, plan: PlanTables) -> dict[int, Path]:
        """Find the removed conversations whose files are still where they were written."""
        paths = self._written_paths(plan, np.flatnonzero(plan.removed).tolist())
        return {index: path for index, path in paths.items() if path.exists()}

    def _written_paths(self, plan: PlanTables, indexes: list[int]) -> dict[int, Path]:
        if not indexes:
            return {}
        units, ids = plan.catalog(["unit", "id"]).take(indexes).to_pydict().values()
        places = map(Place, units, indexes, ids)
        return {place.conversation_index: self.root / self.file_name(place) for place in places}

    def _check_markers(
        self, commits: Sequence[Path], planned: Planned, findings: Findings
    ) -> set[int]:
        present: set[int] = set()
        for commit in commits:
            with findings.checking(commit):
                present |= check_planned(commit, set(self.committed_indexes(commit)), planned)
        return present

    def _load_checked(self, place: Place, norm: FinalNorm | None) -> Stored:
        """Read a file whose checksums the caller has already checked."""
        stored = self._with_path(place, lambda path: self.read_file(path, norm))
        stored.check_spec(self.spec)
        return stored

    def _samples_in(self, folder: str) -> list[str]:
        names, endings = list_folder(self.root / folder), (self.suffix, *self.endings)
        return [os.path.join(folder, name) for name in names if name.endswith(endings)]

    def _exists(self, place: Place) -> bool:
        return self.path(place).exists() or self.path(place).exists()  # twice: it may be moving

    def _with_path(self, place: Place, use: Callable[[Path], T]) -> T:
        try:
            return use(self.path(place))
        except FileNotFoundError:  # it may have been published just now
            return use(self.path(place))

    def _read_marker(self, path: Path) -> tuple[list[int], int]:
        try:
            document = json.loads(path.read_bytes())
            return list(map(operator.index, document["indexes"])), int(document["bytes"])
        except (ValueError, KeyError, TypeError, OverflowError):
            raise self.damaged(path) from None


def _unit_folder(unit: int) -> str:
    return f"{SAMPLES}/{unit:07d}"


def numbered_files(folder: Path, pattern: re.Pattern[str]) -> dict[int, Path]:
    matches = filter(None, map(pattern.fullmatch, list_folder(folder)))
    return {int(match[1]): folder / match[0] for match in matches}


def move_files(moves: Iterable[tuple[Path, Path]]) -> None:
    """Move each file to its new path, unless another worker has moved it, and sync the folders."""
    folders = set()
    for old, new in moves:
        with storage_errors(new):
            if new.parent not in folders:
                make_folder(new.parent)
            with contextlib.suppress(FileNotFoundError):
                old.replace(new)
        folders |= {old.parent, new.parent}
    for folder in folders:
        with storage_errors(folder), contextlib.suppress(FileNotFoundError):
            sync(folder)


def names_under(root: Path, endings: str | tuple[str, ...]) -> Iterator[str]:
    """Yield the files at any depth that have one of these endings, relative to `root`."""
    for folder, _, names in os.walk(root, onerror=lambda error: raise_if_outage(error, root)):
        for name in names:
            if name.endswith(endings):
                yield os.path.relpath(os.path.join(folder, name), root)


def file_stem(conversation_id: str) -> str:
    """Make a safe file name from an id. Different ids give different names, even ignoring case."""
    if _PORTABLE_ID.fullmatch(conversation_id):
        return conversation_id
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", conversation_id[:60])
    return f"{readable}~{xxhash.xxh3_128_hexdigest(conversation_id.encode(errors='surrogatepass'))}"
