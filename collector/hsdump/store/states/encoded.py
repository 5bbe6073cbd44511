"""One conversation as a shard holds it, with its states not yet decoded."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from hsdump.common.errors import DamagedError
from hsdump.common.lazy import torch
from hsdump.store.codecs import CODECS
from hsdump.store.states.layout import POST, PRE, count_last
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import Stored


@dataclasses.dataclass(frozen=True)
class Encoded:
    path: Path
    id: str
    input_ids: torch.Tensor
    loss_mask: torch.Tensor
    dtype: str
    parts: Sequence[torch.Tensor]  # the codec's
    hidden_size: int
    slots: tuple[str, ...]
    norm: FinalNorm | None

    def with_states(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return dataclasses.replace(self, parts=list(map(change, self.parts)))

    def decoded(self) -> Stored:
        states = decode(self.path, self.dtype, self.parts, self.hidden_size)
        last = dict(zip(self.slots, states.unbind(1), strict=True))
        aux, ids = states[:, : len(self.slots) - count_last(self.slots)], self.input_ids
        pre, post = last.get(PRE), last.get(POST)
        return Stored(
            self.path, self.id, ids, self.loss_mask, self.dtype, aux, pre, post, self.norm
        )


def decode(path: Path, dtype: str, parts: Sequence[torch.Tensor], hidden_size: int) -> torch.Tensor:
    """The states [T, S, H] of a file's parts."""
    try:
        if not parts[0].numel():
            raise ValueError(f"states {list(parts[0].shape)}")
        states = CODECS[dtype].decode(parts, hidden_size)
    except ValueError as error:
        raise DamagedError(f"{path} has {error}") from None
    if states.ndim != 3:
        raise DamagedError(f"{path} has states {list(states.shape)}, not [tokens, layers, width]")
    return states
