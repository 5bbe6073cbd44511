"""What the formats with a file for each conversation share. A pass's commit is a small marker."""

import json
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import xxhash

from hsdump.files.commit import commit_bytes, storage_errors, sync
from hsdump.formats.base import Format, Place, Planned, PlanTables, check_planned
from hsdump.formats.contents import Contents, Output
from hsdump.states.conversation import Conversation
from hsdump.states.findings import Findings
from hsdump.states.layout import Layout
from hsdump.states.norm import FinalNorm
from hsdump.states.stored import Stored
from hsdump.states.values import check_values

T = TypeVar("T")
_PORTABLE_ID = re.compile(r"[a-z0-9][a-z0-9_.-]{0,99}")


class FilePerConversation(Format):
    commit_folder, commit_suffix = "units", ".json"
    file_per_unit = False
    token_bytes = 16

    @classmethod
    @abstractmethod
    def contents(cls, layout: Layout, conversation: Conversation) -> Contents: ...

    @abstractmethod
    def read_file(self, path: Path, norm: FinalNorm | None) -> Stored: ...

    def file_name(self, place: Place) -> str:
        """Where a writer puts a conversation, under the root."""
        return f"data/{place.unit:07d}/{file_stem(place.id)}{self.suffix}"

    def path(self, place: Place) -> Path:
        """Where that file is now. `publish` may move it, once."""
        return self.root / self.file_name(place)

    @classmethod
    def outputs(
        cls,
        layout: Layout,
        conversations: Sequence[Conversation],
        norm: FinalNorm | None,
        share_prefixes: bool,
    ) -> list[Output]:
        return [
            Output([[(0, len(c))]], len(c), partial(cls.contents, layout, c)) for c in conversations
        ]

    def unwritten(
        self, unit: int, number: int, conversations: Sequence[Conversation]
    ) -> tuple[list[str], list[Conversation]]:
        left = [c for c in conversations if not self.path(Place(unit, c.index, c.id)).exists()]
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
            if marker.exists():  # another worker finished first, and has published the files
                return
            raise
        document = {"indexes": [c.index for c in conversations], "bytes": size}
        commit_bytes(self.root, marker, json.dumps(document).encode())

    def committed_indexes(self, commit: Path) -> list[int]:
        return self._read_marker(commit)[0]

    def committed_bytes(self, commit: Path) -> int:
        return self._read_marker(commit)[1]

    def load(self, place: Place, norm: FinalNorm | None) -> Stored:
        return self._with_path(place, lambda path: self.read_file(path, norm))

    def files_of(self, unit: int, conversations: Sequence[Conversation]) -> list[Path]:
        return [self.path(Place(unit, c.index, c.id)) for c in conversations]

    def check_commit(
        self, commit: Path, planned: Planned, norm: FinalNorm | None, findings: Findings
    ) -> set[int]:
        return check_planned(commit, set(self.committed_indexes(commit)), planned)

    def check_conversations(
        self,
        unit: int,
        planned: Planned,
        present: set[int],
        norm: FinalNorm | None,
        findings: Findings,
    ) -> None:
        # A run trusts the files that it finds, so those of a damaged marker are checked too.
        marker_is_damaged = bool(findings.faults)
        for index, conversation in planned.items():
            path = self.path(place := Place(unit, index, conversation.id))
            if index in present or (marker_is_damaged and path.exists()):
                with findings.checking(path):
                    findings.num_bytes += self._with_path(place, self.check_file)
                    stored = self.read(place, norm)
                    stored.check_tokens(conversation)
                    check_values(stored, self.spec.layers)

    def check_file(self, path: Path) -> int:
        """Check one of this dump's files without decoding it, and return its size."""
        self.check_bytes(path)
        return path.stat().st_size

    def check_folder(self, open_plan: Callable[[], PlanTables], findings: Findings) -> None:
        """Trainers take every file with their suffix for a conversation."""
        units, ids = open_plan().catalog(["unit", "id"]).to_pydict().values()
        planned = set(map(self.file_name, map(Place, units, range(len(ids)), ids)))
        findings.faults += [
            f"{self.root / name} is not in the plan, yet the trainer would load it: move it"
            for name in sorted(names_under(self.root, self.suffix))
            if name not in planned
        ]

    def _with_path(self, place: Place, use: Callable[[Path], T]) -> T:
        try:
            return use(self.path(place))
        except FileNotFoundError:  # it may have been published just now
            return use(self.path(place))

    def _read_marker(self, path: Path) -> tuple[list[int], int]:
        try:
            document = json.loads(path.read_bytes())
            return list(document["indexes"]), int(document["bytes"])
        except (ValueError, KeyError, TypeError):
            raise self.damaged(path) from None


def names_under(root: Path, endings: str | tuple[str, ...]) -> Iterator[str]:
    """The files at any depth whose names end so, relative to root."""
    for folder, _, names in os.walk(root):
        for name in names:
            if name.endswith(endings):
                yield os.path.relpath(os.path.join(folder, name), root)


def file_stem(conversation_id: str) -> str:
    """A name that stays in its folder and differs from every other id's, even ignoring case."""
    if _PORTABLE_ID.fullmatch(conversation_id):
        return conversation_id
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", conversation_id[:60])
    return f"{readable}~{xxhash.xxh3_128_hexdigest(conversation_id.encode(errors='surrogatepass'))}"
