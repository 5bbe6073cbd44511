"""The formats that `torch.load` reads: ModelOpt's, SpecForge's and EAGLE's."""

from __future__ import annotations

import contextlib
import dataclasses
import gzip
import io
import mmap
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from hsdump.common.dtypes import element_name
from hsdump.common.errors import DamagedError, UsageError, is_the_machines_fault
from hsdump.common.lazy import torch
from hsdump.common.outages import raise_if_outage
from hsdump.store.codecs.base import Codec
from hsdump.store.containers.checksums import check_zip
from hsdump.store.containers.torch_writer import TorchFile
from hsdump.store.formats.base import ForeignFolder, Format
from hsdump.store.formats.contents import Contents, tensor_specs
from hsdump.store.formats.per_conversation import FilePerConversation, names_under
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.layout import POST, Layout, Plane, StateSpec
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import MismatchError, Stored


class TorchFiles(FilePerConversation):
    """Each file is a dict of tensors. The subclasses differ in its keys."""

    suffix = ".ckpt"
    endings: ClassVar[tuple[str, ...]] = (".ckpt",)
    layers_key: ClassVar[str | None] = None
    final_key: ClassVar[str]  # of the last state, after the norm
    arrangement: ClassVar[Literal["flat", "batched"]]

    @classmethod
    def planes(cls, spec: StateSpec, norm_is_derivable: bool) -> Sequence[Plane]:
        planes = []
        if cls.layers_key:
            planes.append(Plane(cls.layers_key, spec.layer_slots, cls.arrangement))
        if spec.final_state:
            planes.append(Plane(cls.final_key, (POST,), cls.arrangement))
        return planes

    @classmethod
    def takes(cls, codec: Codec) -> bool:
        return codec.is_plain

    @classmethod
    def contents(cls, layout: Layout, conversation: Conversation) -> Contents:
        tables = {
            "input_ids": conversation.input_ids.astype(np.int64),
            "loss_mask": conversation.loss_mask.astype(np.int64),
        }
        specs, small = tensor_specs(layout, len(conversation), tables)
        return Contents(TorchFile(specs, {"conversation_id": conversation.id}), small)

    def read_file(self, path: Path, norm: FinalNorm | None) -> Stored:
        return self.parse(path, self.spec.hidden_size)

    @classmethod
    def parse(cls, path: Path, hidden_size: int | None) -> Stored:
        """Read one file. `hidden_size` is needed only if the file has no final state."""
        document = load_torch_file(path)
        aux, last = (_states(path, document, key) for key in (cls.layers_key, cls.final_key))
        ids, mask = (_tensor(path, document, key, 1) for key in ("input_ids", "loss_mask"))
        if last is not None:
            hidden_size = last.shape[1]
            aux = last[:, :0] if aux is None else aux
        if aux is None or ids is None:
            lacking = "input_ids" if ids is None else cls.layers_key or cls.final_key
            raise MismatchError(f"{path} has no {lacking!r}, which {cls.name} needs")
        if hidden_size is None:
            raise UsageError(
                f"{path} has no final state, so the width of a layer is unknown "
                "(`hsdump verify` takes it from --model)"
            )
        if not hidden_size or aux.shape[1] % hidden_size:
            kind = MismatchError if last is None else DamagedError
            raise kind(f"{path} has aux states {aux.shape[1]} wide, in layers of {hidden_size}")
        aux = aux.reshape(len(aux), aux.shape[1] // hidden_size, hidden_size)
        pre, post = (last, None) if document.get("hidden_states_prenorm") is True else (None, last)
        name = document.get("conversation_id")
        name = str(name) if isinstance(name, str | int) else None
        return Stored(path, name, ids, mask, element_name(aux.dtype), aux, pre, post)

    @classmethod
    def has_files_in(cls, root: Path) -> bool:
        return any(names_under(root, cls.endings))

    @classmethod
    def open_foreign(cls, root: Path, hidden_size: int | None) -> _TorchFolder:
        names = sorted(names_under(root, cls.endings))
        if not names:
            raise UsageError(
                f"{root} is not a dump: it has no dump.json and no *{cls.suffix} files"
            )
        return _TorchFolder(cls, root, names, hidden_size)

    @classmethod
    def check_bytes(cls, path: Path, *, foreign: bool = False) -> None:
        check_zip(path, foreign=foreign)


class ModelOpt(TorchFiles):
    name = "modelopt"
    suffix, endings = ".pt", (".pt",)
    layers_key, final_key, arrangement = "aux_hidden_states", "hidden_states", "flat"
    guess_rank = 1


class Eagle(TorchFiles):
    name = "eagle"
    final_key, arrangement = "hidden_state", "flat"
    holds_layers = False


class SpecForgeDflash(TorchFiles):
    name = "specforge-dflash"
    endings = (".ckpt", ".ckpt.gz")
    layers_key, final_key, arrangement = "hidden_states", "target_last_hidden_states", "batched"
    needs_layers, needs_final_state = True, False


class SpecForge(TorchFiles):
    """SpecForge's EAGLE-3 files, which hold exactly three layers and the final state."""

    name = "specforge"
    endings = (".ckpt", ".ckpt.gz")
    layers_key, final_key, arrangement = "aux_hidden_state", "hidden_state", "batched"
    guess_rank = 2

    @classmethod
    def resolve(cls, spec: StateSpec) -> type[Format]:
        is_eagle3 = len(spec.layers) == 3 and spec.final_state
        return super().resolve(spec) if is_eagle3 else SpecForgeDflash.resolve(spec)

    @classmethod
    def open_foreign(cls, root: Path, hidden_size: int | None) -> _TorchFolder:
        """Three formats share the suffix. The first file that loads tells which this is."""
        folder = super().open_foreign(root, hidden_size)
        for name in folder.names:
            with contextlib.suppress(DamagedError):
                keys = load_torch_file(root / name).keys()
                if cls.layers_key not in keys:
                    folder.format = Eagle if Eagle.final_key in keys else SpecForgeDflash
                break
        return folder


@dataclasses.dataclass
class _TorchFolder(ForeignFolder):
    format: type[TorchFiles]
    root: Path
    names: list[str]
    hidden_size: int | None

    def read(self, position: int) -> Stored:
        stored = self.format.parse(self.root / self.names[position], self.hidden_size)
        name = re.sub(r"\.(pt|ckpt)(\.gz)?$", "", self.names[position])
        # Early ModelOpt dumps have no mask, and its trainer then trains on every token.
        mask = torch.ones_like(stored.input_ids) if stored.loss_mask is None else stored.loss_mask
        return dataclasses.replace(stored, id=stored.id or name, loss_mask=mask)

    def listing_faults(self) -> list[str]:
        names = set(self.names)
        return [
            f"{self.root / name} is also there as .gz, so the trainer would read it twice"
            for name in self.names
            if f"{name}.gz" in names
        ]


def load_torch_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        magic = file.read(2)
    try:
        source = io.BytesIO(gzip.decompress(path.read_bytes())) if magic == b"\x1f\x8b" else path
        with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
            document = torch.load(source, "cpu", weights_only=True, mmap=magic == b"PK")
    except pickle.UnpicklingError:
        kind = MismatchError if magic == b"PK" else DamagedError  # a zip may be a sound checkpoint
        raise kind(f"{path} is damaged, or holds more than tensors and text") from None
    except Exception as error:  # torch's zip reader and unpickler raise many kinds
        raise_if_outage(error, path)
        if is_the_machines_fault(error):
            raise
        raise DamagedError(f"{path} is cut short or damaged: torch cannot load it") from None
    if not isinstance(document, dict):
        raise MismatchError(f"{path} holds a {type(document).__name__}, not a conversation")
    return document


def _states(path: Path, document: dict[str, Any], key: str | None) -> torch.Tensor | None:
    states = _tensor(path, document, key, 2)
    if states is not None and not states.is_floating_point():
        raise DamagedError(f"{path} has {key!r} of {states.dtype}")
    return states


def _tensor(
    path: Path, document: dict[str, Any], key: str | None, ndim: int
) -> torch.Tensor | None:
    """Take a tensor from a file's dict, without its batch axis. Return None if it is absent."""
    value = document.get(key) if key else None
    if value is None:
        return None
    if not isinstance(value, torch.Tensor):
        raise DamagedError(f"{path} has a {type(value).__name__} as {key!r}, not a tensor")
    if value.ndim == ndim + 1 and len(value) == 1:
        value = value[0]
    if value.ndim != ndim:
        raise DamagedError(f"{path} has {key!r} of shape {list(value.shape)}")
    return value.detach()
