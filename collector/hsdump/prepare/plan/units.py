"""Sorting conversations by their tokens, on disk, and packing them into units.

Sorting puts conversations with a common prefix next to each other, so that a shard stores the
prefix once. Conversations with images are sorted by their first image before their tokens, so that
a unit's images lie close together in the input.
"""

import heapq
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from hsdump.store.states.conversation import Conversation, ImagePrompt, assign_rows, common_prefix

MAX_CONVERSATIONS = 4096  # in a unit
MAX_TOKENS = 2**25  # in a unit: the process that dumps it holds its tokens in memory
_MAX_TOKENS_PER_STORED_ROW = 16  # bounds the work of a unit that is nearly all shared
_MIN_FILL = 0.7  # how full a unit must be before it may end at a short shared prefix
_RUN_BYTES = 64 * 2**20
_CHUNK_BYTES = 32 * 2**10

# A conversation as the sort's scratch file holds it: the image rank, the token ids, the index, the
# id, the mask and the images. The token ids are big-endian, so that bytes compare as tokens do.
_SortRow = tuple[int, bytes, int, str, bytes, ImagePrompt | None]


@dataclass(frozen=True)
class PackedUnit:
    conversations: list[Conversation]
    num_stored_rows: int


def sort_on_disk(
    ranked: Iterable[tuple[int, Conversation]],
    folder: Path,
    run_bytes: int = _RUN_BYTES,
    chunk_bytes: int = _CHUNK_BYTES,
) -> Iterator[Conversation]:
    """Yield conversations by rank and then by tokens, with a merge sort in a file in `folder`.

    The rank is the position of a conversation's first image in the input, or 0 if it has none.
    Memory holds one run while the runs are written, and one chunk of each while they are merged.
    """
    rows = (
        (
            rank,
            c.input_ids.astype(">i4").tobytes(),
            c.index,
            c.id,
            c.loss_mask.tobytes(),
            c.image_prompt,
        )
        for rank, c in ranked
    )
    with tempfile.TemporaryFile(dir=folder) as file:
        runs = []
        for run in _split_by_size(rows, run_bytes):
            run.sort()
            start = file.seek(0, os.SEEK_END)
            for chunk in _split_by_size(run, chunk_bytes):
                pickle.dump(chunk, file)
            runs.append(_read_run(file, start, file.tell()))
            run.clear()
        for _, ids, index, name, mask, prompt in heapq.merge(*runs):
            input_ids = np.frombuffer(ids, ">i4").astype(np.int32)
            yield Conversation(index, name, input_ids, np.frombuffer(mask, np.uint8), prompt)


def _split_by_size(rows: Iterable[_SortRow], max_bytes: int) -> Iterator[list[_SortRow]]:
    """Yield lists of rows that take about `max_bytes` of memory each."""
    group, size = [], 0
    for row in rows:
        _, ids, _, name, mask, prompt = row
        group.append(row)
        size += len(ids) + len(name) + len(mask) + 250  # with Python's overhead
        if prompt:
            size += len(ids) + 250 * len(prompt.images)
        if size >= max_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_run(file: IO[bytes], offset: int, end: int) -> Iterator[_SortRow]:
    while offset < end:
        file.seek(offset)
        chunk = pickle.load(file)
        offset = file.tell()
        yield from chunk


def pack(conversations: Iterable[Conversation], max_rows: int, share: bool) -> Iterator[PackedUnit]:
    """Cut conversations into consecutive units of at most `max_rows` stored rows.

    With `share`, rows are counted as `assign_rows` counts them. A conversation that is longer than
    `max_rows` gets a unit of its own.
    """
    for unit in _cut_units(conversations, max_rows, share):
        if share and any(each.image_prompt for each in unit.conversations):
            # A prefix that vLLM finds in its cache has stored rows only if a neighbour shares it.
            by_keys = sorted(unit.conversations, key=lambda c: c.keys.astype(">i8").tobytes())
            unit = PackedUnit(by_keys, assign_rows(by_keys, share)[1])
        yield unit


def _cut_units(
    conversations: Iterable[Conversation], max_rows: int, share: bool
) -> Iterator[PackedUnit]:
    unit = _OpenUnit(max_rows)
    previous_keys = np.empty(0, np.int32)
    for conversation in conversations:
        num_shared = 0
        if share:
            keys = conversation.keys
            num_shared, previous_keys = common_prefix(previous_keys, keys), keys
        unit.add(conversation, num_shared)
        while unit.overflows:
            yield unit.cut(unit.best_end())
    if unit.conversations:
        yield unit.cut(len(unit.conversations))


class _OpenUnit:
    """The conversations that are waiting to become the next unit."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._max_tokens = min(max_rows * _MAX_TOKENS_PER_STORED_ROW, MAX_TOKENS)
        self.conversations: list[Conversation] = []
        self._shared: list[int] = []  # how many tokens each shares with the one before it
        self._rows, self._tokens = [0], [0]  # entry n is the total of the first n conversations

    def add(self, conversation: Conversation, num_shared: int) -> None:
        if not self.conversations:
            num_shared = 0
        num_tokens = len(conversation)
        self.conversations.append(conversation)
        self._shared.append(num_shared)
        self._rows.append(self._rows[-1] + num_tokens - num_shared)
        self._tokens.append(self._tokens[-1] + num_tokens)

    @property
    def overflows(self) -> bool:
        return len(self.conversations) > 1 and self._fill(len(self.conversations)) > 1

    def best_end(self) -> int:
        """Choose a late end with a short shared prefix, since the next unit stores that again."""
        ends = range(len(self.conversations) - 1, 0, -1)
        fitting = [end for end in ends if self._fill(end) <= 1] or [1]
        min_fill = _MIN_FILL * self._fill(fitting[0])
        full_enough = (end for end in fitting if self._fill(end) >= min_fill)
        return min(full_enough, key=self._shared.__getitem__)

    def cut(self, count: int) -> PackedUnit:
        """Remove the first `count` conversations and return them as a unit."""
        unit = PackedUnit(self.conversations[:count], self._rows[count])
        rest = list(zip(self.conversations[count:], self._shared[count:], strict=True))
        self.conversations, self._shared, self._rows, self._tokens = [], [], [0], [0]
        for conversation, num_shared in rest:
            self.add(conversation, num_shared)
        return unit

    def _fill(self, count: int) -> float:
        """Return how full the first `count` conversations would make a unit, where 1 is full."""
        return max(
            self._rows[count] / self._max_rows,
            self._tokens[count] / self._max_tokens,
            count / MAX_CONVERSATIONS,
        )
