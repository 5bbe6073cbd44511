"""Encoding an engine's states into a layout's bytes, on whichever device the states are.

A buffer holds the rows of each of the layout's tensors, each starting on a page. Last come the
peaks: the largest magnitude of each state, from which the host finds bad rows without reading them.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from hsdump.store.containers.container import PAGE, round_up
from hsdump.store.states.layout import Layout, Plane, slot_label
from hsdump.store.writer.order import Fault

PEAK_BYTES = 4
_NEARLY_ZERO = 1e-27  # a codec's scale cannot be much smaller


def packed_bytes(layout: Layout, num_rows: int) -> int:
    return _starts(layout, num_rows)[-1] + PEAK_BYTES * num_rows * len(layout.slots)


def rows_that_fit(layout: Layout, capacity: int) -> int:
    room = capacity - PAGE * len(layout.tensors)
    return room // (layout.row_bytes + PEAK_BYTES * len(layout.slots))


def _starts(layout: Layout, num_rows: int) -> list[int]:
    """Give the offset of each tensor in a buffer, and last that of the peaks."""
    starts = [0]
    for tensor in layout.tensors:
        starts.append(round_up(starts[-1] + num_rows * tensor.part.row_bytes, PAGE))
    return starts


def pack(layout: Layout, states: Mapping[str, torch.Tensor], buffer: torch.Tensor) -> None:
    """Encode each slot's [T, H] into a uint8 buffer."""
    num_rows = len(states[layout.slots[0]])
    starts = _starts(layout, num_rows)
    parts: dict[Plane, list[torch.Tensor]] = defaultdict(list)
    for tensor, start in zip(layout.tensors, starts, strict=False):
        data = buffer[start : start + num_rows * tensor.part.row_bytes]
        parts[tensor.plane].append(tensor.part.view(data, num_rows))
    peaks = buffer[starts[-1] : packed_bytes(layout, num_rows)].view(torch.float32)
    by_plane = peaks.view(num_rows, -1).split([len(plane.slots) for plane in layout.planes], 1)
    for plane, plane_peaks in zip(layout.planes, by_plane, strict=True):
        layout.codec.encode([states[slot] for slot in plane.slots], parts[plane], plane_peaks)


@dataclass(frozen=True)
class PackedRows:
    """A packed buffer on the host."""

    layout: Layout
    num_rows: int
    buffer: np.ndarray

    def tensors(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """View these rows of each tensor as bytes [rows, bytes per row], without a copy."""
        starts = _starts(self.layout, self.num_rows)
        return {
            tensor.name: self._rows(at, tensor.part.row_bytes, start, stop)
            for tensor, at in zip(self.layout.tensors, starts, strict=False)
        }

    def fault(self, start: int, stop: int, first_token: int) -> tuple[int, Fault] | None:
        """Find the first bad row. Return its offset from `start` and its fault, or None."""
        layout, at = self.layout, _starts(self.layout, self.num_rows)[-1]
        peaks = self._rows(at, PEAK_BYTES * len(layout.slots), start, stop).view(np.float32)
        if not np.isfinite(peaks).all():
            row, column = np.argwhere(~np.isfinite(peaks))[0]
            place = f"{slot_label(layout.slots[column])} at token {first_token + row}"
            if layout.codec.overflows and np.isinf(peaks[row, column]):
                detail = f"{place} is too large for {layout.codec.name}: use --dtype bf16"
                return int(row), Fault(reason="overflow", detail=detail)
            detail = f"{place} holds NaN or infinity: check the weights and their dtype"
            return int(row), Fault(reason="not_finite", detail=detail)
        empty = peaks <= _NEARLY_ZERO
        empty[:, 0] &= layout.slots[0] != "0"  # a padding token's embedding may be zero
        if empty.any():
            row, column = np.argwhere(empty)[0]
            what = "every state" if empty[row].all() else slot_label(layout.slots[column])
            detail = f"{what} at token {first_token + row} is zero: the engine did not compute it"
            return int(row), Fault(reason="all_zero", detail=detail)
        return None

    def _rows(self, at: int, width: int, start: int, stop: int) -> np.ndarray:
        return self.buffer[at + start * width : at + stop * width].reshape(stop - start, width)


def host_buffer(size: int) -> torch.Tensor:
    """Allocate bytes that start on a page, as O_DIRECT needs."""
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
