"""From an engine's states to a layout's bytes, on whatever device the states are."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from hsdump.config import Dtype
from hsdump.files.container import PAGE, round_up
from hsdump.states.layout import Layout, slot_label

TORCH_DTYPES: dict[Dtype, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}
FP8_MAX = 448.0
_SMALLEST_SCALE = 1e-30  # an all-zero state must not divide by zero


def packed_bytes(layout: Layout, num_rows: int) -> int:
    return _starts(layout, num_rows)[-1] + 4 * num_rows * len(layout.slots)


def rows_that_fit(layout: Layout, capacity: int) -> int:
    room = capacity - PAGE * len(layout.planes)
    return room // (len(layout.slots) * (layout.slot_bytes + 4))


def _starts(layout: Layout, num_rows: int) -> list[int]:
    """Where each plane starts in a buffer, and last where the scales do."""
    starts = [0]
    for plane in layout.planes:
        starts.append(round_up(starts[-1] + num_rows * len(plane.slots) * layout.slot_bytes, PAGE))
    return starts


def pack(layout: Layout, states: Mapping[str, torch.Tensor], buffer: torch.Tensor) -> None:
    """Gather each slot's [T, H] into a uint8 buffer: the planes, then a scale per token and slot.

    The scale is the state's largest magnitude over FP8_MAX. fp8 needs it, and for every type it
    lets the host find a NaN, an overflow or an empty row without reading the states again.
    """
    num_rows = len(states[layout.slots[0]])
    starts = _starts(layout, num_rows)
    scales = buffer[starts[-1] : packed_bytes(layout, num_rows)].view(torch.float32)
    columns = iter(scales.view(num_rows, -1, 1).unbind(1))
    for plane, start in zip(layout.planes, starts, strict=False):
        shape = num_rows, len(plane.slots), layout.hidden_size
        size = num_rows * len(plane.slots) * layout.slot_bytes
        target = buffer[start : start + size].view(TORCH_DTYPES[layout.dtype]).view(shape)
        for slot, stored in zip(plane.slots, target.unbind(1), strict=True):
            source, scale = states[slot], next(columns)
            if layout.dtype != "fp8":
                source = stored.copy_(source)  # measured after the cast, which can overflow
            scale.copy_(torch.linalg.vector_norm(source, torch.inf, dim=-1, keepdim=True))
            scale.div_(FP8_MAX).clamp_(min=_SMALLEST_SCALE)
            if layout.dtype == "fp8":
                torch.div(source, scale, out=stored)


@dataclass(frozen=True)
class PackedRows:
    """A packed buffer on the host."""

    layout: Layout
    num_rows: int
    buffer: np.ndarray

    def tensors(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Those rows of each stored tensor, as bytes [rows, bytes per row]. Nothing is copied."""
        found = {}
        for plane, at in zip(self.layout.planes, _starts(self.layout, self.num_rows), strict=False):
            width = len(plane.slots) * self.layout.slot_bytes
            rows = self.buffer[at + start * width : at + stop * width]
            found[plane.name] = rows.reshape(stop - start, width)
        if name := self.layout.scales_name:
            found[name] = self._scales(start, stop).view(np.uint8)
        return found

    def fault(self, start: int, stop: int, first_token: int) -> tuple[str, str] | None:
        """The reason and the detail, if one of those rows must not be stored."""
        scales = self._scales(start, stop)
        if not np.isfinite(scales).all():
            row, column = np.argwhere(~np.isfinite(scales))[0]
            place = f"{slot_label(self.layout.slots[column])} at token {first_token + row}"
            if self.layout.dtype == "fp16" and np.isinf(scales[row, column]):
                return "overflow", f"{place} is too large for fp16: use --dtype bf16"
            return "not_finite", f"{place} holds NaN or infinity: check the weights and their dtype"
        empty = (scales <= np.float32(_SMALLEST_SCALE)).all(axis=1)
        if empty.any() and self.layout.slots != ("0",):  # a padding token's embedding may be zero
            return "all_zero", f"every state at token {first_token + empty.argmax()} is zero"
        return None

    def _scales(self, start: int, stop: int) -> np.ndarray:
        at, width = _starts(self.layout, self.num_rows)[-1], 4 * len(self.layout.slots)
        rows = self.buffer[at + start * width : at + stop * width]
        return rows.view(np.float32).reshape(stop - start, -1)


def host_buffer(size: int) -> torch.Tensor:
    """Page-aligned bytes, as O_DIRECT needs."""
    raw = torch.empty(size + PAGE, dtype=torch.uint8)
    start = -raw.data_ptr() % PAGE
    return raw[start : start + size]


def pack_on_host(layout: Layout, states: Mapping[str, torch.Tensor]) -> PackedRows:
    first = states[layout.slots[0]]
    buffer = host_buffer(packed_bytes(layout, len(first)))
    if first.device.type == "cpu":
        pack(layout, states, buffer)
    else:
        staged = torch.empty_like(buffer, device=first.device)
        pack(layout, states, staged)
        buffer.copy_(staged)
    return PackedRows(layout, len(first), buffer.numpy())
