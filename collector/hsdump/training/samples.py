"""The items of `hsdump.open`, each turned into a trainer's sample."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch.utils.data import Dataset

from hsdump.dataset.dataset import DumpDataset, Item
from hsdump.dataset.dump_source import DumpSource
from hsdump.store.formats.per_conversation import file_stem
from hsdump.store.states.layout import POST, PRE


class Samples(Dataset[Any]):
    """Picklable for spawned workers, if `convert` is."""

    def __init__(
        self, source: DumpSource, last_state: str | None, convert: Callable[[Item], Any]
    ) -> None:
        self._items = DumpDataset(source, pre_norm=last_state == PRE, post_norm=last_state == POST)
        self._source, self._convert, self._positions = source, convert, range(len(source))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: int) -> Any:
        return self._convert(self._items[self._positions[position]])

    def __getitems__(self, positions: Sequence[int]) -> list[Any]:
        items = self._items.__getitems__([self._positions[at] for at in positions])
        return list(map(self._convert, items))

    def part(self, start: int, stop: int) -> Self:
        other = copy.copy(self)
        other._positions = self._positions[start:stop]
        return other

    def lengths(self) -> list[int]:
        return list(self._source.lengths[self._positions].tolist())

    def in_order_of_files(self, suffix: str) -> list[int]:
        """The positions, as a sorted listing of an export would have them."""
        source = self._source
        return sorted(
            range(len(self)), key=lambda at: (source.unit(at), file_stem(source.ids[at]) + suffix)
        )
