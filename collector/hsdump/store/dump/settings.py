"""dump.json, with all that decides a dump's tensors, and export.json, with an export's origin."""

import datetime
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.common.options import flag
from hsdump.common.outages import exists, is_folder
from hsdump.common.weights import same_weights, sampled_part, weights_revision
from hsdump.store.codecs import CodecName
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.record import DumpRecord
from hsdump.store.formats import FORMATS, FormatName
from hsdump.store.states.layout import POST, StateSpec

DUMP_VERSION = 3  # of the folder and its plan; a file of states names its own version

_LABELS = {
    "revision": "the model's revision or weights",
    "num_layers": "the model's depth",
    "hidden_size": "the model's width",
    "vocab_size": "the model's vocabulary",
    "final_state": "the final state (--no-final-state)",
    "template_hash": "the chat template",
}


class ExportRecord(DumpRecord):
    file_name = "export.json"
    if_damaged = "move it away and export again"

    source: str
    earlier_dtypes: list[CodecName]  # what the states have been stored as, oldest first

    def conflict(self, wanted: Self, root: Path) -> str | None:
        if self.earlier_dtypes == wanted.earlier_dtypes:  # the source itself may have moved
            return None
        return (
            f"{root} was exported from {self.source}, which stores its states in another type: "
            "use another --output-dir"
        )


def other_settings(root: Path, differences: list[str]) -> str:
    lead = f"{root} was made with other settings. Use its own, or another --output-dir:"
    return "\n".join([lead, *differences])


class DumpSettings(DumpRecord):
    file_name = "dump.json"
    if_damaged = "restore it from a copy, or move it away and run the command that made the dump"
    model_config = ConfigDict(frozen=True)

    format_version: int = 1
    format: FormatName
    model: str
    revision: str | None  # a hub commit, or a fingerprint of a folder's weights
    lora: str | None = None  # a fingerprint of the adapter
    lora_path: str | None = None
    num_layers: int
    hidden_size: int
    vocab_size: int
    layers: tuple[int, ...]  # ascending; layer k is the residual stream after k blocks
    final_state: bool
    dtype: CodecName
    window: int | None = None  # see states/windows.py; None: every token has its states
    template_hash: str | None = None
    template_date: datetime.date | None = None  # None when the template prints no date
    chat_template_kwargs: dict[str, Any] = {}
    train_on: str = "assistant"
    max_seq_len: int = 8192
    on_too_long: str = "skip"
    per_turn: bool | None = False  # None: for the chats that need it
    ids_per_source: bool = False
    mm_processor_kwargs: dict[str, Any] = {}

    @property
    def spec(self) -> StateSpec:
        return StateSpec.of(self)

    @property
    def trainer_applies_norm(self) -> bool:
        """Whether the format stores the last state only before the norm."""
        return self.final_state and POST not in FORMATS[self.format].layout(self.spec, False).slots

    def hash_for_stamps(self, engine: EngineRecord) -> str:
        """Hash everything that decides the states of given tokens."""
        own = self.model_dump(include={"format", "layers", "final_state", "dtype"})
        own["lora"] = sampled_part(self.lora)
        own |= self.model_dump(include={"mm_processor_kwargs", "window"}, exclude_defaults=True)
        revision = sampled_part(self.revision or engine.revision)
        return engine.hash_for_stamps([own, self.hidden_size, revision])

    @classmethod
    def exist_in(cls, root: Path) -> bool:
        return exists(root / cls.file_name)

    @classmethod
    def of(cls, root: Path) -> Self:
        if (settings := cls.load(root)) is None:
            raise UsageError(f"{root} is not a dump: it has no {cls.file_name}")
        return settings

    @classmethod
    def parse(cls, data: bytes, root: Path) -> Self:
        document = json.loads(data)
        version = document["format_version"]
        if version > DUMP_VERSION:
            raise UsageError(f"{root} has format version {version}: upgrade hsdump to open it")
        return cls.model_validate(document)

    def claim(self, root: Path) -> Self:
        """Save or check these settings, and raise an older dump's version to theirs.

        New files are written in the newest version, so a release that cannot read them must refuse
        the dump. Every command that writes states claims first, so this is the only migration.
        """
        stored = super().claim(root)
        if stored.format_version < self.format_version and os.access(root, os.W_OK):
            stored = stored.model_copy(update={"format_version": self.format_version})
            stored.save(root, replace=True)
        return stored

    def conflict(self, wanted: Self, root: Path) -> str | None:
        differences = self.differences(wanted)
        return other_settings(root, differences) if differences else None

    def differences(self, wanted: Self) -> list[str]:
        """Give a line for each setting that keeps `wanted` out of this dump."""
        ours, theirs = self.model_dump(mode="json"), wanted.model_dump(mode="json")
        ignored = {"format_version", "lora_path"}
        if self.revision is None or wanted.revision is None:  # planned without weights
            ignored.add("revision")
        elif same_weights(self.revision, wanted.revision):  # wherever they are mounted
            ignored |= {"model", "revision"}
        if same_weights(self.lora, wanted.lora):
            ignored.add("lora")
        return [
            f"  {_LABELS.get(name, flag(name))}: {json.dumps(value)} in the dump, "
            f"{json.dumps(theirs[name])} now"
            for name, value in ours.items()
            if name not in ignored and value != theirs[name]
        ]


def state_settings(
    facts: ModelFacts, spec: StateSpec, format: str, adapter: str | None, **token_settings: Any
) -> DumpSettings:
    """Make a new dump's settings. `token_settings` are those that decide tokens and masks."""
    resolved = FORMATS[format].resolve(spec)
    return DumpSettings(
        format_version=DUMP_VERSION,
        format=resolved.name,
        model=facts.name,
        revision=facts.revision,
        lora=_adapter_revision(adapter) if adapter else None,
        lora_path=os.path.abspath(adapter) if adapter else None,
        num_layers=facts.num_layers,
        vocab_size=facts.vocab_size,
        **asdict(spec),
        **token_settings,
    )


def _adapter_revision(folder: str) -> str:
    """Fingerprint an adapter. Raises rather than give None, which means no adapter."""
    revision = weights_revision(folder) if is_folder(folder) else None
    if not revision:
        raise UsageError(f"--lora {folder}: expected a folder with an adapter's weights")
    return revision
