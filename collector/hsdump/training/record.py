"""What decides a drafter's meaning, kept beside its checkpoints in OUT/from-hsdump/.

`run.json` is a RunRecord. `split.safetensors` has the rows and groups of each side, `validation/`
is a view of the rows that the run validates on, and `teacher-*/` is its teacher folder.
"""

import json
import os
import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from hsdump.common.errors import UsageError
from hsdump.common.weights import same_weights
from hsdump.store.dump.record import DumpRecord

HSDUMP_FOLDER = "from-hsdump"  # holds the files that hsdump adds to a trainer's output folder
VALIDATION_VIEW = "validation"
RUN_VERSION = 1
_COMMIT = re.compile(r"[0-9a-f]{40}")


class TargetModel(BaseModel):
    """The model that a drafter is for."""

    model: str  # a hub name or a folder, from which the teacher is read and which vLLM serves
    commit: str | None  # the one to ask the hub for
    adapter: str | None  # the folder of a LoRA adapter to apply; None if `model` has it merged
    revision: str | None  # the dump's fingerprints of the weights and of the adapter
    adapter_revision: str | None
    vllm_flags: dict[str, str] = {}  # with which a server computes the dump's states
    trust_remote_code: bool = False

    def has_weights_of(self, other: Self) -> bool:
        adapters = self.adapter_revision, other.adapter_revision
        if any(adapters) and not same_weights(*adapters):
            return False
        if self.revision and other.revision:
            return same_weights(self.revision, other.revision)
        return self.model == other.model


def hub_commit(model: str, revision: str | None) -> str | None:
    """Return a dump's revision if it is one that the hub can be asked for."""
    is_commit = revision and _COMMIT.fullmatch(revision) and not os.path.isabs(model)
    return revision if is_commit else None


class SourceCounts(BaseModel):
    train: int  # conversations
    validation: int


class RunRecord(DumpRecord):
    file_name = "run.json"
    if_damaged = "restore it from a copy, or fine-tune the last checkpoint into another folder"

    format_version: int = RUN_VERSION
    trainer: str
    algorithm: str
    target: TargetModel
    layers: tuple[int, ...]  # layer k is the state after k blocks, as in vLLM
    draft_vocab_size: int  # the checkpoints' `d2t` has its tokens, if it is below the target's
    teacher: str  # the teacher folder, relative to this file
    dump: str  # the dump, view or holdout, as it was last given
    sources: dict[str, SourceCounts]
    unservable: str | None = None  # why vLLM cannot serve this drafter

    @classmethod
    def folder_for(cls, checkpoint: Path) -> Path | None:
        """Find the record's folder, given an output folder or a checkpoint in one."""
        path = checkpoint.expanduser().absolute()
        path = path.parent if path.is_file() else path
        folders = path / HSDUMP_FOLDER, path.parent / HSDUMP_FOLDER
        return next((folder for folder in folders if (folder / cls.file_name).exists()), None)

    @classmethod
    def parse(cls, data: bytes, root: Path) -> Self:
        document = json.loads(data)
        if document["format_version"] > RUN_VERSION:
            raise UsageError(f"a later hsdump wrote {root}: upgrade to go on with that run")
        return cls.model_validate(document)

    def as_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=2).encode() + b"\n"  # a path need not be UTF-8

    def conflict(self, wanted: Self, root: Path) -> str | None:
        """A later start replaces the record, once it has been checked against the checkpoint."""
        return None
