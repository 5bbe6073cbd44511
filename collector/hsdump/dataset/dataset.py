"""`hsdump.open`: a dump of any format, or a view, as a PyTorch dataset."""

import dataclasses
import operator
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import groupby, islice, starmap
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from hsdump.common.errors import DamagedError, UsageError
from hsdump.common.outages import DEFAULT_TIMEOUT, Patience
from hsdump.common.terminal import log
from hsdump.dataset.dump_source import FEED_TIMEOUT, DumpSource
from hsdump.dataset.folder_source import FolderSource
from hsdump.store.dump.ownership import is_view, refuse_holdout
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.states.stored import Encoded, Stored, held_positions, join, storage_of

Item = dict[str, Any]
READ_AHEAD = 16  # items that one process asks a feed for at once


@dataclasses.dataclass(frozen=True)
class ItemStates:
    """An item's `states` under `decode=False`: checked bytes, not yet decoded."""

    _found: Stored | Encoded
    _pre_norm: bool
    _post_norm: bool

    def decode(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """Copy the stored bytes to the device, and decode the item's states there."""
        stored = self._found.with_states(lambda part: part.to(device, non_blocking=True)).decoded()
        entries = {"aux_hidden_states": stored.aux}
        final = stored.after_norm() if self._post_norm else None
        if final is not None:
            entries["hidden_states"] = final
        if self._pre_norm and stored.pre is None:
            raise UsageError(
                f"{stored.path} lacks the last state before the norm, which cannot be derived: "
                "dump with --format shards, and with the final state"
            )
        norm_is_unknown = self._post_norm and "hidden_states" not in entries
        if stored.pre is not None and (self._pre_norm or norm_is_unknown):
            entries["pre_norm_states"] = stored.pre
        return entries

    def pin_memory(self) -> Self:
        """Copy the bytes to pinned memory. A DataLoader calls this."""
        return dataclasses.replace(self, _found=self._found.with_states(torch.Tensor.pin_memory))

    @classmethod
    def joined(cls, every: Sequence[Self]) -> list[Self]:
        """Join the rows of a dataset's items, wherever neighbours are stored in the same way."""
        runs = (list(run) for _, run in groupby(every, lambda each: storage_of(each._found)))
        return [dataclasses.replace(run[0], _found=join([s._found for s in run])) for run in runs]


class DumpDataset(Dataset[Item]):
    """The conversations that were committed when the dump was opened, in input order.

    With a feed, it has all planned conversations. An item holds `conversation_id`, `source`,
    `input_ids` [T], `loss_mask` [T], `position_ids` [T], `aux_hidden_states` [T, A, H] and, if the
    dump has a final state, `hidden_states` [T, H], after the final norm.
    In a dump with a window, T counts only the tokens that it keeps.
    The caller may change an item's tensors. The dataset keeps no file open and can be pickled.
    """

    def __init__(
        self,
        source: DumpSource | FolderSource,
        *,
        pre_norm: bool = False,
        post_norm: bool = True,
        decode: bool = True,
    ) -> None:
        self._decode = decode
        self._source, self._pre_norm, self._post_norm = source, pre_norm, post_norm

    @property
    def layers(self) -> list[int] | None:
        """The A layer ids, or None for a folder that does not record them."""
        return None if self._source.layers is None else list(self._source.layers)

    @property
    def ids(self) -> list[str]:
        """Each item's conversation id."""
        return self._source.ids

    @property
    def lengths(self) -> np.ndarray:
        """Each item's T. No state is read."""
        return self._source.lengths.copy()

    @property
    def num_missing(self) -> int:
        """How many planned conversations are not dumped yet, and so are not among the items."""
        return self._source.num_missing

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, position: int) -> Item:
        return self.read(position)

    def read(self, position: int, position_ids: np.ndarray | None = None) -> Item:
        """Return an item. With `position_ids`, which must ascend, read only those of its tokens."""
        position = operator.index(position)
        if not -len(self) <= position < len(self):
            raise IndexError(f"item {position} of a dump with {len(self)} conversations")
        position %= len(self)
        if position_ids is not None:
            position_ids = np.asarray(position_ids, np.int64)
        try:
            return Patience(DEFAULT_TIMEOUT).call(lambda: self._item(position, position_ids))
        except DamagedError as error:
            lost, remedy = self._source.describe(position), self._source.remedy(position)
            raise DamagedError(f"cannot read {lost}: {error}. {remedy}") from None

    def _item(self, position: int, position_ids: np.ndarray | None) -> Item:
        found = self._source.read_encoded(position, position_ids)
        assert found.loss_mask is not None
        states = ItemStates(found, self._pre_norm, self._post_norm)
        held = torch.tensor(held_positions(found))
        item = {
            "conversation_id": found.id,
            "source": self._source.source(position),
            "input_ids": found.input_ids[held].long(),
            "loss_mask": found.loss_mask[held].long(),
            "position_ids": held,
        }
        return {**item, **(states.decode() if self._decode else {"states": states})}

    def __getitems__(self, positions: Sequence[int]) -> list[Item]:
        """A DataLoader asks for a batch through this."""
        return list(self.read_many((position, None) for position in positions))

    def __iter__(self) -> Iterator[Item]:
        return self.read_many((position, None) for position in range(len(self)))

    def read_many(self, wanted: Iterable[tuple[int, np.ndarray | None]]) -> Iterator[Item]:
        """`read` each pair in order. A feed gets several requests at once, to keep it busy."""
        if not self._source.feed:
            yield from starmap(self.read, wanted)
            return
        pool = ThreadPoolExecutor(READ_AHEAD, "hsdump-read")
        try:
            requests = (pool.submit(self.read, *pair) for pair in wanted)
            ahead = deque(islice(requests, READ_AHEAD))
            while ahead:
                item = ahead.popleft().result()
                ahead.extend(islice(requests, 1))
                yield item
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def by_id(self, conversation_id: str | int) -> Item:
        """The item with this id. Raises KeyError if there is none."""
        return self[self._positions[str(conversation_id)]]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.ids)}


def open(
    path: str | os.PathLike[str],
    *,
    pre_norm: bool = False,
    decode: bool = True,
    feed: str | None = None,
    feed_timeout: float = FEED_TIMEOUT,
) -> DumpDataset:
    """Open a dump, finished or not, a view, or a folder of a trainer's files.

    With `pre_norm`, items also hold `pre_norm_states` [T, H]. Without `decode`, they hold `states`
    in place of all such entries, and `item["states"].decode(device)` gives those on that device.
    With `feed`, the address of an `hsdump feed`, what is planned but not dumped comes from there.
    A feed that goes away gets `feed_timeout` seconds to come back.
    """
    root = Path(path)
    if feed is None and not (DumpSettings.exist_in(root) or is_view(root)):
        refuse_holdout(root)
        return DumpDataset(FolderSource(root), pre_norm=pre_norm, decode=decode)
    source = DumpSource(root, feed=feed, feed_timeout=feed_timeout)
    if source.num_missing:
        log(
            f"warning: {root} is unfinished: {source.num_missing:,} of its {source.num_planned:,} "
            "conversations are missing"
        )
    return DumpDataset(source, pre_norm=pre_norm, decode=decode)
