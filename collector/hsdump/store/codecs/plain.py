"""States as they are, cast to a floating-point type."""

from __future__ import annotations

from collections.abc import Sequence

from hsdump.common.lazy import torch
from hsdump.store.codecs.base import Codec, CodecPart, peak


class Plain(Codec):
    is_plain = True

    def __init__(self, element: str, *, overflows: bool = False) -> None:
        self.name, self.decoded, self.overflows = element, element, overflows

    def parts(self, num_slots: int, hidden_size: int, num_last: int) -> Sequence[CodecPart]:
        return [CodecPart("", self.name, (num_slots, hidden_size))]

    def encode(
        self, states: Sequence[torch.Tensor], parts: Sequence[torch.Tensor], peaks: torch.Tensor
    ) -> None:
        for slot, source in enumerate(states):
            stored = parts[0][:, slot].copy_(source)
            peaks[:, slot] = peak(stored)  # after the cast, which can overflow

    def decode(self, parts: Sequence[torch.Tensor], hidden_size: int) -> torch.Tensor:
        return parts[0]
