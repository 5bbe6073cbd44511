"""Faster reading with Numba, which is optional: see `kernels.compiled_kernels`.

Each function is one pass over the states, where torch needs several on a CPU.
"""

import numba
import numpy as np
import torch

from hsdump.store.codecs import int4_kernel

_compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"})
_U32, _F32 = np.uint32, np.float32


def rms_norm(pre: torch.Tensor, weight: np.ndarray, eps: float, post: torch.Tensor) -> None:
    """Write the RMS norm of bf16 states [T, H] into `post`. It is computed in float32."""
    count, width = pre.shape
    if pre.stride(1) != 1:
        pre = pre.contiguous()
    # Other layers lie between the rows, and Numba vectorizes only a flat array.
    flat = pre.as_strided(((count - 1) * pre.stride(0) + width,), (1,))
    _rms_norm(_bits(flat), pre.stride(0), weight, eps, _bits(post))


def dequantize(states: torch.Tensor, scales: torch.Tensor, result: torch.Tensor) -> None:
    """Multiply fp8 states [T, S, H] by their scales, into the bf16 `result`."""
    codes = states.contiguous().view(torch.uint8).flatten(0, 1).numpy()
    factors = scales.float().expand(*states.shape[:2], 1).flatten().contiguous().numpy()
    _dequantize(codes, factors, _bits(result.flatten(0, 1)))


def unrotate(
    codes: torch.Tensor, scales: torch.Tensor, signs: np.ndarray, result: torch.Tensor
) -> None:
    """Decode int4 rows [T, bytes] with scales [T, S, G] into the bf16 `result` [T, S, 64 G]."""
    decode = int4_kernel.decoder(scales.shape[2], tuple(map(int, signs)))
    decode(codes.contiguous().numpy(), _bits(scales.contiguous()), _bits(result))


def _bits(values: torch.Tensor) -> np.ndarray:
    return values.view(torch.uint16).numpy()


@_compiled
def _rms_norm(
    flat: np.ndarray, stride: int, weight: np.ndarray, eps: float, post: np.ndarray
) -> None:
    count, width = post.shape
    for row in range(count):
        source, target, squares = flat[row * stride :], post[row], _F32(0)
        for at in range(width):
            squares += _from_bf16(source[at]) * _from_bf16(source[at])
        factor = _F32(1 / np.sqrt(squares / width + eps))
        for at in range(width):
            target[at] = _to_bf16(_from_bf16(source[at]) * factor * weight[at])


@_compiled
def _dequantize(codes: np.ndarray, scales: np.ndarray, result: np.ndarray) -> None:
    for row in range(len(codes)):
        source, target, scale = codes[row], result[row], scales[row]
        for at in range(len(source)):
            target[at] = _to_bf16(_from_e4m3(source[at]) * scale)


# Numba widens integers to 64 bits at every step, hence the casts.
@_compiled
def _from_bf16(bits: np.uint16) -> np.float32:
    return _U32(_U32(bits) << _U32(16)).view(_F32)


@_compiled
def _to_bf16(value: np.float32) -> np.uint16:
    """Round to the nearest bf16, with ties to even."""
    bits = _F32(value).view(_U32)
    rounded = _U32(bits + _U32(0x7FFF) + (bits >> _U32(16) & _U32(1))) >> _U32(16)
    return np.uint16(0x7FC0 if value != value else rounded)


@_compiled
def _from_e4m3(code: np.uint8) -> np.float32:
    magnitude = _U32(code & 0x7F)
    normal = _U32((magnitude << _U32(20)) + _U32((127 - 7) << 23)).view(_F32)  # the two biases
    value = _F32(magnitude) * _F32(2**-9) if magnitude < 8 else normal
    value = _F32(np.nan) if magnitude == 0x7F else value
    return -value if code & 0x80 else value
