"""Reading a planned conversation's states, from whichever file of a dump holds them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from hsdump.common.errors import UsageError
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.formats.base import Place
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.layout import POST, PRE
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import Encoded, Stored


def readable_slots(dump: Dump) -> set[str]:
    """Name the slots that a dump stores, and POST if it can be derived from them."""
    record = EngineRecord.load(dump.root)
    has_norm = record is None or record.norm is not None
    slots = set(dump.format.layout(dump.settings.spec, has_norm).slots)
    return slots | {POST} if has_norm and PRE in slots else slots


def require_layers(root: Path, held: Sequence[int], wanted: Sequence[int], remedy: str) -> None:
    if lacking := [layer for layer in wanted if layer not in held]:
        raise UsageError(
            f"{root} has no layer {lacking[0]}: {_listed(wanted)} are needed, and it has "
            f"{_listed(held)} (layer k is the state after k blocks). {remedy}, or dump again with "
            f"--layers {_listed(sorted({*held, *wanted}))}"
        )


def _listed(layers: Sequence[int]) -> str:
    return ",".join(map(str, layers)) or "none"


class StateReader:
    """Reads one dump, can be pickled, and keeps no file open. A bad file is a DamagedError."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self._record: EngineRecord | None = None

    def norm(self) -> FinalNorm | None:
        self._record = self._record or EngineRecord.load(self.dump.root)
        return self._record.norm if self._record else None

    def slots(
        self, unit: int, conversation: Conversation, position_ids: np.ndarray | None = None
    ) -> dict[str, torch.Tensor]:
        """Read each slot's states [T, H]. POST is derived if it is not stored."""
        return self.read_planned(unit, conversation, position_ids).slots(self.dump.settings.layers)

    def read_planned(
        self, unit: int, conversation: Conversation, position_ids: np.ndarray | None = None
    ) -> Stored:
        """Read a conversation, and check its tokens and mask against the plan's."""
        place = Place(unit, conversation.index, conversation.id)
        stored = self.read(place, position_ids).decoded()
        stored.check_tokens(conversation)
        mask = torch.from_numpy(conversation.loss_mask.astype(np.int64))
        return dataclasses.replace(stored, id=conversation.id, loss_mask=mask)

    def read(self, place: Place, position_ids: np.ndarray | None = None) -> Stored | Encoded:
        format = self.dump.format
        return format.read(place, None if format.file_per_unit else self.norm(), position_ids)
