"""Finding states that no model produces: NaN, infinity, and tokens that are zero throughout."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hsdump.core.errors import DamagedError
from hsdump.states.layout import POST, PRE, slot_label
from hsdump.states.stored import Stored

# The bits of the smallest magnitude that is not finite. Comparing integers needs no temporary
# tensor and no conversion, so this keeps up with the checksum.
_NOT_FINITE = {
    torch.bfloat16: (torch.int16, 0x7F80),
    torch.float16: (torch.int16, 0x7C00),
    torch.float32: (torch.int32, 0x7F80_0000),
    torch.float64: (torch.int64, 0x7FF0 << 48),
    torch.float8_e4m3fn: (torch.int8, 0x7F),
}


@dataclass(frozen=True)
class Flaw:
    row: int
    label: str | None  # the state that is not finite; None when the whole row is zero

    def describe(self, place: str) -> str:
        if self.label is None:
            return f"has only zeros at {place}"
        return f"holds NaN or infinity in {self.label} at {place}"


def find_flaw(parts: Sequence[torch.Tensor], labels: Sequence[str]) -> Flaw | None:
    """The first flaw in tensors [rows, slots, H], whose slots together have these labels."""
    measured = [_measure(part) for part in parts if part.numel()]
    if not measured:
        return None
    not_finite, zero = (np.concatenate(columns, axis=1) for columns in zip(*measured, strict=True))
    if not_finite.any():
        row, column = np.argwhere(not_finite)[0]
        return Flaw(int(row), labels[column])
    empty = zero.all(axis=1)
    if empty.any() and list(labels) != [slot_label("0")]:  # a padding token's embedding may be zero
        return Flaw(int(empty.argmax()), None)
    return None


def check_values(stored: Stored, layers: Sequence[int] | None) -> None:
    count = stored.aux.shape[1]
    labels = [slot_label(str(k)) for k in layers] if layers else [f"slot {i}" for i in range(count)]
    last = {slot: s for slot, s in ((PRE, stored.pre), (POST, stored.post)) if s is not None}
    parts = [stored.aux, *(states[:, None] for states in last.values())]
    if odd := [part.dtype for part in parts if part.dtype not in _NOT_FINITE]:
        raise DamagedError(f"{stored.path} has states of {odd[0]}")
    if flaw := find_flaw(parts, [*labels, *map(slot_label, last)]):
        raise DamagedError(f"{stored.path} {flaw.describe(f'token {flaw.row}')}")


def _measure(states: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each row and slot: whether a value is not finite, and whether all are zero."""
    integer, limit = _NOT_FINITE[states.dtype]
    signed = states.view(integer).numpy()
    highest = signed.view(f"u{signed.itemsize}").max(axis=-1)  # of the negative values, if any
    sign = 1 << (8 * signed.itemsize - 1)
    return (signed.max(axis=-1) >= limit) | (highest >= sign + limit), highest == 0
