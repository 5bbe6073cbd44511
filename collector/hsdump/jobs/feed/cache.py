"""The feed's cache: files of states in a bounded amount of memory, arranged as a prefix tree.

A segment is one file. It holds a conversation's rows from the first token that no cached
conversation shares. Segments in use are pinned, and the others are evicted, least recent first.
"""

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hsdump.store.states.conversation import Ranges, common_prefix

Fork = tuple[int, int]  # where a segment branches off: a token's position, and its key


@dataclass(eq=False)
class Segment:
    path: Path
    keys: np.ndarray  # the whole conversation's `Conversation.keys`
    start: int  # the position of its first row
    size: int
    parent: "Segment | None"
    children: "dict[Fork, Segment]" = field(default_factory=dict)
    pins: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)
    fault: str | None = None
    offsets: dict[str, int] = field(default_factory=dict)  # of each tensor in the file

    @property
    def fork(self) -> Fork:
        return self.start, int(self.keys[self.start])


@dataclass(frozen=True)
class Lease:
    """A conversation's rows, which stay cached while the lease is held."""

    pieces: list[tuple[Segment, int]]  # each segment, and how many of its first rows are used
    new: Segment | None  # the last segment, if the lease's holder must have it computed

    def rows(self, runs: Ranges) -> Iterator[tuple[Segment, int, int]]:
        """Yield where these runs of tokens are: a segment, a first row in it, and a count."""
        for segment, num_used in self.pieces:
            for first, count in runs:
                low, high = max(first, segment.start), min(first + count, segment.start + num_used)
                if low < high:
                    yield segment, low - segment.start, high - low


class StateCache:
    """Hands out leases, first come first served. Use it from one event loop only."""

    def __init__(
        self, folder: Path, capacity: int, row_bytes: int, file_bytes: int, *, shares_prefixes: bool
    ) -> None:
        """A file takes at most `file_bytes`, and `row_bytes` for each row."""
        self.folder, self.capacity = folder, capacity
        self.used = self.num_waiting = 0
        self._row_bytes, self._file_bytes = row_bytes, file_bytes
        self._shares_prefixes = shares_prefixes
        self._roots: dict[Fork, Segment] = {}
        self._idle: OrderedDict[Segment, None] = OrderedDict()  # oldest first, so children first
        self._idle_bytes = 0
        self._numbers = itertools.count()
        self._line, self._freed = asyncio.Lock(), asyncio.Event()

    def size_of(self, num_rows: int) -> int:
        return self._file_bytes + num_rows * self._row_bytes if num_rows else 0

    @contextlib.asynccontextmanager
    async def lease(self, keys: np.ndarray, extra_bytes: int = 0) -> AsyncIterator[Lease]:
        """Wait until the conversation's rows fit, and pin them.

        `extra_bytes` are reserved too, and the caller must `release` them. A waiting caller pins
        nothing, so it cannot block an eviction.
        """
        self.num_waiting += 1
        try:
            async with self._line:
                while not (lease := self._try_lease(keys, extra_bytes)):
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self.num_waiting -= 1
        try:
            yield lease
        finally:
            self._unpin([segment for segment, _ in lease.pieces])

    def release(self, size: int) -> None:
        self.used -= size
        self._freed.set()

    def finish(self, segment: Segment, fault: str | None) -> None:
        """Mark a new segment as written or failed, and drop the pin that its engine held."""
        segment.fault = fault
        if fault:
            self._remove_from_tree(segment)
        segment.done.set()
        self._unpin(_path_from_root(segment))

    def _try_lease(self, keys: np.ndarray, extra_bytes: int) -> Lease | None:
        pieces = self._cached_prefix(keys)
        prefix_bytes = sum(segment.size for segment, _ in pieces)
        if prefix_bytes + self._bytes_needed(keys, pieces, extra_bytes) > self.capacity:
            # The prefix's files leave no room for the rest, so empty the cache and compute it all.
            if self.used > self._idle_bytes:
                return None
            self._evict(self.capacity)
            pieces = []
        needed = self._bytes_needed(keys, pieces, extra_bytes)
        segments = [segment for segment, _ in pieces]
        evictable = self._idle_bytes - sum(s.size for s in segments if not s.pins)
        if self.used - evictable + needed > self.capacity:
            return None
        self._pin(segments)
        self._evict(needed)
        self.used += needed
        start = sum(count for _, count in pieces)
        if start == len(keys):
            return Lease(pieces, None)
        path = self.folder / str(next(self._numbers))
        parent = segments[-1] if segments else None
        new = Segment(path, keys, start, needed - extra_bytes, parent, pins=1)
        if self._shares_prefixes:
            self._siblings(new)[new.fork] = new
        self._pin(_path_from_root(new))  # the engine's own pin, since the caller may leave first
        return Lease([*pieces, (new, len(keys) - start)], new)

    def _bytes_needed(
        self, keys: np.ndarray, pieces: list[tuple[Segment, int]], extra_bytes: int
    ) -> int:
        return self.size_of(len(keys) - sum(count for _, count in pieces)) + extra_bytes

    def _cached_prefix(self, keys: np.ndarray) -> list[tuple[Segment, int]]:
        pieces, at, branches = [], 0, self._roots
        while at < len(keys) and (segment := branches.get((at, int(keys[at])))):
            count = common_prefix(segment.keys[at:], keys[at:])
            pieces.append((segment, count))
            at, branches = at + count, segment.children
        return pieces

    def _pin(self, segments: list[Segment]) -> None:
        for segment in segments:
            if not segment.pins:
                del self._idle[segment]
                self._idle_bytes -= segment.size
            segment.pins += 1

    def _unpin(self, chain: list[Segment]) -> None:
        for segment in reversed(chain):
            segment.pins -= 1
            if not segment.pins:
                self._idle[segment] = None
                self._idle_bytes += segment.size
        if not self._shares_prefixes:  # nobody will ask for them again
            self._evict(self.capacity)
        self._freed.set()

    def _evict(self, needed: int) -> None:
        while self._idle and self.used + needed > self.capacity:
            segment, _ = self._idle.popitem(last=False)
            self._remove_from_tree(segment)
            segment.path.unlink(missing_ok=True)
            self._idle_bytes -= segment.size
            self.used -= segment.size

    def _remove_from_tree(self, segment: Segment) -> None:
        if self._siblings(segment).get(segment.fork) is segment:
            del self._siblings(segment)[segment.fork]

    def _siblings(self, segment: Segment) -> dict[Fork, Segment]:
        return segment.parent.children if segment.parent else self._roots


def _path_from_root(segment: Segment) -> list[Segment]:
    """Return the segment's ancestors, root first, and then the segment."""
    chain = [segment]
    while parent := chain[-1].parent:
        chain.append(parent)
    return chain[::-1]
