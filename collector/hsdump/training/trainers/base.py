"""A trainer knows its own flags, its own numbering of layers and its draft vocabulary's files."""

import io
import json
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hsdump.common.errors import UsageError
from hsdump.common.lazy import torch
from hsdump.common.options import as_list
from hsdump.store.dump.settings import DumpSettings


@dataclass(frozen=True)
class Advice:
    lead: str
    flags: list[list[str]] = field(default_factory=list)  # shell words, grouped by setting
    notes: list[str] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [word for group in self.flags for word in group]

    def text(self) -> str:
        command = " \\\n".join(f"    {shlex.join(group)}" for group in self.flags)
        return "\n".join(filter(None, [self.lead, command, *self.notes]))


class Sizes(NamedTuple):
    """For each planned conversation."""

    num_tokens: np.ndarray
    num_trained: np.ndarray


@dataclass(frozen=True)
class DraftVocabulary:
    token_ids: np.ndarray  # ascending: draft id i is the target's token_ids[i]
    counts: np.ndarray  # how often each of the target's tokens is trained on

    @property
    def d2t(self) -> np.ndarray:
        """target id = draft id + d2t[draft id]"""
        return self.token_ids.astype(np.int64) - np.arange(len(self.token_ids))

    @property
    def t2d(self) -> np.ndarray:
        """Whether the draft has each of the target's tokens."""
        return np.isin(np.arange(len(self.counts)), self.token_ids)


class Trainer(ABC):
    """A trainer gives advice on the dumps that are in one of its `formats`."""

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]]

    @abstractmethod
    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice: ...


class VocabTrainer(Trainer):
    """A trainer whose drafter can predict fewer tokens than the target has."""

    keeps_vocabulary_in_dump = False  # at the top of a dump in its format, not under vocab/

    @abstractmethod
    def vocabulary_paths(self, folder: Path, size: int) -> list[Path]: ...

    @abstractmethod
    def vocabulary_advice(self, folder: Path, size: int) -> Advice:
        """The flags that name those files."""

    @abstractmethod
    def vocabulary_bytes(self, vocabulary: DraftVocabulary) -> list[bytes]:
        """For each of those files."""

    def vocabulary_files(
        self, vocabulary: DraftVocabulary, folder: Path, *, in_own_dump: bool
    ) -> tuple[dict[Path, bytes], Advice]:
        """The files to write into the folder, and the flags that name them."""
        size = len(vocabulary.token_ids)
        files = zip(
            self.vocabulary_paths(folder, size), self.vocabulary_bytes(vocabulary), strict=True
        )
        return dict(files), self.vocabulary_advice(folder, size)


class Data(ABC):
    """The dump or view that `hsdump train` was given. Layers are in hsdump's numbering."""

    root: Path
    settings: DumpSettings
    feed: str | None

    @abstractmethod
    def at(self, root: Path) -> "Data":
        """Another dump or view, with the same feed."""

    @abstractmethod
    def default_layers(self, *names: str) -> tuple[int, ...]:
        """The first of these presets that it holds, or its layers if they are no preset's."""

    @abstractmethod
    def require(self, layers: Sequence[int], last_state: str | None, setting: str) -> None:
        """Refuse what it cannot give. `setting` is the trainer's, which names the layers."""

    @abstractmethod
    def check_model(self, named: str) -> None:
        """Warn if the model that the trainer will load is not the one that made the states."""

    @abstractmethod
    def vocabulary(self, trainer: VocabTrainer, size: int, folder: Path) -> list[str]:
        """The flags of a draft vocabulary, whose files `write_vocabularies` then makes."""

    @abstractmethod
    def write_vocabularies(self) -> None: ...

    @abstractmethod
    def samples(
        self, layers: Sequence[int], last_state: str | None, convert: Callable[[Any], Any]
    ) -> Any:
        """`training.samples.Samples`. Every rank must call it at the same point."""


class Launch(NamedTuple):
    words: list[str]  # the trainer's arguments
    layers: tuple[int, ...] | None  # None where only the loaded drafter can tell


class RunnableTrainer(VocabTrainer):
    """One that `hsdump train` can run."""

    distribution: ClassVar[str]
    version: ClassVar[str]  # the tested one
    extras = ""

    @property
    def install_line(self) -> str:
        return shlex.join(["pip", "install", f"{self.distribution}{self.extras}=={self.version}"])

    @abstractmethod
    def prepare(self, data: Data, words: list[str]) -> Launch:
        """Add to the user's arguments, and refuse what cannot work. It imports no trainer."""

    @abstractmethod
    def run(self, data: Data, launch: Launch, script: Path) -> int | None:
        """Give the trainer the layers that its drafter, once built, says it reads."""


OWN_FOLDER = "from-hsdump"  # in a trainer's output folder


def block_ids(layers: Sequence[int], trainer: str) -> tuple[str, list[str]]:
    """Ids that count blocks from 0, so that id k is layer k + 1; and a warning if one cannot."""
    ids = json.dumps([layer - 1 for layer in layers], separators=(",", ":"))
    if 0 not in layers:
        return ids, []
    return ids, [f"Warning: {trainer} has no id for layer 0, the embeddings; -1 stands in for it."]


def layers_of_blocks(ids: Any, setting: str) -> tuple[int, ...]:
    """The reverse of `block_ids`, for what a user has written."""
    return tuple(number + 1 for number in integers(ids, setting))


def integers(value: Any, setting: str) -> tuple[int, ...]:
    try:
        return tuple(int(str(number)) for number in as_list(value))
    except ValueError:
        raise UsageError(f"{setting}: expected whole numbers, not {value!r}") from None


def torch_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
