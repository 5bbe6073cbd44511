"""Describing a file for the writer, and reading the states of a safetensors file back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsdump.common.dtypes import ELEMENTS, element_name
from hsdump.common.errors import DamagedError
from hsdump.common.lazy import torch
from hsdump.store.codecs import CODECS
from hsdump.store.codecs.base import Codec
from hsdump.store.containers import segments
from hsdump.store.containers.container import Container, TensorSpec
from hsdump.store.containers.safetensors import SafetensorsFile, TensorFile
from hsdump.store.states.conversation import Ranges
from hsdump.store.states.layout import Layout, StateSpec, count_last
from hsdump.store.states.stored import MismatchError, check_spec, decode

FORMAT_VERSION = 3  # the highest version of any file of states


@dataclass(frozen=True)
class Contents:
    """The layout of one file, and the small tensors that are kept in memory until its commit."""

    container: Container
    # They include a codec's scales, since a buffered write would delay the O_DIRECT ones.
    small_tensors: dict[str, np.ndarray]

    @property
    def segments(self) -> np.ndarray:
        """The rows at which a new checksum begins."""
        return self.small_tensors.get(segments.OFFSETS, np.zeros(1, np.int64))


@dataclass(frozen=True)
class Output:
    """A file to write. Its contents are made when its first row arrives."""

    ranges: Sequence[Ranges]  # for each of its conversations; a negative row is not stored
    num_rows: int
    contents: Callable[[], Contents]


def safetensors_contents(
    layout: Layout, num_rows: int, tables: Mapping[str, np.ndarray], version: int, **more_facts: Any
) -> Contents:
    facts = {"format_version": version, "slots": layout.slots} | more_facts
    if layout.codec.name != layout.tensors[0].part.element:  # else the tensor's type names it
        facts |= {"codec": layout.codec.name, "hidden_size": layout.hidden_size}
    specs, small = tensor_specs(layout, num_rows, tables)
    return Contents(SafetensorsFile(specs, facts), small)


def tensor_specs(
    layout: Layout, num_rows: int, tables: Mapping[str, np.ndarray]
) -> tuple[dict[str, TensorSpec], dict[str, np.ndarray]]:
    """Return all tensors of a file in their order, and the arrays of the small ones."""
    small = dict(tables)
    specs = {name: TensorSpec(element_name(a.dtype), a.shape) for name, a in tables.items()}
    for tensor in layout.tensors:
        specs[tensor.name] = TensorSpec(tensor.part.element, tensor.shape(num_rows))
        if tensor.part.suffix:
            small[tensor.name] = np.zeros((num_rows, tensor.part.row_bytes), np.uint8)
    # States first, on the page after the header; then by element size, which keeps all aligned.
    order = sorted(specs, key=lambda name: (name in small, -ELEMENTS[specs[name].element].size))
    return {name: specs[name] for name in order}, small


class EncodedStates:
    """The states that a safetensors file holds under one name, in any codec."""

    def __init__(self, file: TensorFile, name: str) -> None:
        self._file, self._entry = file, file.entry(name)
        self.dtype: str = file.facts.get("codec") or element_name(self._entry.dtype)
        if self.dtype not in CODECS or len(self._entry.shape) < 2:
            shape = list(self._entry.shape)
            raise DamagedError(f"{file.path} has states {shape} of {self.dtype}")
        self._codec: Codec = CODECS[self.dtype]
        self.hidden_size: int = file.facts.get("hidden_size") or self._entry.shape[-1]
        self.names = [name + part.suffix for part in self._codec.parts(1, self.hidden_size, 0)]

    @property
    def num_rows(self) -> int:
        return self._entry.shape[0]

    def has_slots(self, slots: Sequence[str]) -> bool:
        parts = self._codec.parts(len(slots), self.hidden_size, count_last(slots))
        return self._entry.shape[1:] == parts[0].row_shape

    def check_spec(self, spec: StateSpec, num_layers: int, *, has_final: bool) -> None:
        check_spec(self._file.path, (num_layers, self.hidden_size, self.dtype, has_final), spec)

    def read(self) -> torch.Tensor:
        """Read and decode all rows, as [T, S, H]."""
        parts = [self._file.read(name) for name in self.names]
        return decode(self._file.path, self.dtype, parts, self.hidden_size)


def check_facts(file: TensorFile, slots: Sequence[str]) -> None:
    """Raise MismatchError unless a file's header has a known version, and these slots."""
    version, found = file.facts.get("format_version"), file.facts.get("slots")
    if version not in range(1, FORMAT_VERSION + 1):
        raise MismatchError(f"{file.path} has format_version {version}, which hsdump does not know")
    if found != list(slots):
        raise MismatchError(f"{file.path} has slots {found}, but dump.json says {list(slots)}")
