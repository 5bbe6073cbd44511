"""What both file types have in common: tensors whose places are known before their rows arrive."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

PAGE = 4096  # streamed tensors start on a page, which O_DIRECT needs
ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1, "int64": 8, "int32": 4, "uint8": 1}


@dataclass(frozen=True)
class TensorSpec:
    dtype: str  # a key of ELEMENT_BYTES
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]


class Container(Protocol):
    offsets: dict[str, int]  # where each tensor's bytes start
    size: int

    def framing(self, crcs: Mapping[str, int]) -> list[tuple[int, bytes]]:
        """All bytes other than the tensors', by offset, given each tensor's CRC-32."""
        ...


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
