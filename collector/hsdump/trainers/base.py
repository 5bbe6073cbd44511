"""A trainer knows its own flags, its own numbering of layers and its draft vocabulary's files."""

import io
import json
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from hsdump.core.lazy import torch
from hsdump.core.registry import Registry
from hsdump.dump.settings import DumpSettings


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
    """A subclass that sets `name` advises on the dumps that are in one of its `formats`."""

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TRAINERS.add(cls.name, trainer := cls())
            if isinstance(trainer, VocabTrainer):
                VOCAB_TRAINERS.add(cls.name, trainer)

    @abstractmethod
    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice: ...


class VocabTrainer(Trainer):
    """A trainer whose drafter can predict fewer tokens than the target has."""

    keeps_vocabulary_in_dump = False  # at the top of a dump in its format, not under vocab/

    @abstractmethod
    def vocabulary_files(
        self, vocabulary: DraftVocabulary, folder: Path, *, in_own_dump: bool
    ) -> tuple[dict[Path, bytes], Advice]:
        """The files to write into the folder, and the flags that name them."""


TRAINERS: Registry[Trainer] = Registry("hsdump.trainers")
VOCAB_TRAINERS: Registry[VocabTrainer] = Registry("hsdump.trainers")
VocabTrainerName = Annotated[str, VOCAB_TRAINERS]


def trainer_for(format: str) -> Trainer | None:
    return next((trainer for trainer in TRAINERS.values() if format in trainer.formats), None)


def advise(root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
    """How to use a dump."""
    if not (trainer := trainer_for(settings.format)):
        export = f"hsdump export {shlex.quote(str(root))} --format FORMAT --output-dir DIR"
        return Advice(
            f"Read it in Python with hsdump.open({str(root)!r}),",
            notes=[f"or rewrite it for a trainer ({', '.join(TRAINERS)}): {export}"],
        )
    advice = trainer.advise(root, settings, sizes)
    if settings.lora:
        advice.notes.append(
            "These states come from a LoRA adapter, and the trainer takes the embeddings and the "
            "head from the model that you name: name the merged model."
        )
    return advice


def block_ids(settings: DumpSettings, trainer: str) -> tuple[str, list[str]]:
    """Ids that count blocks from 0, so that id k is layer k + 1; and a warning if one cannot."""
    ids = json.dumps([layer - 1 for layer in settings.layers], separators=(",", ":"))
    if 0 not in settings.layers:
        return ids, []
    return ids, [f"Warning: {trainer} has no id for layer 0, the embeddings; -1 stands in for it."]


def torch_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
