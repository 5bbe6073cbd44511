"""int4's encoder as one GPU kernel. With torch's dozen kernels, an 8B model's step is 2% slower.

Triton is optional: see `kernels.gpu_kernels`. docs/format.md describes the bytes.
"""

import torch
import triton
import triton.language as tl

_GROUPS_AT_ONCE = 32

if torch.cuda.is_available():
    triton.runtime.driver.active.get_current_target()  # raises here if Triton cannot build


def rotate_and_round(
    source: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
    scales: torch.Tensor,
    rotation: torch.Tensor,
    top: int,
) -> None:
    """Encode states [T, H] as codes from 0 to `top`, whose bits go into `low` and `high`."""
    source = source if source.stride(1) == 1 else source.contiguous()
    (count, width), groups = source.shape, scales.shape[1]
    tensors = source, low, high if high.shape[1] else None, scales, rotation
    sizes = source.stride(0), low.stride(0), scales.stride(0), width, groups
    with torch.cuda.device_of(source):
        _rotate_and_round[count, triton.cdiv(groups, _GROUPS_AT_ONCE)](
            *tensors, *sizes, top, len(rotation), _GROUPS_AT_ONCE
        )


@triton.jit
def _rotate_and_round(
    source: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    rotation: tl.tensor,
    source_stride: int,
    codes_stride: int,
    scales_stride: int,
    width: int,
    groups: int,
    TOP: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Encode COLUMNS groups of one token. Each group is a column of the block."""
    row, number = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)
    group = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    channel = number[:, None] * groups + group[None, :]
    is_real = (group[None, :] < groups) & (channel < width)
    values = tl.load(source + row * source_stride + channel, is_real, other=0.0)
    # The matrix is exact in any type, and the sums are in float32.
    matrix = tl.load(rotation + number[:, None] * GROUP + number[None, :]).to(values.dtype)
    rotated = tl.dot(matrix, values, input_precision="ieee")
    scale = (tl.max(tl.abs(rotated), 0) / TOP).to(scales.dtype.element_ty)
    tl.store(scales + row * scales_stride + group, scale, group < groups)
    step = tl.maximum(2 * scale.to(tl.float32), 1.1754944e-38)  # the smallest normal float32
    codes = tl.minimum(tl.maximum(rotated / step[None, :] + (TOP + 1) / 2, 0), TOP).to(tl.int32)
    _pack(codes & 15, low + row * codes_stride, group, groups, 4, GROUP, COLUMNS)
    if high is not None:
        _pack(codes >> 4, high + row * codes_stride, group, groups, 2, GROUP, COLUMNS)


@triton.jit
def _pack(
    codes: tl.tensor,
    packed: tl.tensor,
    group: tl.tensor,
    groups: int,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    runs = tl.reshape(codes, (8 // BITS, GROUP * BITS // 8, COLUMNS))
    joined = tl.sum(runs << (BITS * tl.arange(0, 8 // BITS))[:, None, None], 0)
    at = tl.arange(0, GROUP * BITS // 8)[:, None] * groups + group[None, :]
    tl.store(packed + at, joined.to(tl.uint8), group[None, :] < groups)
