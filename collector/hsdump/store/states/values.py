"""Finding states that no model produces: NaN, infinity, and zeros throughout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hsdump.common.dtypes import ELEMENTS, element_name
from hsdump.common.errors import DamagedError
from hsdump.common.lazy import torch
from hsdump.store.states.layout import POST, PRE, slot_label
from hsdump.store.states.stored import Stored


@dataclass(frozen=True)
class Flaw:
    row: int
    label: str
    is_zero: bool = False  # else it is not finite

    def describe(self, place: str) -> str:
        if self.is_zero:
            return f"has only zeros at {place}, in {self.label}"
        return f"holds NaN or infinity in {self.label} at {place}"


def is_float(tensor: torch.Tensor) -> bool:
    element = ELEMENTS.get(element_name(tensor.dtype))
    return element is not None and element.not_finite_bits is not None


def find_flaw(parts: Sequence[torch.Tensor], labels: Sequence[str]) -> Flaw | None:
    """The first flaw in tensors [rows, slots, H], whose slots together have these labels."""
    measured = [_measure(part) for part in parts if part.numel()]
    if not measured:
        return None
    not_finite, zero = (np.concatenate(columns, axis=1) for columns in zip(*measured, strict=True))
    if not_finite.any():
        row, column = np.argwhere(not_finite)[0]
        return Flaw(int(row), labels[column])
    zero[:, 0] &= labels[0] not in (slot_label("0"), "slot 0")  # a padding token's embedding may be
    if zero.any():
        row, column = np.argwhere(zero)[0]
        return Flaw(int(row), labels[column], is_zero=True)
    return None


def check_values(stored: Stored, layers: Sequence[int] | None) -> None:
    count = stored.aux.shape[1]
    labels = [slot_label(str(k)) for k in layers] if layers else [f"slot {i}" for i in range(count)]
    last = {slot: s for slot, s in ((PRE, stored.pre), (POST, stored.post)) if s is not None}
    parts = [stored.aux, *(states[:, None] for states in last.values())]
    if odd := [part.dtype for part in parts if not is_float(part)]:
        raise DamagedError(f"{stored.path} has states of {odd[0]}")
    if flaw := find_flaw(parts, [*labels, *map(slot_label, last)]):
        raise DamagedError(f"{stored.path} {flaw.describe(f'token {flaw.row}')}")


def _measure(states: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each row and slot: whether a value is not finite, and whether all are zero.

    It compares the bits as integers, which needs no copy and keeps up with the checksum.
    """
    limit = ELEMENTS[element_name(states.dtype)].not_finite_bits or 0
    signed = states.view(ELEMENTS[f"int{8 * states.itemsize}"].dtype).numpy()
    highest = signed.view(f"u{signed.itemsize}").max(axis=-1)  # of the negative values, if any
    sign = 1 << (8 * signed.itemsize - 1)
    return (signed.max(axis=-1) >= limit) | (highest >= sign + limit), highest == 0
