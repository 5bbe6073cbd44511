"""From new conversations to units: sorted by tokens on disk, then cut to size.

Sorting makes neighbours of conversations with a common prefix. A unit ends, within its last 30%,
where that prefix is shortest, because the next unit stores it again.
"""

import heapq
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hsdump.states.conversation import common_prefix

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

    @property
    def size(self) -> int:
        """In memory, with Python's overhead."""
        return 5 * len(self.mask) + len(self.id) + 250


@dataclass(frozen=True)
class PackedUnit:
    entries: list[Entry]
    num_stored_rows: int


def sort_on_disk(entries: Iterable[Entry], folder: Path) -> Iterator[Entry]:
    """A merge sort that holds one run, and then one small chunk of each run."""
    with tempfile.TemporaryFile(dir=folder) as file:
        runs = []
        for run in _groups(entries, RUN_BYTES):
            run.sort()
            start = file.seek(0, os.SEEK_END)
            for chunk in _groups(run, _CHUNK_BYTES):
                pickle.dump([tuple(entry) for entry in chunk], file)
            runs.append(_read_run(file, start, file.tell()))
            run.clear()
        yield from heapq.merge(*runs)


def _groups(entries: Iterable[Entry], most_bytes: int) -> Iterator[list[Entry]]:
    group, size = [], 0
    for entry in entries:
        group.append(entry)
        if (size := size + entry.size) >= most_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_run(file: IO[bytes], offset: int, end: int) -> Iterator[Entry]:
    while offset < end:
        file.seek(offset)
        chunk = pickle.load(file)
        offset = file.tell()
        yield from map(Entry._make, chunk)


def pack(entries: Iterable[Entry], most_rows: int, share: bool) -> Iterator[PackedUnit]:
    """Keep the order. With `share`, count rows as `assign_rows` does."""
    unit = _OpenUnit(most_rows)
    previous = np.empty(0, np.int32)
    for entry in entries:
        shared = 0
        if share:
            ids = np.frombuffer(entry.ids, np.int32)  # the byte order does not matter for equality
            shared, previous = common_prefix(previous, ids), ids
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
