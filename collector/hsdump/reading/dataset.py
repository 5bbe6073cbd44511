"""`hsdump.open`: a dump of any format as a PyTorch dataset."""

import operator
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from hsdump.core.errors import DamagedError
from hsdump.dump.settings import DumpSettings
from hsdump.reading.dump_source import DumpSource
from hsdump.reading.folder_source import FolderSource

Item = dict[str, Any]


class DumpDataset(Dataset[Item]):
    """The conversations that were committed when the dump was opened, in input order.

    An item holds `conversation_id`, `input_ids` [T], `loss_mask` [T], `aux_hidden_states`
    [T, A, H] and, if the dump has a final state, `hidden_states` [T, H], after the final norm.
    Its tensors are the caller's to change. The dataset keeps no file open and can be pickled.
    """

    def __init__(self, source: DumpSource | FolderSource) -> None:
        self._source = source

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
        """Each item's number of tokens. No state is read."""
        return self._source.lengths.copy()

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, position: int) -> Item:
        position = operator.index(position)
        if not -len(self) <= position < len(self):
            raise IndexError(f"item {position} of a dump with {len(self)} conversations")
        try:
            stored = self._source.read(position % len(self))
        except DamagedError as error:
            raise DamagedError(f"{error}. Run `hsdump verify` on {self._source.root}") from None
        assert stored.loss_mask is not None
        item = {
            "conversation_id": stored.id,
            "input_ids": stored.input_ids.long(),
            "loss_mask": stored.loss_mask.long(),
            "aux_hidden_states": stored.aux,
        }
        if (final := stored.after_norm()) is not None:
            item["hidden_states"] = final
        elif stored.pre is not None:  # the norm is unknown, so it cannot be `hidden_states`
            item["pre_norm_states"] = stored.pre
        return item

    def by_id(self, conversation_id: str | int) -> Item:
        """The item with this id. Raises KeyError if there is none."""
        return self[self._positions[str(conversation_id)]]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.ids)}


def open(path: str | os.PathLike[str]) -> DumpDataset:
    """Open a dump, finished or not, or a folder of a trainer's files."""
    root = Path(path)
    return DumpDataset(DumpSource(root) if DumpSettings.exist_in(root) else FolderSource(root))
