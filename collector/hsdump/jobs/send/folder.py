"""The folder that `send` writes, which ModelOpt's own script may have begun."""

import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import xxhash

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import DamagedError, UsageError
from hsdump.common.globs import matching_in
from hsdump.common.outages import list_folder
from hsdump.common.weights import same_weights, sampled_part
from hsdump.engines.vllm.channel import ServerInfo
from hsdump.prepare.rows.conversation import RowError
from hsdump.store.containers.checksums import Stamp
from hsdump.store.containers.probe import probe_file_system
from hsdump.store.dump import ownership
from hsdump.store.dump.record import DumpRecord
from hsdump.store.formats.per_conversation import file_stem
from hsdump.store.formats.torch_files import ModelOpt
from hsdump.store.states.conversation import Conversation, contents_hash
from hsdump.store.states.stored import MismatchError

_SHARD_FOLDER = re.compile(r"train-\d{5,}-\d{5,}")


class _SendRecord(DumpRecord, extra="allow"):
    """The model and layers of a folder's .pt files. Extra fields are vLLM's flags."""

    file_name = "hsdump-send.json"
    if_damaged = "restore it from a copy, or move it away and run the same command again"

    model: str
    layers: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, info: ServerInfo) -> Self:
        states = {"model": info.revision or info.model, "layers": info.layers, "dtype": info.dtype}
        return cls.model_validate(states | info.record.overrides)

    def conflict(self, wanted: Self, root: Path) -> str | None:
        has_same_flags = self.model_dump(exclude={"model"}) == wanted.model_dump(exclude={"model"})
        if has_same_flags and same_weights(self.model, wanted.model):
            return None
        return (
            f"{root} holds states of {self.model_dump_json()}, but the server makes "
            f"{wanted.model_dump_json()}: use another --output-dir"
        )


def settings_hash_of(info: ServerInfo) -> str:
    record = _SendRecord.of(info).model_dump()
    record["model"] = sampled_part(info.revision) or info.model
    return xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True).encode())


def check_folder(root: Path, inputs: Iterable[Path]) -> None:
    """Refuse a folder unless it is empty, or `send` or ModelOpt's script has written to it."""
    if ownership.is_dump(root):
        raise UsageError(f"{root} was made by `hsdump run`: use that, or another --output-dir")
    if not root.is_dir() or not (_shard_folders(root) or (root / _SendRecord.file_name).exists()):
        ownership.require_empty(root, inputs)


def claim_folder(root: Path, info: ServerInfo) -> None:
    """Record the server's settings in the folder, or check them against the recorded ones."""
    if not info.final_state:
        raise UsageError(
            "ModelOpt needs the final state: start the server without --no-final-state"
        )
    if not _SendRecord.load(root):
        files = (path for folder in _shard_folders(root) for path in matching_in(folder, "*.pt"))
        found = ownership.settings_hashes_of(files)
        if found and settings_hash_of(info) not in found:
            raise UsageError(
                f"{root} has lost its {_SendRecord.file_name}, and holds states of another model "
                "or other layers: use a server like the one that made them, or another --output-dir"
            )
    remove_dead_temps(root)
    probe_file_system(root)
    wanted = _SendRecord.of(info)
    if wanted.claim(root).model != wanted.model:  # release 0.1 hashed only samples of the weights
        wanted.save(root, replace=True)


def check_existing(path: Path, name: str, forms: list[Conversation], info: ServerInfo) -> None:
    """Raise a DamagedError unless this file holds the conversation, in one of any `forms`."""
    if not path.is_file():
        raise DamagedError(f"{path} is not a file")
    if stamp := Stamp.read(path):
        if stamp.settings_hash != settings_hash_of(info):
            raise MismatchError(f"{path} was made with other layers or another model")
        if forms:
            if stamp.contents not in (contents_hash([form]) for form in forms):
                raise MismatchError(f"{path} holds other tokens than this row has now")
            return
    # ModelOpt's script tokenizes in its own way, so its files' tokens are not compared.
    stored = ModelOpt.parse(path, info.hidden_size)
    if stored.id not in (None, name):
        raise MismatchError(f"{path} holds {stored.id!r}, not {name!r}")
    if stored.aux.shape[1:] != (len(info.layers), info.hidden_size):
        raise MismatchError(f"{path} holds other layers than the server makes")


class Names:
    """Gives each id a file name: `<id>.pt`, or a hashed name if that is unsafe or would collide."""

    def __init__(self, existing: Iterable[str]) -> None:
        self.existing = set(existing)
        self._ids: set[str] = set()
        self._folded: set[str] = set()

    def take(self, conversation_id: str) -> str:
        if conversation_id in self._ids:
            raise RowError("duplicate_id", "an earlier row has this id; give each its own")
        self._ids.add(conversation_id)
        name = f"{conversation_id}.pt"
        plain = name.isprintable() and "/" not in name and len(name.encode()) <= 255
        if name not in self.existing and (not plain or _fold(name) in self._folded):
            name = f"{file_stem(name + '~')}.pt"  # the tilde makes `file_stem` add a hash
        self._folded.add(_fold(name))
        return name


def _shard_folders(root: Path) -> list[Path]:
    return [root / name for name in list_folder(root) if _SHARD_FOLDER.fullmatch(name)]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
