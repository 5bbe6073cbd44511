"""int4's decoder, compiled for one width. docs/format.md describes the bytes.

Numba's own loops are too short here to be vectorized well, so the transform is written in LLVM's
vectors, which suit any CPU. Each lane holds one group.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

_GROUP, _MAX_LANES = 64, 32


@functools.cache
def decoder(groups: int, signs: tuple[int, ...]) -> Callable[..., None]:
    """Compile `decode(codes [T, bytes], scales [T, S, G], result [T, S, 64 G])`.

    All three are contiguous, and the last two hold bf16 values as uint16.
    """
    lanes, quarter = min(groups, _MAX_LANES), _GROUP * groups // 4
    decode_layer, decode_last = (_block_decoder(groups, lanes, signs, bits) for bits in (4, 6))

    @numba.njit(nogil=True)
    def decode(codes: np.ndarray, scales: np.ndarray, result: np.ndarray) -> None:
        count, num_slots, _ = result.shape
        num_layers = 3 * num_slots - codes.shape[1] // quarter
        for row in range(count):
            start = np.int64(codes[row].ctypes.data)
            for slot in range(num_slots):
                low = start + 2 * slot * quarter
                high = start + (2 * num_slots + slot - num_layers) * quarter
                for block in range(0, groups, lanes):
                    at = min(block, groups - lanes)  # the last block overlaps the one before
                    scale = scales[row, slot, at:].ctypes.data
                    target = result[row, slot, at:].ctypes.data
                    if slot < num_layers:
                        decode_layer(low + at, 0, scale, target)
                    else:
                        decode_last(low + at, high + at, scale, target)

    return decode


def _block_decoder(groups: int, lanes: int, signs: Sequence[int], bits: int) -> Any:
    """Build an intrinsic that decodes `lanes` adjacent groups, from the first's addresses."""
    u8, i16, i32 = (ir.VectorType(ir.IntType(size), lanes) for size in (8, 16, 32))
    f32 = ir.VectorType(ir.FloatType(), lanes)

    def emit(context: Any, code: ir.IRBuilder, _: Any, addresses: Sequence[ir.Value]) -> Any:
        low, high, scales, target = addresses

        def place(address: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
            return code.inttoptr(code.add(address, address.type(offset)), ir.PointerType(kind))

        def field(address: ir.Value, number: int, size: int) -> ir.Value:
            part, run = divmod(number, _GROUP * size // 8)
            packed = code.zext(code.load(place(address, run * groups, u8), align=1), i16)
            return code.and_(code.lshr(packed, i16(part * size)), i16(2**size - 1))

        def hadamard(values: Sequence[ir.Value]) -> Sequence[ir.Value]:
            if not (half := len(values) // 2):
                return values
            pairs = list(zip(hadamard(values[:half]), hadamard(values[half:]), strict=True))
            return [mix(*pair) for mix in (code.add, code.sub) for pair in pairs]

        codes = [field(low, number, 4) for number in range(_GROUP)]
        if bits == 6:
            codes = [code.or_(c, code.shl(field(high, n, 2), i16(4))) for n, c in enumerate(codes)]
        # A level is twice its code less a constant, which cancels in every sum but the first.
        first, *others = hadamard(codes)
        halves = code.sub(first, i16(_GROUP // 2 * (2**bits - 1))), *others
        scale = code.zext(code.load(place(scales, 0, i16), align=1), i32)
        scale = code.bitcast(code.shl(scale, i32(16)), f32)
        for number, (half, sign) in enumerate(zip(halves, signs, strict=True)):
            value = code.fmul(code.sitofp(code.mul(half, i16(2 * sign)), f32), scale)
            value = code.bitcast(value, i32)  # then round to the nearest bf16, with ties to even
            nudge = code.add(code.and_(code.lshr(value, i32(16)), i32(1)), i32(0x7FFF))
            rounded = code.trunc(code.lshr(code.add(value, nudge), i32(16)), i16)
            code.store(rounded, place(target, 2 * number * groups, i16), align=1)
        return context.get_dummy_value()

    return intrinsic(lambda _, low, high, scales, target: (numba.void(*[numba.intp] * 4), emit))
