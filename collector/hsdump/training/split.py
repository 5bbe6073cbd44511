"""Which conversations a run trains on and validates on, and how a later start keeps to that."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from hsdump.common.commit import commit_if_changed
from hsdump.common.errors import DamagedError
from hsdump.dataset.dump_source import DumpSource
from hsdump.store.dump.groups import groups_of
from hsdump.store.dump.sides import choose_held_out
from hsdump.training.record import RunRecord

SPLIT_FILE = "split.safetensors"


@dataclass(frozen=True)
class SavedSplit:
    """Hashes of a run's conversations, and of every group that it has ever had on each side."""

    rows: np.ndarray
    train_groups: np.ndarray
    validation_groups: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        return cls(*(np.empty(0, np.uint64) for _ in fields(cls)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls(**load((folder / SPLIT_FILE).read_bytes()))
        except (FileNotFoundError, SafetensorError, TypeError):
            raise DamagedError(
                f"{folder / SPLIT_FILE} is missing or damaged: {RunRecord.if_damaged}"
            ) from None

    def save(self, folder: Path) -> None:
        commit_if_changed(folder, folder / SPLIT_FILE, save(vars(self)))


@dataclass(frozen=True)
class Rows:
    """What the split needs of each item of a source, by position."""

    keys: np.ndarray  # a hash of its tokens and mask; copies of a row are told apart
    groups: np.ndarray
    sources: np.ndarray  # a number for each of `source_names`
    source_names: list[str]

    @classmethod
    def of(cls, source: DumpSource) -> Self:
        hashes = source.token_hashes().view("<u8")[::2]
        order = np.argsort(hashes, kind="stable")
        keys = np.empty_like(hashes)
        copy = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
        keys[order] = hashes[order] + copy.astype(np.uint64)
        by_plan = groups_of([plan for _, plan in source.members()])
        groups = [each[indexes] for each, indexes in zip(by_plan, source.indexes, strict=True)]
        names = source.source_names()
        return cls(
            keys, np.concatenate(groups), names.indices.to_numpy(), names.dictionary.to_pylist()
        )


@dataclass(frozen=True)
class Split:
    """Positions in a source, in ascending order."""

    train: np.ndarray
    validation: np.ndarray

    @classmethod
    def of(cls, used: np.ndarray, held: np.ndarray) -> Self:
        return cls(np.flatnonzero(used & ~held), np.flatnonzero(used & held))

    @classmethod
    def by_group(cls, rows: Rows, used: np.ndarray, share: float, earlier: SavedSplit) -> Self:
        """Hold out about `share` of the `used` rows. A group of `earlier` stays on its side."""
        held = np.zeros_like(used)
        sides = earlier.train_groups, earlier.validation_groups
        held[used] = choose_held_out(rows.groups[used], rows.sources[used], share, *sides)
        return cls.of(used, held)

    def count_moved(self, rows: Rows, earlier: SavedSplit) -> int:
        """Count the rows whose group was only on the other side before."""
        were_held = np.setdiff1d(earlier.validation_groups, earlier.train_groups)
        were_trained = np.setdiff1d(earlier.train_groups, earlier.validation_groups)
        to_train = np.isin(rows.groups[self.train], were_held).sum()
        return int(to_train + np.isin(rows.groups[self.validation], were_trained).sum())

    def as_saved(self, rows: Rows, earlier: SavedSplit) -> SavedSplit:
        return SavedSplit(
            np.sort(rows.keys[np.concatenate([self.train, self.validation])]),
            np.union1d(earlier.train_groups, rows.groups[self.train]),
            np.union1d(earlier.validation_groups, rows.groups[self.validation]),
        )
