"""dump.json: the format version and everything that decides the tensors."""

import datetime
import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from hsdump.config import Dtype, Format
from hsdump.core.errors import DamagedError, UsageError
from hsdump.core.options import flag
from hsdump.files.commit import commit_bytes

FORMAT_VERSION = 1
FILE_NAME = "dump.json"
ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1}
_LABELS = {
    "revision": "the model's revision or weights",
    "num_layers": "the model's depth",
    "hidden_size": "the model's width",
    "vocab_size": "the model's vocabulary",
    "final_state": "the final state (--no-final-state)",
    "template_hash": "the chat template",
}


class DumpSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    format: Format
    model: str
    revision: str | None  # a hub commit, or a fingerprint of a folder's weights
    lora: str | None = None  # a fingerprint of the adapter
    lora_path: str | None = None
    num_layers: int
    hidden_size: int
    vocab_size: int
    layers: tuple[int, ...]  # ascending; layer k is the residual stream after k blocks
    final_state: bool
    dtype: Dtype
    template_hash: str | None = None
    template_date: datetime.date | None = None  # None when the template prints no date
    chat_template_kwargs: dict[str, Any] = {}
    train_on: str = "assistant"
    max_seq_len: int = 8192
    on_too_long: str = "skip"

    def row_bytes(self, dtype: Dtype | None = None) -> int:
        """What one token's states take."""
        dtype = dtype or self.dtype
        scale = 4 if dtype == "fp8" else 0
        return (len(self.layers) + self.final_state) * (
            self.hidden_size * ITEM_BYTES[dtype] + scale
        )

    @classmethod
    def load(cls, root: Path) -> Self:
        path = root / FILE_NAME
        try:
            document = json.loads(path.read_bytes())
            if (version := document["format_version"]) > FORMAT_VERSION:
                raise UsageError(f"{root} has format version {version}: upgrade hsdump to open it")
            return cls.model_validate(document)
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"{root} is not a dump: it has no {FILE_NAME}") from None
        except (ValueError, KeyError, TypeError, ValidationError):
            raise DamagedError(f"{path} is damaged: restore it from a copy") from None

    def claim(self, root: Path) -> "DumpSettings":
        """Make `root` a dump with these settings, or check that it is one. Return the dump's."""
        if not (root / FILE_NAME).exists():
            commit_bytes(root, root / FILE_NAME, self.model_dump_json(indent=2).encode() + b"\n")
        stored = self.load(root)
        if differences := stored._differences(self):
            raise UsageError(
                f"{root} was made with other settings. Use its own, or another --output-dir:\n"
                + "\n".join(differences)
            )
        return stored

    def _differences(self, wanted: Self) -> list[str]:
        ours, theirs = self.model_dump(mode="json"), wanted.model_dump(mode="json")
        ignored = {"format_version", "lora_path"}
        if self.revision is None or wanted.revision is None:  # planned without weights
            ignored.add("revision")
        elif self.revision == wanted.revision:  # the same weights, wherever they are mounted
            ignored.add("model")
        return [
            f"  {_LABELS.get(name, flag(name))}: {json.dumps(value)} in the dump, "
            f"{json.dumps(theirs[name])} now"
            for name, value in ours.items()
            if name not in ignored and value != theirs[name]
        ]
