"""A codec turns states into the tensors that a file holds, and back. `--dtype` names one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from hsdump.common.dtypes import ELEMENTS
from hsdump.common.lazy import torch


@dataclass(frozen=True)
class CodecPart:
    """One of the tensors that encoded states take. It has a row per token."""

    suffix: str  # added to the name that the format gives the states
    element: str  # a key of ELEMENTS
    row_shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * ELEMENTS[self.element].size

    def view(self, data: torch.Tensor, num_rows: int) -> torch.Tensor:
        """View the bytes of whole rows in this part's type and shape."""
        return data.view(ELEMENTS[self.element].dtype).view(num_rows, *self.row_shape)


class Codec(ABC):
    """Has no state, and encodes each token by itself: rows arrive in any order and grouping."""

    name: str
    decoded = "bf16"  # the element type that `decode` returns
    is_plain = False  # its one part is the states themselves, as any trainer can read them
    overflows = False  # a model's state can be too large for it
    cosine_loss = 0.0  # how far a round trip may take the mean cosine from 1

    @abstractmethod
    def parts(self, num_slots: int, hidden_size: int, num_last: int) -> Sequence[CodecPart]:
        """The first is the large one, with no suffix. A writer keeps the others in memory.

        The last `num_last` slots hold the last state, from which a drafter's teacher is computed.
        A floating-point part starts with the axis of slots. It must be finite, and zero only for a
        state of zeros: `verify` checks that.
        """

    @abstractmethod
    def encode(
        self, states: Sequence[torch.Tensor], parts: Sequence[torch.Tensor], peaks: torch.Tensor
    ) -> None:
        """Fill `parts` from each slot's states [T, H], and `peaks` [T, S] from `peak`.

        This runs on the engine's device after every step, so it must not wait for that device.
        """

    @abstractmethod
    def decode(self, parts: Sequence[torch.Tensor], hidden_size: int) -> torch.Tensor:
        """The states [T, S, H], on the parts' device. Raises ValueError if those do not fit."""


def peak(states: torch.Tensor) -> torch.Tensor:
    """Each token's largest magnitude. From it the host sees NaN, overflow and empty rows."""
    return torch.linalg.vector_norm(states, torch.inf, dim=-1)
