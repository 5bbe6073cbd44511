"""The interface of an adapter, which knows a trainer's flags, layer ids and vocabulary files."""

import io
import json
import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.lazy import torch
from hsdump.common.options import as_list
from hsdump.store.dump.settings import DumpSettings
from hsdump.training.record import RunRecord
from hsdump.training.trainers.launch import Launch, Servable

if TYPE_CHECKING:
    from hsdump.training.data import TrainingData
    from hsdump.training.run import TrainingRun


@dataclass(frozen=True)
class Advice:
    """Instructions for the user: an opening sentence, the flags to pass, and notes."""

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
    """The token counts of each planned conversation."""

    num_tokens: np.ndarray
    num_trained: np.ndarray


@dataclass(frozen=True)
class DraftVocabulary:
    token_ids: np.ndarray  # ascending: draft id i is the target's token_ids[i]
    counts: np.ndarray  # how often each of the target's tokens is trained on, if that was counted

    @property
    def d2t(self) -> np.ndarray:
        """target id = draft id + d2t[draft id]"""
        return self.token_ids.astype(np.int64) - np.arange(len(self.token_ids))

    @property
    def t2d(self) -> np.ndarray:
        """Whether the draft has each of the target's tokens."""
        return np.isin(np.arange(len(self.counts)), self.token_ids)


class Trainer(ABC):
    """The adapter of a trainer that reads dumps in one of `formats`."""

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]]

    @abstractmethod
    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice: ...


class VocabTrainer(Trainer):
    """A trainer whose drafter can predict fewer tokens than the target has."""

    keeps_vocabulary_in_dump = False  # True: in the dump's own folder, not under vocab/

    @abstractmethod
    def vocabulary_paths(self, folder: Path, size: int) -> list[Path]: ...

    @abstractmethod
    def vocabulary_advice(self, folder: Path, size: int) -> Advice:
        """Return the flags that point the trainer to `vocabulary_paths`."""

    @abstractmethod
    def vocabulary_bytes(self, vocabulary: DraftVocabulary) -> list[bytes]:
        """Return the contents of each file in `vocabulary_paths`."""

    def vocabulary_files(
        self, vocabulary: DraftVocabulary, folder: Path, *, in_own_dump: bool
    ) -> tuple[dict[Path, bytes], Advice]:
        """Return the files to write into the folder, and the flags that name them."""
        size = len(vocabulary.token_ids)
        files = zip(
            self.vocabulary_paths(folder, size), self.vocabulary_bytes(vocabulary), strict=True
        )
        return dict(files), self.vocabulary_advice(folder, size)


class RunnableTrainer(VocabTrainer):
    """A trainer that `hsdump train` can run. hsdump's extra of the same name installs it."""

    distribution: ClassVar[str]
    version: ClassVar[str]  # the version that hsdump is tested with

    @property
    def install_line(self) -> str:
        return shlex.join(["pip", "install", f"hsdump[{self.name}]"])

    @abstractmethod
    def prepare(self, data: "TrainingData", words: list[str]) -> Launch:
        """Complete the user's arguments, or refuse them. The trainer need not be installed."""

    @abstractmethod
    def run(self, run: "TrainingRun") -> None:
        """Train on the run's samples, with its teacher proven. Raise StoppedError on a signal."""

    @abstractmethod
    def best_checkpoint(self, output: Path) -> Path | None:
        """Return the one that validated best, or the last if none was validated."""

    @abstractmethod
    def export(self, checkpoint: Path, record: RunRecord, teacher: Path) -> Servable:
        """Convert a checkpoint to what vLLM loads. `teacher` is the run's teacher folder."""


class StoppedError(HsdumpError):
    """A signal ended the trainer early."""

    def __init__(self, exit_status: int = 1) -> None:
        super().__init__(
            "the trainer was stopped. The same command carries on from its last checkpoint, and "
            "with --servable-only it writes servable/ from those so far"
        )
        self.exit_status = exit_status


def block_ids(layers: Sequence[int], trainer: str) -> tuple[str, list[str]]:
    """Return the layers as a JSON list of block ids (layer k + 1 is id k), and any warnings."""
    ids = json.dumps([layer - 1 for layer in layers], separators=(",", ":"))
    if 0 not in layers:
        return ids, []
    return ids, [f"Warning: {trainer} has no id for layer 0, the embeddings; -1 stands in for it."]


def layers_from_block_ids(ids: Any, setting: str) -> tuple[int, ...]:
    """Convert the block ids in a trainer's setting to hsdump's layers."""
    return tuple(number + 1 for number in integers(ids, setting))


def integers(value: Any, setting: str) -> tuple[int, ...]:
    try:
        return tuple(int(str(number)) for number in as_list(value))
    except ValueError:
        raise UsageError(f"{setting}: expected whole numbers, not {value!r}") from None


def integer(value: Any, setting: str) -> int:
    numbers = integers(value, setting)
    if len(numbers) != 1:
        raise UsageError(f"{setting}: expected one whole number, not {value!r}")
    return numbers[0]


def torch_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
