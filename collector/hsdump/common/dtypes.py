"""The element types of tensors, and what torch and each kind of file call them."""

from __future__ import annotations

from dataclasses import dataclass

from hsdump.common.lazy import torch


@dataclass(frozen=True)
class Element:
    name: str
    size: int  # in bytes
    torch_name: str  # also NumPy's name, if NumPy has the type
    safetensors_code: str
    storage_class: str | None = None  # in a file of `torch.save`
    not_finite_bits: int | None = None  # a float is NaN or infinite from this bit pattern up

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.torch_name)


ELEMENTS = {
    element.name: element
    for element in [
        Element("fp8", 1, "float8_e4m3fn", "F8_E4M3", None, 0x7F),
        Element("bf16", 2, "bfloat16", "BF16", "BFloat16Storage", 0x7F80),
        Element("fp16", 2, "float16", "F16", "HalfStorage", 0x7C00),
        Element("fp32", 4, "float32", "F32", "FloatStorage", 0x7F80_0000),
        Element("fp64", 8, "float64", "F64", "DoubleStorage", 0x7FF0 << 48),
        Element("bool", 1, "bool", "BOOL", "BoolStorage"),
        Element("uint8", 1, "uint8", "U8", "ByteStorage"),
        Element("int8", 1, "int8", "I8", "CharStorage"),
        Element("int16", 2, "int16", "I16", "ShortStorage"),
        Element("int32", 4, "int32", "I32", "IntStorage"),
        Element("int64", 8, "int64", "I64", "LongStorage"),
    ]
}
_NAMES = {element.torch_name: element.name for element in ELEMENTS.values()}


def element_name(dtype: object) -> str:
    """Give our name for a torch or NumPy dtype, or torch's if the table lacks it."""
    name = str(dtype).removeprefix("torch.")
    return _NAMES.get(name, name)
