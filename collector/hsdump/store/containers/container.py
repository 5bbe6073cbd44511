"""What safetensors and torch files have in common: a layout that is known before any row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from hsdump.common.dtypes import ELEMENTS

PAGE = 4096  # streamed tensors start on a page, which O_DIRECT needs
STAMP_KEY, STAMP_LENGTH = "stamp", 40  # see checksums.py


@dataclass(frozen=True)
class TensorSpec:
    element: str  # a key of ELEMENTS
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ELEMENTS[self.element].size


class Container(Protocol):
    offsets: dict[str, int]  # where each tensor's bytes start
    size: int

    def framing(self, crcs: Mapping[str, int], stamp: str = "") -> list[tuple[int, bytes]]:
        """Give all bytes that are not tensor data, by offset, from each tensor's CRC-32."""
        ...


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
