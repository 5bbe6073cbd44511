"""Layers in 4 bits a value, and the last state in 6. They read back as bf16.

A state's channels form groups of 64. Each group is rotated by a Hadamard matrix, which spreads a
huge channel over the whole group, and rounded in even steps up to its largest magnitude. So nothing
is clipped, and nothing needs calibration. docs/format.md describes the bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from hsdump.common.lazy import torch
from hsdump.store.codecs.base import Codec, CodecPart, peak
from hsdump.store.codecs.kernels import compiled_kernels, gpu_kernels
from hsdump.store.containers.mapping import block_rows, fresh_tensor

GROUP = 64
LAYER_BITS, LAST_BITS = 4, 6
# Bit k negates a group's channel k. Without that, a group of equal values would rotate into one
# huge value. The bits are the first binary digits of pi's fraction.
_FLIPS = 0x243F6A8885A308D3
SIGNS = np.array([1 - 2 * (_FLIPS >> k & 1) for k in range(GROUP)], np.float32)


class Int4(Codec):
    name = "int4"
    cosine_loss = 0.006

    def parts(self, num_slots: int, hidden_size: int, num_last: int) -> Sequence[CodecPart]:
        num_groups = -(-hidden_size // GROUP)
        bits = LAYER_BITS * (num_slots - num_last) + LAST_BITS * num_last
        return [
            CodecPart("", "uint8", (num_groups * GROUP * bits // 8,)),
            CodecPart("_scales", "bf16", (num_slots, num_groups)),
        ]

    def encode(
        self, states: Sequence[torch.Tensor], parts: Sequence[torch.Tensor], peaks: torch.Tensor
    ) -> None:
        for slot, (source, stored) in enumerate(zip(states, _by_slot(*parts), strict=True)):
            peaks[:, slot] = peak(source)
            if kernels := gpu_kernels(source):
                rotation = _rotations(source.device)[0]
                kernels.rotate_and_round(source, *stored, rotation, _top_code(stored[1]))
                continue
            step = block_rows(source)
            for blocks in zip(*(each.split(step) for each in (source, *stored)), strict=True):
                _encode(*blocks)

    def decode(self, parts: Sequence[torch.Tensor], hidden_size: int) -> torch.Tensor:
        codes, scales = parts
        slots = _by_slot(codes, scales)
        if scales.shape[2] != -(-hidden_size // GROUP):
            raise ValueError(f"scales {list(scales.shape)} for a width of {hidden_size}")
        shape = len(codes), len(slots), scales.shape[2] * GROUP
        states = fresh_tensor(shape, torch.bfloat16, codes.device)
        if kernels := compiled_kernels(states):
            kernels.unrotate(codes, scales, SIGNS, states)
        else:
            for target, stored in zip(states.unbind(1), slots, strict=True):
                step = block_rows(target)
                for blocks in zip(*(each.split(step) for each in (target, *stored)), strict=True):
                    _decode(*blocks)
        return states[..., :hidden_size].contiguous()


def _by_slot(codes: torch.Tensor, scales: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Split rows into each slot's low four bits, high two bits (empty for a layer) and scales."""
    mismatch = ValueError(f"scales {list(scales.shape)} for {list(codes.shape)}")
    has_types = (codes.dtype, scales.dtype) == (torch.uint8, torch.bfloat16)
    if not has_types or codes.ndim != 2 or scales.ndim != 3 or len(codes) != len(scales):
        raise mismatch
    num_slots, quarter = scales.shape[1], scales.shape[2] * GROUP // 4
    num_last, rest = divmod(codes.shape[1] - 2 * quarter * num_slots, max(quarter, 1))
    if rest or not quarter or not 0 <= num_last <= num_slots:
        raise mismatch
    sizes = [2 * quarter] * num_slots + [0] * (num_slots - num_last) + [quarter] * num_last
    pieces = codes.split(sizes, dim=1)
    return list(zip(pieces[:num_slots], pieces[num_slots:], scales.unbind(1), strict=True))


def _top_code(high: torch.Tensor) -> int:
    return 2 ** (LAST_BITS if high.shape[1] else LAYER_BITS) - 1


def _encode(
    source: torch.Tensor, low: torch.Tensor, high: torch.Tensor, scales: torch.Tensor
) -> None:
    values, top = source.float(), _top_code(high)
    if padding := -source.shape[1] % GROUP:
        values = torch.nn.functional.pad(values, (0, padding))
    rotated = _rotations(source.device)[0] @ values.unflatten(1, (GROUP, -1))
    scales.copy_(rotated.abs().amax(1).div_(top))
    steps = scales.float().mul_(2).clamp_(min=torch.finfo(torch.float32).tiny)
    codes = rotated.div_(steps[:, None]).add_((top + 1) / 2).clamp_(0, top).to(torch.uint8)
    if high.shape[1]:
        _pack(codes >> 4, high)
        codes &= 15
    _pack(codes, low)


def _decode(
    target: torch.Tensor, low: torch.Tensor, high: torch.Tensor, scales: torch.Tensor
) -> None:
    codes = _unpack(low, 4)
    if high.shape[1]:
        codes |= _unpack(high, 2) << 4
    levels = codes.unflatten(1, (GROUP, -1)).float().mul_(2).sub_(_top_code(high))
    # Whole numbers below 4,096 are exact in float32, so every device gives the same bits.
    with torch.autocast(target.device.type if target.is_cuda else "cpu", enabled=False):
        values = _rotations(target.device)[1] @ levels
    target.copy_(values.mul_(scales[:, None]).flatten(1))


def _pack(codes: torch.Tensor, packed: torch.Tensor) -> None:
    """Cut each row of codes into equal runs, and overlay them. The first takes the lowest bits."""
    first, *others = codes.flatten(1).split(packed.shape[1], dim=1)
    packed.copy_(first)
    for number, run in enumerate(others, 1):
        packed.add_(run, alpha=1 << 8 * number // (len(others) + 1))


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    return torch.cat([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=1)


@functools.cache
def _rotations(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the rotation and its inverse. They are cached, as a copy to a GPU synchronizes."""
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6)
    inverse = torch.from_numpy(SIGNS[:, None] * hadamard).to(device)
    return (inverse.T / GROUP).contiguous(), inverse
