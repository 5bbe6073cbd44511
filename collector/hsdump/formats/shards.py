"""Reading conversations out of a shard."""

import functools
import itertools
from pathlib import Path

import torch

from hsdump.core.errors import DamagedError
from hsdump.files.safetensors_reader import TensorFile
from hsdump.states.conversation import Ranges
from hsdump.states.layout import POST, PRE
from hsdump.states.norm import FinalNorm
from hsdump.states.stored import Stored, dequantize

CACHED_SHARDS = 256  # their tables, a few kB each; no file stays open


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = file = TensorFile(path)
        try:
            self.slots: tuple[str, ...] = tuple(file.facts["slots"])
            self.norm = self._read_norm()
            indexes = self._table("conversation_index").tolist()
            self.places: dict[int, int] = {index: at for at, index in enumerate(indexes)}
            self._id_bytes = self._table("id_bytes", torch.uint8).numpy().tobytes()
            self._ranges = [(row, count) for row, count in self._table("ranges").tolist()]
            self._spans = [
                list(itertools.pairwise(self._table(f"{name}_offsets").tolist()))
                for name in ("id", "token", "range")
            ]
        except (KeyError, TypeError, ValueError):
            raise DamagedError(f"{path} has a damaged header") from None
        shape = file.entry("states").shape
        if len(shape) != 3 or shape[1] != len(self.slots):
            raise DamagedError(f"{path} has states {list(shape)} for {len(self.slots)} slots")
        if any(len(spans) != len(self.places) for spans in self._spans):
            raise DamagedError(f"{path} has tables of unequal length")

    def tokens(self, index: int) -> tuple[str, torch.Tensor, torch.Tensor]:
        """A conversation's id, token ids and mask."""
        name, (start, stop), _ = (spans[self.places[index]] for spans in self._spans)
        ids, mask = (self.file.rows(k, [(start, stop - start)]) for k in ("input_ids", "loss_mask"))
        return self._id_bytes[slice(*name)].decode(errors="replace"), ids, mask

    def ranges(self, index: int) -> Ranges:
        return self._ranges[slice(*self._spans[2][self.places[index]])]

    def read(self, index: int) -> Stored:
        ranges = self.ranges(index)
        states = self.file.rows("states", ranges)
        dtype = states.dtype
        if dtype == torch.float8_e4m3fn:
            states = dequantize(self.path, states, self.file.rows("states_scales", ranges))
        last = {slot: states[:, at] for at, slot in enumerate(self.slots) if slot in (PRE, POST)}
        return Stored(
            self.path,
            *self.tokens(index),
            dtype,
            states[:, : len(self.slots) - len(last)],
            last.get(PRE),
            last.get(POST),
            self.norm,
        )

    def _table(self, name: str, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        if self.file.entry(name).dtype != dtype:
            raise TypeError(name)
        return self.file.read_checked(name)

    def _read_norm(self) -> FinalNorm | None:
        if "norm" not in self.file.facts:
            return None
        numbers = {"weight": self._table("norm_weight", torch.float32).numpy()}
        if "norm_bias" in self.file.entries:
            numbers["bias"] = self._table("norm_bias", torch.float32).numpy()
        return FinalNorm.model_validate(self.file.facts["norm"] | numbers)


def open_shard(path: Path) -> Shard:
    status = path.stat()  # a repair and a new run can put another file under the same name
    return _cached_shard(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(CACHED_SHARDS)
def _cached_shard(path: Path, identity: tuple[int, ...]) -> Shard:
    return Shard(path)
