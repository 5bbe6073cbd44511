"""A run's pieces as a dataset. Workers carry the stored bytes, and the trainer's GPU decodes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from hsdump.dataset.dataset import DumpDataset, Item, ItemStates
from hsdump.dataset.dump_source import DumpSource
from hsdump.store.formats.per_conversation import file_stem
from hsdump.store.states.layout import POST, PRE

Device = torch.device | str | int


class Samples(Dataset[Item]):
    """Pieces as items of `hsdump.open(decode=False)`. It can be pickled.

    `loss_mask` has only a piece's own trained tokens. `label_mask` also has those after them,
    which belong to the next piece.
    """

    def __init__(self, source: DumpSource, pieces: np.ndarray, last_state: str | None) -> None:
        """`pieces` is a table of `choose_pieces`."""
        self._source, self._pieces = source, pieces
        self._items = DumpDataset(
            source, pre_norm=last_state == PRE, post_norm=last_state == POST, decode=False
        )

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, number: int) -> Item:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Item]:
        pieces = self._pieces[list(numbers)].tolist()
        wanted = ((position, np.arange(start, stop)) for position, start, _, _, stop in pieces)
        items = list(self._items.read_many(wanted))
        for item, (_, _, first, last, _) in zip(items, pieces, strict=True):
            item["label_mask"] = item["loss_mask"] * (item["position_ids"] >= first)
            item["loss_mask"] = item["label_mask"] * (item["position_ids"] < last)
        return items

    def take(self, numbers: Sequence[int] | np.ndarray) -> Self:
        other = copy.copy(self)
        other._pieces = self._pieces[np.asarray(numbers, np.int64)]
        return other

    def of_conversations(self, positions: np.ndarray) -> Self:
        return self.take(np.flatnonzero(np.isin(self._pieces[:, 0], positions)))

    def filled_to(self, count: int) -> Self:
        """Repeat samples if there are fewer than `count`, of which a trainer would make no step."""
        return self.take(np.arange(count) % len(self)) if 0 < len(self) < count else self

    def lengths(self) -> list[int]:
        _, starts, _, _, stops = self._pieces.T
        return list((stops - starts).tolist())

    def in_export_order(self, suffix: str) -> Self:
        """Sort the samples as an export's files would sort."""
        source, positions = self._source, self._pieces[:, 0]
        names = [(source.unit(at), file_stem(source.ids[at]) + suffix) for at in positions]
        return self.take(sorted(range(len(self)), key=names.__getitem__))


@dataclass(frozen=True)
class Collate:
    """A `collate_fn` that leaves the trainer's own collation until the batch is on its device."""

    convert: Callable[[Item], Any]  # an item to the trainer's sample
    collate: Callable[[list[Any]], Any]

    def __call__(self, items: Sequence[Item]) -> "StoredBatch":
        first = items[0] if items else {}
        per_token = [key for key, value in first.items() if isinstance(value, torch.Tensor)]
        return StoredBatch(
            ids=[item["conversation_id"] for item in items],
            lengths=[len(item["input_ids"]) for item in items],
            tokens={key: torch.cat([item[key] for item in items]) for key in per_token},
            states=ItemStates.joined([item["states"] for item in items]),
            steps=self,
        )


@dataclass(frozen=True)
class StoredBatch:
    """Items end to end, since each tensor that a worker sends costs a file descriptor."""

    ids: list[str]
    lengths: list[int]
    tokens: dict[str, torch.Tensor]
    states: list[ItemStates]  # one, unless the items are stored in different ways
    steps: Collate

    def pin_memory(self) -> Self:
        """A DataLoader calls this."""
        tokens = {key: tensor.pin_memory() for key, tensor in self.tokens.items()}
        return replace(self, tokens=tokens, states=[each.pin_memory() for each in self.states])

    def to(self, device: Device, non_blocking: bool = True) -> Any:
        """Decode on the device, and return the trainer's own batch. Accelerate calls this."""
        samples = list(map(self.steps.convert, self._items(torch.device(device))))
        return self.steps.collate(samples)

    def _items(self, device: torch.device) -> Iterator[Item]:
        decoded = [each.decode(device) for each in self.states]
        columns = {key: tensor.to(device, non_blocking=True) for key, tensor in self.tokens.items()}
        for key in decoded[0] if decoded else ():
            runs = [each[key] for each in decoded]
            columns[key] = torch.cat(runs) if len(runs) > 1 else runs[0]
        split = {key: tensor.split(self.lengths) for key, tensor in columns.items()}
        for number, name in enumerate(self.ids):
            yield {"conversation_id": name} | {key: parts[number] for key, parts in split.items()}
