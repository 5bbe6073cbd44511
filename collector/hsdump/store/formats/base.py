"""A format says which files a dump's states go into, and how to find, read and check them.

A unit is committed in one or more passes. The first usually has all its conversations, and later
ones add those that failed or were not asked for. Each pass ends with one file, its commit, which
lists its conversations.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from hsdump.common.errors import DamagedError, OutageError, UsageError
from hsdump.common.outages import exists, list_folder
from hsdump.store.codecs.base import Codec
from hsdump.store.formats.contents import Output
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.findings import Findings
from hsdump.store.states.layout import Layout, Plane, StateSpec
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import Encoded, Stored

Planned = Mapping[int, Conversation]  # a unit's conversations, by index


class Place(NamedTuple):
    """Where the plan puts a conversation."""

    unit: int
    conversation_index: int
    id: str
    pass_number: int = 0  # where a survey found it, which saves looking through the others


class PlanTables(Protocol):
    """The part of `dump.plan.Plan` that a format uses. Formats cannot import that module."""

    @property
    def units(self) -> Sized: ...

    @property
    def removed(self) -> np.ndarray: ...

    def catalog(self, columns: Sequence[str]) -> Any: ...

    def holdout_ranks(self, share: float) -> np.ndarray: ...

    def read_unit(self, number: int) -> list[Conversation]: ...


class ForeignFolder(ABC):
    """A format's files with no dump.json, as `hsdump send` and other tools leave them."""

    format: "type[Format]"
    root: Path
    names: list[str]  # under root, in the order in which the trainer finds them
    has_index = False  # without one, a missing file goes unnoticed

    @abstractmethod
    def read(self, position: int) -> Stored:
        """Read one file. An id and a mask are filled in if the file has none."""

    def listing_faults(self) -> list[str]:
        """Find the faults that the files' names alone show."""
        return []


