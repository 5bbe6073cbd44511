"""Undoes the quantization of one linear layer, from the tensors that a checkpoint has for it."""

import math
from collections.abc import Mapping

import torch

Tensors = Mapping[str, torch.Tensor]
WEIGHT_NAMES = "weight", "weight_packed", "qweight"  # a layer has one of these
_FP4_SIZES = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # by a value's three low bits; the fourth is its sign
_AWQ_ORDER = 0, 4, 1, 5, 2, 6, 3, 7  # where in a word AWQ keeps each of eight columns
_EXPONENT_BIAS = 127  # of a scale that is stored as a byte


def is_quantized(layer: Tensors) -> bool:
    weight = layer.get("weight")
    return weight is None or not weight.is_floating_point() or weight.itemsize < 2


def plain_weight(layer: Tensors, method: Mapping[str, object]) -> torch.Tensor:
    """Return a layer's weight [outputs, inputs]. `method` is the model's quantization_config.

    Raises KeyError, naming the tensor that it misses, for a quantization that it does not know.
    """
    if not is_quantized(layer):
        return layer["weight"]
    if "qweight" in layer:
        return _gptq_or_awq(layer, method)
    scales = layer["weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"]
    values = layer["weight" if "weight" in layer else "weight_packed"]
    zeros = layer.get("weight_zero_point", torch.zeros(1))
    if values.dtype == torch.uint8:
        sizes = torch.tensor(_FP4_SIZES)
        values = torch.cat([sizes, -sizes])[_unpack(values, 4).int()]
    elif values.dtype == torch.int32:
        width = int(layer["weight_shape"][1])
        bits = 32 * values.shape[1] // width
        values = _unpack(values, bits)[:, :width] - 2 ** (bits - 1)
        if zeros.dtype == torch.int32:
            zeros = _unpack(zeros.T, bits).T[: len(values)] - 2 ** (bits - 1)
    if scales.dtype == torch.uint8:
        scales = (scales.float() - _EXPONENT_BIAS).exp2()
    scales = scales.float() * layer.get("weight_scale_2", 1) / layer.get("weight_global_scale", 1)
    groups = layer.get("weight_g_idx")
    weight = values.float().sub_(_spread(zeros.float(), values.shape, groups))
    return weight.mul_(_spread(scales, values.shape, groups))


def _gptq_or_awq(layer: Tensors, method: Mapping[str, object]) -> torch.Tensor:
    """Both store the weight transposed. GPTQ packs it along the inputs, and AWQ the outputs."""
    scales, packed = layer["scales"].float().T, layer["qweight"]
    bits = 32 * layer["qzeros"].shape[1] // len(scales)
    zeros = _unpack(layer["qzeros"], bits)
    if packed.shape[1] == len(scales):
        values = _unpack(packed.T, bits)
        zeros = zeros.T + (method.get("checkpoint_format") != "gptq_v2")  # v1 stores one less
    else:
        values, zeros = (
            each.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
            for each in (_unpack(packed, bits), zeros)
        )
    groups = layer.get("g_idx")
    return (values - _spread(zeros, values.shape, groups)) * _spread(scales, values.shape, groups)


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Split each word of a row into unsigned numbers, the lowest bits first."""
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype)
    return (words[..., None] >> shifts & 2**bits - 1).flatten(1).short()


def _spread(table: torch.Tensor, shape: torch.Size, groups: torch.Tensor | None) -> torch.Tensor:
    """Expand scales or zeros, one for each block of the weight, so that they broadcast to it."""
    table = table.reshape(len(table) if table.ndim else 1, -1)
    if groups is not None and table.shape[1] > 1:  # the group of each input
        table = table[:, groups.long()]
    for axis, size in enumerate(shape):
        count = table.shape[axis]
        if 1 < count < size:
            block = 2 ** math.ceil(math.log2(size / count))  # the last block may be cut short
            block = block if math.ceil(size / block) == count else size // count
            table = table.index_select(axis, torch.arange(size) // block)
    return table
