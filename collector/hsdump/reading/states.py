"""A planned conversation's states, from whichever file of a dump holds them."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import torch

from hsdump.capture.packing import TORCH_DTYPES
from hsdump.core.errors import DamagedError
from hsdump.dump.engine_record import EngineRecord
from hsdump.dump.folder import Dump
from hsdump.formats.shards import Shard, open_shard
from hsdump.formats.torch_files import read_speculators_file, read_torch_file
from hsdump.states.conversation import Conversation
from hsdump.states.layout import POST, PRE
from hsdump.states.norm import FinalNorm
from hsdump.states.stored import MismatchError, Stored


class StateReader:
    """Picklable, and holds no file open. A file that does not fit the dump is a DamagedError."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self._record: EngineRecord | None = None

    def norm(self) -> FinalNorm | None:
        self._record = self._record or EngineRecord.load(self.dump.root)
        return self._record.norm if self._record else None

    def slots(self, unit: int, conversation: Conversation) -> dict[str, torch.Tensor]:
        """Each slot's states [T, H], with PRE where it is stored and POST stored or derived."""
        return self.read_planned(unit, conversation).slots(self.dump.settings.layers)

    def read_planned(self, unit: int, conversation: Conversation) -> Stored:
        """Read a conversation, and check its tokens and mask against the plan's."""
        stored = self.read(unit, conversation.index, conversation.id)
        check_tokens(stored.path, stored.input_ids, stored.loss_mask, conversation)
        mask = torch.from_numpy(conversation.loss_mask.astype(np.int64))
        return dataclasses.replace(stored, id=conversation.id, loss_mask=mask)

    def read(self, unit: int, index: int, conversation_id: str) -> Stored:
        """What the file holds. In speculators' format that includes no id and no mask."""
        try:
            try:
                stored = self._read(unit, index, conversation_id)
            except FileNotFoundError:  # a speculators file moves once, when it is published
                stored = self._read(unit, index, conversation_id)
        except FileNotFoundError as error:
            raise DamagedError(f"{error.filename} is missing") from None
        if stored.id != conversation_id and self.dump.settings.format != "speculators":
            raise DamagedError(f"{stored.path} holds {stored.id!r}, not {conversation_id!r}")
        self.check_layout(stored)
        return stored

    def _read(self, unit: int, index: int, conversation_id: str) -> Stored:
        settings = self.dump.settings
        if settings.format == "shards":
            return self._shard_with(unit, index, conversation_id).read(index)
        path = self.dump.conversation_path(unit, index, conversation_id)
        if settings.format == "speculators":
            return read_speculators_file(path, self.norm())
        return read_torch_file(path, settings.format, settings.hidden_size)

    def _shard_with(self, unit: int, index: int, conversation_id: str) -> Shard:
        for number in itertools.count():
            path = self.dump.commit_path(unit, number)
            if number and not path.exists():
                break
            if index in (shard := open_shard(path)).places:
                self.check_slots(path, shard.slots)
                return shard
        raise DamagedError(f"{self.dump.commit_path(unit)} lacks {conversation_id!r}")

    def check_slots(self, path: Path, slots: tuple[str, ...]) -> None:
        aux = tuple(map(str, self.dump.settings.layers))
        if slots not in (aux, (*aux, PRE), (*aux, PRE, POST)):
            raise MismatchError(f"{path} has the slots {list(slots)}, not dump.json's {list(aux)}")

    def check_layout(self, stored: Stored) -> None:
        settings = self.dump.settings
        has_final = stored.pre is not None or stored.post is not None
        found = stored.aux.shape[1], stored.aux.shape[2], stored.dtype, has_final
        dtype = TORCH_DTYPES[settings.dtype]
        wanted = len(settings.layers), settings.hidden_size, dtype, settings.final_state
        if found != wanted:
            raise MismatchError(
                f"{stored.path} holds {_describe(*found)}, but dump.json says {_describe(*wanted)}"
            )
        if settings.format != "speculators" and stored.loss_mask is None:
            raise DamagedError(f"{stored.path} has no loss_mask")
        if settings.format == "shards" and has_final and stored.post is None and not stored.norm:
            raise DamagedError(f"{stored.path} lacks the final norm")


def check_tokens(
    path: Path, input_ids: torch.Tensor, loss_mask: torch.Tensor | None, planned: Conversation
) -> None:
    pairs = {"token ids": (input_ids, planned.input_ids), "mask": (loss_mask, planned.loss_mask)}
    for what, (found, wanted) in pairs.items():
        if found is not None and not np.array_equal(found.long().numpy(), wanted):
            raise DamagedError(f"{path} differs from the plan in the {what} of {planned.id!r}")


def _describe(num_layers: int, width: int, dtype: torch.dtype, has_final: bool) -> str:
    final = "and a final state" if has_final else "and no final state"
    return f"{num_layers} layers of width {width} in {str(dtype).removeprefix('torch.')} {final}"
