"""Which states a dump keeps, and how they are arranged in a file's tensors.

A slot names one state of a token: "15" is layer 15, and PRE and POST are the last state before
and after the final norm. A plane is a group of slots that a file stores side by side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from hsdump.store.codecs import CODECS
from hsdump.store.codecs.base import Codec, CodecPart

PRE, POST = "pre", "post"


@dataclass(frozen=True)
class StateSpec:
    layers: tuple[int, ...]  # ascending; layer k is the residual stream after k blocks
    final_state: bool
    dtype: str  # a codec's name
    hidden_size: int
    window: int | None = None  # see windows.py; None: every token has its states

    @classmethod
    def of(cls, source: Any) -> Self:
        """Copy the fields from a dump's settings, an order or a server's info."""
        window = getattr(source, "window", None)  # a server has none
        return cls(source.layers, source.final_state, source.dtype, source.hidden_size, window)

    @property
    def codec(self) -> Codec:
        return CODECS[self.dtype]

    @property
    def layer_slots(self) -> tuple[str, ...]:
        return tuple(map(str, self.layers))

    @property
    def row_bytes(self) -> int:
        """The size of one token's encoded states."""
        num_slots = len(self.layers) + self.final_state
        parts = self.codec.parts(num_slots, self.hidden_size, int(self.final_state))
        return sum(part.row_bytes for part in parts)


@dataclass(frozen=True)
class Plane:
    name: str
    slots: tuple[str, ...]
    arrangement: Literal["stacked", "flat", "batched"]  # [T, S, H], [T, S*H] or [1, T, S*H]


@dataclass(frozen=True)
class StateTensor:
    """One of a codec's parts, for one plane."""

    plane: Plane
    part: CodecPart

    @property
    def name(self) -> str:
        return self.plane.name + self.part.suffix

    def shape(self, num_rows: int) -> tuple[int, ...]:
        if self.plane.arrangement == "stacked":
            return num_rows, *self.part.row_shape
        flat = num_rows, math.prod(self.part.row_shape)
        return flat if self.plane.arrangement == "flat" else (1, *flat)


@dataclass(frozen=True)
class Layout:
    """The tensors in which a format stores the states of one StateSpec."""

    planes: tuple[Plane, ...]
    codec: Codec
    hidden_size: int

    @cached_property
    def slots(self) -> tuple[str, ...]:
        return tuple(slot for plane in self.planes for slot in plane.slots)

    @cached_property
    def tensors(self) -> tuple[StateTensor, ...]:
        return tuple(
            StateTensor(plane, part)
            for plane in self.planes
            for part in self.codec.parts(
                len(plane.slots), self.hidden_size, count_last(plane.slots)
            )
        )

    @cached_property
    def row_bytes(self) -> int:
        return sum(tensor.part.row_bytes for tensor in self.tensors)


def count_last(slots: Sequence[str]) -> int:
    """Count the slots that hold the last state. They always follow the layers."""
    return sum(slot in (PRE, POST) for slot in slots)


def slot_label(slot: str) -> str:
    final = {PRE: "the last state before the norm", POST: "the last state after the norm"}
    return final.get(slot, f"layer {slot}")
