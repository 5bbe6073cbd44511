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
    """One tensor of the encoded states, such as the values or their scales. A row is a token."""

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
    """A codec is stateless, and encodes each token alone, so rows can arrive in any order."""

    name: str
    decoded = "bf16"  # the element type that `decode` returns
    is_plain = False  # its only part is the states themselves, which any trainer can read
    overflows = False  # whether a model's values can exceed its range
    cosine_loss = 0.0  # how far a round trip may take the mean cosine from 1

    @abstractmethod
    def parts(self, num_slots: int, hidden_size: int, num_last: int) -> Sequence[CodecPart]:
        """List the tensors that the states are stored in, first the large one with no suffix.

        The writer keeps the others in memory until it commits the file. The last `num_last` slots
        hold the last state, from which a drafter's teacher is computed. A floating-point part
        starts with the axis of slots. `verify` checks that it is finite, and nowhere all zeros.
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
        """Return the states [T, S, H] on the parts' device. Raise ValueError for bad parts."""


def peak(states: torch.Tensor) -> torch.Tensor:
    """Give each token's largest magnitude, which shows NaN, overflow and rows of zeros."""
    return torch.linalg.vector_norm(states, torch.inf, dim=-1)
