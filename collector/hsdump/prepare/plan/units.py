"""From new conversations to units: sorted by tokens on disk, then cut to size.

Sorting makes neighbours of conversations with a common prefix. A unit ends, within its last 30%,
where that prefix is shortest, because the next unit stores it again. Conversations with images are
sorted by their first image, so that a unit's images lie together in the input.
"""

import heapq
import itertools
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hsdump.store.states.conversation import Conversation, ImagePrompt, common_prefix, sharing_keys

MAX_CONVERSATIONS = 4096
MAX_TOKENS = 2**25  # whoever dumps a unit holds its tokens in memory
TOKENS_PER_STORED_ROW = 16  # bounds the work of a unit that is nearly all shared
EARLIEST_END = 0.7
RUN_BYTES = 64 * 2**20
_CHUNK_BYTES = 32 * 2**10


class Entry(NamedTuple):
    ids: bytes  # big-endian, so that entries sort as their tokens do
    planned_index: int
    id: str
    mask: bytes
    image_prompt: ImagePrompt | None = None

    @classmethod
    def of(cls, each: Conversation) -> "Entry":
        ids, mask = each.input_ids.astype(">i4").tobytes(), each.loss_mask.tobytes()
        return cls(ids, each.index, each.id, mask, each.image_prompt)

    @property
    def keys(self) -> np.ndarray:
        ids = np.frombuffer(self.ids, ">i4")
        return sharing_keys(ids, self.image_prompt.images) if self.image_prompt else ids

    @property
    def size(self) -> int:
        """In memory, with Python's overhead."""
        images = self.image_prompt.images if self.image_prompt else ()
        return (9 if images else 5) * len(self.mask) + len(self.id) + 250 * (1 + len(images))


@dataclass(frozen=True)
class PackedUnit:
    entries: list[Entry]
    num_stored_rows: int


Ranked = tuple[int, Entry]  # after its first image's rank in the input, or 0 without one


def sort_on_disk(entries: Iterable[Ranked], folder: Path) -> Iterator[Entry]:
    """A merge sort that holds one run, and then one small chunk of each run."""
    with tempfile.TemporaryFile(dir=folder) as file:
        runs = []
        for run in _groups(entries, RUN_BYTES):
            run.sort()
            start = file.seek(0, os.SEEK_END)
            for chunk in _groups(run, _CHUNK_BYTES):
                pickle.dump([(rank, *entry) for rank, entry in chunk], file)
            runs.append(_read_run(file, start, file.tell()))
            run.clear()
        yield from (Entry._make(values[1:]) for values in heapq.merge(*runs))


def _groups(entries: Iterable[Ranked], most_bytes: int) -> Iterator[list[Ranked]]:
    group, size = [], 0
    for entry in entries:
        group.append(entry)
        if (size := size + entry[1].size) >= most_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_run(file: IO[bytes], offset: int, end: int) -> Iterator[tuple]:
    while offset < end:
        file.seek(offset)
        chunk = pickle.load(file)
        offset = file.tell()
        yield from chunk


def pack(entries: Iterable[Entry], most_rows: int, share: bool) -> Iterator[PackedUnit]:
    """Keep the order. With `share`, count rows as `assign_rows` does."""
    for unit in _cut_units(entries, most_rows, share):
        has_images = share and any(entry.image_prompt for entry in unit.entries)
        yield _in_key_order(unit.entries) if has_images else unit


def _in_key_order(entries: list[Entry]) -> PackedUnit:
    """Whatever prefix vLLM finds in its cache must be a neighbour's, or it would have no rows."""
    entries = sorted(entries, key=lambda entry: entry.keys.astype(">i8").tobytes())
    shared = itertools.starmap(common_prefix, itertools.pairwise(each.keys for each in entries))
    return PackedUnit(entries, sum(len(each.mask) for each in entries) - sum(shared))


def _cut_units(entries: Iterable[Entry], most_rows: int, share: bool) -> Iterator[PackedUnit]:
    unit = _OpenUnit(most_rows)
    previous = np.empty(0, np.int32)
    for entry in entries:
        shared = 0
        if share:
            keys = entry.keys
            shared, previous = common_prefix(previous, keys), keys
        unit.add(entry, shared)
        while unit.overflows:
            yield unit.cut(unit.best_end())
    if unit.entries:
        yield unit.cut(len(unit.entries))


class _OpenUnit:
    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._most_tokens = min(most_rows * TOKENS_PER_STORED_ROW, MAX_TOKENS)
        self.entries: list[Entry] = []
        self._shared: list[int] = []  # with the entry before
        self._rows, self._tokens = [0], [0]  # of the first n entries

    def add(self, entry: Entry, shared: int) -> None:
        shared = shared if self.entries else 0
        self.entries.append(entry)
        self._shared.append(shared)
        self._rows.append(self._rows[-1] + len(entry.mask) - shared)
        self._tokens.append(self._tokens[-1] + len(entry.mask))

    @property
    def overflows(self) -> bool:
        return len(self.entries) > 1 and self._fill(len(self.entries)) > 1

    def best_end(self) -> int:
        """Near the end, cut where the least is shared: the next unit stores that part again."""
        fitting = [n for n in range(len(self.entries) - 1, 0, -1) if self._fill(n) <= 1] or [1]
        least = EARLIEST_END * self._fill(fitting[0])
        return min((n for n in fitting if self._fill(n) >= least), key=self._shared.__getitem__)

    def cut(self, count: int) -> PackedUnit:
        unit = PackedUnit(self.entries[:count], self._rows[count])
        rest = list(zip(self.entries[count:], self._shared[count:], strict=True))
        self.entries, self._shared, self._rows, self._tokens = [], [], [0], [0]
        for entry, shared in rest:
            self.add(entry, shared)
        return unit

    def _fill(self, count: int) -> float:
        return max(
            self._rows[count] / self._most_rows,
            self._tokens[count] / self._most_tokens,
            count / MAX_CONVERSATIONS,
        )
