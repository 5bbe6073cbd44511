"""Faster reading with Numba, which is optional: see `lazy.compiled_kernels`.

Each function is one pass over the states, where torch needs several on a CPU.
"""

import numba
import numpy as np
import torch

_compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"})
_inlined = numba.njit(inline="always")
_U32, _F32, _I16 = np.uint32, np.float32, np.int16


def rms_norm(pre: torch.Tensor, weight: np.ndarray, eps: float, post: torch.Tensor) -> None:
    """bf16 [T, H] into `post`, computed in float32."""
    (count, width), pre = pre.shape, pre if pre.stride(1) == 1 else pre.contiguous()
    # Rows have the other layers between them, and only a flat array is vectorized.
    flat = pre.as_strided(((count - 1) * pre.stride(0) + width,), (1,))
    _rms_norm(_bits(flat), pre.stride(0), weight, eps, _bits(post))


def dequantize(states: torch.Tensor, scales: torch.Tensor, result: torch.Tensor) -> None:
    """fp8 [T, S, H] times its scales, into the bf16 `result`."""
    codes = states.contiguous().view(torch.uint8).flatten(0, 1).numpy()
    factors = scales.float().expand(*states.shape[:2], 1).flatten().contiguous().numpy()
    _dequantize(codes, factors, _bits(result.flatten(0, 1)))


def unrotate(
    codes: torch.Tensor, scales: torch.Tensor, signs: np.ndarray, result: torch.Tensor
) -> None:
    """int4's rows [T, bytes] and scales [T, S, G], into the bf16 `result` [T, S, 64 G]."""
    _unrotate(codes.contiguous().numpy(), _bits(scales.contiguous()), signs, _bits(result))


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


@_compiled
def _unrotate(codes: np.ndarray, scales: np.ndarray, signs: np.ndarray, result: np.ndarray) -> None:
    """A Walsh-Hadamard transform in whole numbers, as three passes that each mix four runs."""
    count, num_slots, width = result.shape
    groups, quarter, sixteenth = width // 64, width // 4, width // 16
    first_last = 3 * num_slots - codes.shape[1] // quarter
    once, twice = np.empty((4, quarter), _I16), np.empty((16, sixteenth), _I16)
    factors, none = np.empty(groups, _F32), np.zeros(quarter, np.uint8)
    for row in range(count):
        for slot in range(num_slots):
            low = codes[row, 2 * slot * quarter :]
            if slot < first_last:
                _mix_codes(low, low[quarter:], none, _I16(15), once)
            else:
                high = codes[row, (2 * num_slots + slot - first_last) * quarter :]
                _mix_codes(low, low[quarter:], high, _I16(63), once)
            for run in range(4):
                _mix_runs(once[run].reshape(4, sixteenth), twice[4 * run : 4 * run + 4])
            for at in range(groups):
                factors[at] = _from_bf16(scales[row, slot, at])
            target = result[row, slot].reshape(64, groups)
            for run in range(16):
                rows = slice(4 * run, 4 * run + 4)
                _mix_and_scale(twice[run].reshape(4, groups), factors, signs[rows], target[rows])


@_inlined
def _mix_codes(
    first: np.ndarray, second: np.ndarray, high: np.ndarray, top: np.int16, mixed: np.ndarray
) -> None:
    for at in range(mixed.shape[1]):
        x, y, h = _I16(first[at]), _I16(second[at]), _I16(high[at])
        a, b = (x & 15) | (h & 3) << 4, (y & 15) | (h & 12) << 2
        c, d = x >> 4 | (h & 48), y >> 4 | (h & 192) >> 2
        mixed[0, at], mixed[1, at], mixed[2, at], mixed[3, at] = _mix(
            2 * a - top, 2 * b - top, 2 * c - top, 2 * d - top
        )


@_inlined
def _mix_runs(runs: np.ndarray, mixed: np.ndarray) -> None:
    for at in range(mixed.shape[1]):
        mixed[0, at], mixed[1, at], mixed[2, at], mixed[3, at] = _mix(
            runs[0, at], runs[1, at], runs[2, at], runs[3, at]
        )


@_inlined
def _mix_and_scale(
    runs: np.ndarray, factors: np.ndarray, signs: np.ndarray, target: np.ndarray
) -> None:
    sign0, sign1, sign2, sign3 = signs[0], signs[1], signs[2], signs[3]
    for at in range(len(factors)):
        a, b, c, d = _mix(runs[0, at], runs[1, at], runs[2, at], runs[3, at])
        target[0, at] = _to_bf16(_F32(a) * sign0 * factors[at])
        target[1, at] = _to_bf16(_F32(b) * sign1 * factors[at])
        target[2, at] = _to_bf16(_F32(c) * sign2 * factors[at])
        target[3, at] = _to_bf16(_F32(d) * sign3 * factors[at])


@_inlined
def _mix(a: int, b: int, c: int, d: int) -> tuple[np.int16, ...]:
    return _I16(a + b + c + d), _I16(a - b + c - d), _I16(a + b - c - d), _I16(a - b - c + d)


# Numba widens integers to 64 bits at every step, hence the casts.
@_compiled
def _from_bf16(bits: np.uint16) -> np.float32:
    return _U32(_U32(bits) << _U32(16)).view(_F32)


@_compiled
def _to_bf16(value: np.float32) -> np.uint16:
    """To the nearest, and ties to even."""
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
