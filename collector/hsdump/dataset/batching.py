"""Batches of conversations of similar length, and their padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch.utils.data import Sampler

from hsdump.common.errors import UsageError


class LengthBucketSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches, on all ranks of a step, hold items of similar length.

    Each epoch shuffles the items, sorts every `bucket_steps` steps' worth by length, and shuffles
    the steps. Every rank gets the same number of batches. The last step is filled with repeated
    items until each rank has as many, or left out under `drop_last`.
    """

    def __init__(
        self,
        lengths: Sequence[int] | np.ndarray,
        batch_size: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        bucket_steps: int = 64,
    ) -> None:
        in_group = distributed.is_available() and distributed.is_initialized()
        if num_replicas is None:
            num_replicas = distributed.get_world_size() if in_group else 1
        if rank is None:
            if num_replicas > 1 and not in_group:
                raise UsageError("pass rank with num_replicas, or start torch.distributed first")
            rank = distributed.get_rank() if num_replicas > 1 else 0
        if min(batch_size, bucket_steps) < 1:
            raise UsageError("batch_size and bucket_steps must be at least 1")
        if not 0 <= rank < num_replicas:
            raise UsageError(f"rank {rank} is not one of {num_replicas} replicas")
        self._lengths = np.array(lengths, np.int64)
        self._num_replicas, self._rank = num_replicas, rank
        self._step_items, self._bucket_steps = batch_size * num_replicas, bucket_steps
        self._seed, self._epoch, self._drop_last = seed, 0, drop_last

    def set_epoch(self, epoch: int) -> None:
        """Call before each epoch, on every rank, for a new order."""
        self._epoch = epoch

    def __len__(self) -> int:
        whole, rest = divmod(len(self._lengths), self._step_items)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng([self._seed, self._epoch])
        order = random.permutation(len(self._lengths))
        # The incomplete step is split off before sorting, so that drop_last favours no length.
        whole, rest = np.split(order, [len(order) - len(order) % self._step_items])
        buckets = np.arange(len(whole)) // (self._step_items * self._bucket_steps)
        steps = whole[np.lexsort((self._lengths[whole], buckets))].reshape(-1, self._step_items)
        for step in random.permutation(steps):
            yield step[self._rank :: self._num_replicas].tolist()
        if len(rest) and not self._drop_last:
            filled = np.concatenate([rest, np.resize(order, -len(rest) % self._num_replicas)])
            yield filled[self._rank :: self._num_replicas].tolist()


@dataclass(frozen=True, kw_only=True)
class PadCollator:
    """A `collate_fn` that pads on the right and adds `attention_mask`. Nothing is shifted."""

    pad_token_id: int = 0
    max_length: int | None = None  # longer items lose their end
    pad_to_multiple_of: int = 1

    def __post_init__(self) -> None:
        if self.pad_to_multiple_of < 1 or (self.max_length is not None and self.max_length < 1):
            raise UsageError("max_length and pad_to_multiple_of must be at least 1")

    def __call__(self, items: Sequence[dict[str, Any]]) -> dict[str, Any]:
        lengths = [len(item["input_ids"][: self.max_length]) for item in items]
        width = max(lengths) + -max(lengths) % self.pad_to_multiple_of
        batch: dict[str, Any] = {}
        for key, first in items[0].items():
            if not isinstance(first, torch.Tensor):
                batch[key] = [item[key] for item in items]
                continue
            batch[key] = first.new_empty(len(items), width, *first.shape[1:])
            for row, item, length in zip(batch[key], items, lengths, strict=True):
                row[:length] = item[key][:length]
                row[length:] = self.pad_token_id if key == "input_ids" else 0
        batch["attention_mask"] = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
        return batch