class Format(ABC):
    """The class describes the format, and an instance is one dump's folder in it."""

    name: ClassVar[str]
    suffix: ClassVar[str]  # of the files that hold states
    folders: ClassVar[tuple[str, ...]]  # under the root; they hold the states and the commits
    commit_folder: ClassVar[str]
    commit_suffix: ClassVar[str]
    file_per_unit: ClassVar[bool]  # only then can conversations share rows, and files hold the norm
    token_bytes: ClassVar[int]  # the size of a token's id and mask
    newest_version: ClassVar[int] = 1  # the one that is written; older ones are only read
    needs_layers = False
    needs_final_state = True
    holds_layers = True
    holds_windows = False
    holds_masks = True  # and conversation ids; if not, a reader takes both from the plan
    guess_rank: ClassVar[int | None] = None  # the lowest is tried first on a foreign folder

    def __init__(self, root: Path, spec: StateSpec) -> None:
        self.root, self.spec = root, spec

    # What the format can hold

    @classmethod
    @abstractmethod
    def planes(cls, spec: StateSpec, norm_is_derivable: bool) -> Sequence[Plane]:
        """Say which slots go into which tensors."""

    @classmethod
    def layout(cls, spec: StateSpec, norm_is_derivable: bool = True) -> Layout:
        return Layout(tuple(cls.planes(spec, norm_is_derivable)), spec.codec, spec.hidden_size)

    @classmethod
    def takes(cls, codec: Codec) -> bool:
        """Whether the format's trainer can decode this codec."""
        return True

    @classmethod
    def resolve(cls, spec: StateSpec) -> "type[Format]":
        """Return the variant of the format for these states, or raise UsageError."""
        if not cls.takes(spec.codec):
            raise UsageError(
                f"{cls.name} reads no {spec.dtype}: use another --dtype, or dump shards and export"
            )
        if spec.window and not cls.holds_windows:
            raise UsageError(
                f"{cls.name} files hold whole conversations, and not windows of {spec.window:,}: "
                "use --format shards, and train with `hsdump train`"
            )
        if cls.needs_final_state and not spec.final_state:
            raise UsageError(f"{cls.name} needs the final state, which --no-final-state leaves out")
        if cls.needs_layers and not spec.layers:
            raise UsageError(f"{cls.name} needs aux layers: name some with --layers")
        if spec.layers and not cls.holds_layers:
            raise UsageError(f"{cls.name} holds only the final state: pass --layers final")
        return cls

    # Writing

    @classmethod
    @abstractmethod
    def outputs(
        cls,
        layout: Layout,
        conversations: Sequence[Conversation],
        norm: FinalNorm | None,
        share_prefixes: bool,
        window: int | None,
    ) -> list[Output]:
        """Describe the files that hold these conversations, in their order."""

    @abstractmethod
    def unwritten(
        self, unit: int, number: int, conversations: Sequence[Conversation]
    ) -> tuple[list[str], list[Conversation]]:
        """Return the files that pass `number` still lacks, and their conversations."""

    def finish_pass(  # noqa: B027
        self, unit: int, number: int, conversations: Sequence[Conversation]
    ) -> None:
        """Commit a pass whose files are all written. A shard is its own commit."""

    def publish(self, open_plan: Callable[[], PlanTables]) -> None:  # noqa: B027
        """Show the trainer what is committed and not removed. Several workers may do so at once."""

    # What is committed

    def commit_path(self, unit: int, number: int = 0) -> Path:
        name = f"unit-{unit:07d}" + (f".{number}" if number else "")
        return self.root / self.commit_folder / (name + self.commit_suffix)

    def commits(self) -> dict[int, list[Path]]:
        """List each unit's commits, from one listing of the folder. No file is opened."""
        folder, found = self.root / self.commit_folder, defaultdict(list)
        pattern = re.compile(r"unit-(\d{7,})(?:\.[1-9]\d*)?" + re.escape(self.commit_suffix))
        for name in list_folder(folder):
            if match := pattern.fullmatch(name):
                found[int(match[1])].append(folder / name)
        return dict(found)

    def passes(self, unit: int) -> list[Path]:
        """List one unit's commits in order, with no listing. A new one may not show yet."""
        paths = (self.commit_path(unit, number) for number in itertools.count())
        return list(itertools.takewhile(Path.exists, paths))

    def up_to_gap(self, unit: int, commits: Sequence[Path]) -> list[Path]:
        """Put a unit's listed commits in order. Those after a missing one do not count."""
        paths = (self.commit_path(unit, number) for number in itertools.count())
        return list(itertools.takewhile(commits.__contains__, paths))

    def indexes_in(self, commits: Sequence[Path]) -> set[int]:
        return {index for path in commits for index in self.committed_indexes(path)}

    def dumped(self, unit: int, commits: Sequence[Path], planned: Planned) -> set[int]:
        """Return the indexes that these commits list, and whose files exist."""
        return self.indexes_in(commits)

    def lost(self, listed: Mapping[int, np.ndarray], plan: PlanTables) -> list[int]:
        """Find the committed indexes whose files are gone. No file of states is opened."""
        return []

    def files_with(self, place: Place) -> list[Path]:
        """List the files that hold a conversation's states, even if it is removed."""
        passes = self.passes(place.unit)
        return [p for p in passes if place.conversation_index in self.committed_indexes(p)]

    @abstractmethod
    def committed_indexes(self, commit: Path) -> list[int]: ...

    @abstractmethod
    def committed_bytes(self, commit: Path) -> int: ...

    def damaged(self, commit: Path) -> DamagedError:
        return DamagedError(f"{commit} is cut short or damaged")

    # Reading

    @abstractmethod
    def load(
        self, place: Place, norm: FinalNorm | None, position_ids: np.ndarray | None
    ) -> Stored | Encoded:
        """Read a conversation, checked against its checksums and the dump's settings.

        `norm` is the dump's final norm, for a format whose files lack it. With `position_ids`, the
        result has the states of only those tokens.
        """

    def read(
        self, place: Place, norm: FinalNorm | None, position_ids: np.ndarray | None = None
    ) -> Stored | Encoded:
        """Like `load`, but raise DamagedError if the file is missing or holds another id."""
        try:
            found = self.load(place, norm, position_ids)
        except FileNotFoundError as error:
            if exists(Path(error.filename)):
                raise OutageError(f"{error.filename} did not show on this node at once") from None
            raise DamagedError(f"{error.filename} is missing") from None
        self.check_place(found, place)
        return found

    def check_place(self, found: Stored | Encoded, place: Place) -> None:
        if self.holds_masks and found.id != place.id:
            raise DamagedError(f"{found.path} holds {found.id!r}, not {place.id!r}")
        if self.holds_masks and found.loss_mask is None:
            raise DamagedError(f"{found.path} has no loss_mask")

    @classmethod
    def has_files_in(cls, root: Path) -> bool:
        """Whether a folder without dump.json seems to hold this format."""
        return False

    @classmethod
    def open_foreign(cls, root: Path, hidden_size: int | None) -> ForeignFolder:
        raise UsageError(f"{root} is not a dump of {cls.name}: it has no dump.json")

    # Checking

    @classmethod
    @abstractmethod
    def check_bytes(cls, path: Path, *, foreign: bool = False) -> None:
        """Raise DamagedError unless every checksum holds. A `foreign` file need not have any."""

    @abstractmethod
    def files_of(self, unit: int, conversations: Sequence[Conversation]) -> list[Path]:
        """List the files that hold these committed conversations."""

    @abstractmethod
    def found_files(
        self, unit: int, commits: Sequence[Path], planned: Planned, findings: Findings
    ) -> Iterator[tuple[Path, list[Conversation]]]:
        """Yield each file of a unit that a run would reuse, and what it should hold."""

    @abstractmethod
    def check_tables(
        self, path: Path, conversations: Sequence[Conversation], norm: FinalNorm | None
    ) -> None:
        """Check a file's tokens and shapes, but no state. It serves where a stamp is missing."""

    def check_records(self) -> None:  # noqa: B027
        """Raise DamagedError for a record without which the format cannot find its files."""

    @abstractmethod
    def check_unit(
        self,
        unit: int,
        commits: Sequence[Path],
        planned: Planned,
        norm: FinalNorm | None,
        findings: Findings,
        removed: np.ndarray,
    ) -> set[int]:
        """Check every byte of a unit's files. Return the indexes that its readable commits list.

        `removed` is the plan's. A conversation that it marks need have no file.
        """

    def check_folder(self, open_plan: Callable[[], PlanTables], findings: Findings) -> None:  # noqa: B027
        """Check the files that belong to no unit. `publish` must rebuild the damaged ones."""


def check_planned(commit: Path, indexes: set[int], planned: Planned) -> set[int]:
    """Return the indexes of a commit, or raise DamagedError if they are not its unit's."""
    if not indexes or not indexes <= planned.keys():
        raise DamagedError(f"{commit} lists other conversations than its unit has in the plan")
    return indexes
