"""Reading one shard, which needs no other file."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path

import numpy as np

from hsdump.common.dtypes import ELEMENTS
from hsdump.common.errors import DamagedError
from hsdump.common.lazy import torch
from hsdump.store.containers import segments
from hsdump.store.containers.safetensors import TensorFile
from hsdump.store.formats.contents import EncodedStates
from hsdump.store.states.conversation import Ranges
from hsdump.store.states.encoded import Encoded
from hsdump.store.states.norm import FinalNorm

CACHED_SHARDS = 256  # their tables, a few kB each; no file stays open


class Shard:
    """One file's tables, read and checked. Its states are read on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = file = TensorFile(path)
        try:
            self.slots: tuple[str, ...] = tuple(file.facts["slots"])
            self.norm = self._read_norm()
            indexes = self._table("conversation_index").tolist()
            self.positions: dict[int, int] = {index: at for at, index in enumerate(indexes)}
            self._id_bytes = self._table("id_bytes", "uint8").numpy().tobytes()
            self._ranges = [(row, count) for row, count in self._table("ranges").tolist()]
            self._spans = [
                list(itertools.pairwise(self._table(f"{name}_offsets").tolist()))
                for name in ("id", "token", "range")
            ]
        except (KeyError, TypeError, ValueError):
            raise DamagedError(f"{path} has a damaged header") from None
        self.states = EncodedStates(file, "states")
        if not self.states.has_slots(self.slots):
            shape = list(file.entry("states").shape)
            raise DamagedError(f"{path} has states {shape} for {len(self.slots)} slots")
        if any(len(spans) != len(self.positions) for spans in self._spans):
            raise DamagedError(f"{path} has tables of unequal length")
        for name in file.facts.get("crc32", {}):  # a norm's bias could go missing unseen
            file.entry(name)
        self._crcs: dict[str, np.ndarray] = {}  # of each part's segments
        if file.facts.get("format_version") != 1:
            self._read_segments()

    def tokens(self, index: int) -> tuple[str, torch.Tensor, torch.Tensor]:
        """A conversation's id, token ids and mask."""
        name, (start, stop), _ = (spans[self.positions[index]] for spans in self._spans)
        ids, mask = (self.file.rows(k, [(start, stop - start)]) for k in ("input_ids", "loss_mask"))
        return self._id_bytes[slice(*name)].decode(errors="replace"), ids, mask

    def ranges(self, index: int) -> Ranges:
        return self._ranges[slice(*self._spans[2][self.positions[index]])]

    def read(self, index: int) -> Encoded:
        """From version 2 on, its rows have passed their checksums."""
        ranges, states = self.ranges(index), self.states
        parts = [self.file.rows(name, ranges) for name in states.names]
        for (name, crcs), part in zip(self._crcs.items(), parts, strict=False):
            rows = part.view(torch.uint8).view(len(part), -1).numpy()
            if (row := segments.first_bad_row(self._segments, crcs, ranges, rows)) is not None:
                raise DamagedError(f"{self.path} fails the checksum of {name!r} from row {row} on")
        encoding = states.dtype, parts, states.hidden_size, self.slots
        name, input_ids, loss_mask = self.tokens(index)
        return Encoded(self.path, name, input_ids, loss_mask, *encoding, self.norm)

    def check_segment_tables(self) -> None:
        """For a file whose whole tensors have passed their checksums. It reads no state."""
        for name, crcs in self._crcs.items():
            entry = self.file.entry(name)
            sizes = np.diff(self._segments) * ((entry.stop - entry.start) // self.states.num_rows)
            if segments.join(crcs, sizes) != self.file.facts["crc32"][name]:
                raise DamagedError(f"{self.path} has wrong checksums for the rows of {name!r}")

    def describe_row(self, row: int) -> str:
        for index in self.positions:
            token = 0
            for first, count in self.ranges(index):
                if first <= row < first + count:
                    return f"token {token + row - first} of {self.tokens(index)[0]!r}"
                token += count
        return f"row {row}"

    def _read_segments(self) -> None:
        damaged = DamagedError(f"{self.path} has checksums that do not fit its rows")
        try:
            self._segments = offsets = self._table(segments.OFFSETS).numpy()
            self._crcs = {n: self._table(segments.table_name(n)).numpy() for n in self.states.names}
        except TypeError:
            raise damaged from None
        if offsets.ndim != 1 or any(c.shape != (len(offsets) - 1,) for c in self._crcs.values()):
            raise damaged
        ends = offsets[0], offsets[-1]
        if ends != (0, self.states.num_rows) or len(offsets) < 2 or np.diff(offsets).min() <= 0:
            raise damaged

    def _table(self, name: str, element: str = "int64") -> torch.Tensor:
        if self.file.entry(name).dtype != ELEMENTS[element].dtype:
            raise TypeError(name)
        return self.file.read_checked(name)

    def _read_norm(self) -> FinalNorm | None:
        if "norm" not in self.file.facts:
            return None
        numbers = {"weight": self._table("norm_weight", "fp32").numpy()}
        if "norm_bias" in self.file.entries:
            numbers["bias"] = self._table("norm_bias", "fp32").numpy()
        return FinalNorm.model_validate(self.file.facts["norm"] | numbers)


def open_shard(path: Path) -> Shard:
    status = path.stat()  # a repair and a new run can put another file under the same name
    return _cached_shard(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(CACHED_SHARDS)
def _cached_shard(path: Path, identity: tuple[int, ...]) -> Shard:
    return Shard(path)
