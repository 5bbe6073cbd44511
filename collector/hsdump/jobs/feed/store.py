"""The feed's bounded memory: files of states, in a tree that follows their tokens.

A segment holds the rows of one conversation from the token where it parts from all that are known.
Those in use are pinned. The others stay as a cache, until their room is needed.
"""

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hsdump.store.states.conversation import common_prefix

Fork = tuple[int, int]  # a position, and the key there


@dataclass(eq=False)
class Segment:
    path: Path
    keys: np.ndarray  # the whole conversation's `sharing_keys`
    start: int  # the token of its first row
    size: int
    parent: "Segment | None"
    children: "dict[Fork, Segment]" = field(default_factory=dict)
    pins: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    fault: str | None = None
    offsets: dict[str, int] = field(default_factory=dict)  # of each tensor in the file

    @property
    def fork(self) -> Fork:
        return self.start, int(self.keys[self.start])


@dataclass(frozen=True)
class Lease:
    """A conversation's rows: the first so many of each of these segments."""

    pieces: list[tuple[Segment, int]]
    new: Segment | None  # the last of them, if it is the holder's to have it computed


class Store:
    """For one event loop."""

    def __init__(
        self, folder: Path, capacity: int, row_bytes: int, file_bytes: int, *, shares: bool
    ) -> None:
        """A file takes at most `file_bytes`, and `row_bytes` for each row."""
        self.folder, self.capacity, self.used, self.num_waiting = folder, capacity, 0, 0
        self._row_bytes, self._file_bytes, self._shares = row_bytes, file_bytes, shares
        self._roots: dict[Fork, Segment] = {}
        self._idle: OrderedDict[Segment, None] = OrderedDict()  # oldest first, so children first
        self._idle_bytes = 0
        self._numbers = itertools.count()
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    def size_of(self, num_rows: int) -> int:
        return num_rows and self._file_bytes + num_rows * self._row_bytes

    @contextlib.asynccontextmanager
    async def lease(self, keys: np.ndarray, extra: int = 0) -> AsyncIterator[Lease]:
        """Wait in line for room. `extra` bytes are taken too, and are the caller's to `release`.

        A caller in line pins nothing, and so can keep nobody from giving room back.
        """
        self.num_waiting += 1
        try:
            async with self._turn:
                while not (lease := self._try(keys, extra)):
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

    def end(self, segment: Segment, fault: str | None) -> None:
        """A new segment's file is whole, or will never be. It stays pinned until this call."""
        segment.fault = fault
        if fault:
            self._unlink(segment)
        segment.ended.set()
        self._unpin(_lineage(segment))

    def _try(self, keys: np.ndarray, extra: int) -> Lease | None:
        pieces = self._known(keys)
        if sum(s.size for s, _ in pieces) + self._needs(keys, pieces, extra) > self.capacity:
            if self.used > self._idle_bytes:
                return None
            self._evict(self.capacity)  # the known rows lie in files too large to keep beside it
            pieces = []
        needed, segments = self._needs(keys, pieces, extra), [s for s, _ in pieces]
        evictable = self._idle_bytes - sum(s.size for s in segments if not s.pins)
        if self.used - evictable + needed > self.capacity:
            return None
        self._pin(segments)
        self._evict(needed)
        self.used += needed
        if (start := sum(count for _, count in pieces)) == len(keys):
            return Lease(pieces, None)
        path, parent = self.folder / str(next(self._numbers)), segments[-1] if segments else None
        new = Segment(path, keys, start, needed - extra, parent, pins=1)
        if self._shares:
            self._siblings(new)[new.fork] = new
        self._pin(_lineage(new))  # for the engine, which goes on when the caller has left
        return Lease([*pieces, (new, len(keys) - start)], new)

    def _needs(self, keys: np.ndarray, pieces: list[tuple[Segment, int]], extra: int) -> int:
        return self.size_of(len(keys) - sum(count for _, count in pieces)) + extra

    def _known(self, keys: np.ndarray) -> list[tuple[Segment, int]]:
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

    def _unpin(self, lineage: list[Segment]) -> None:
        for segment in reversed(lineage):
            segment.pins -= 1
            if not segment.pins:
                self._idle[segment] = None
                self._idle_bytes += segment.size
        if not self._shares:  # nobody will ask for them again
            self._evict(self.capacity)
        self._freed.set()

    def _evict(self, needed: int) -> None:
        while self._idle and self.used + needed > self.capacity:
            segment, _ = self._idle.popitem(last=False)
            self._unlink(segment)
            segment.path.unlink(missing_ok=True)
            self._idle_bytes -= segment.size
            self.used -= segment.size

    def _unlink(self, segment: Segment) -> None:
        if self._siblings(segment).get(segment.fork) is segment:
            del self._siblings(segment)[segment.fork]

    def _siblings(self, segment: Segment) -> dict[Fork, Segment]:
        return segment.parent.children if segment.parent else self._roots


def _lineage(segment: Segment) -> list[Segment]:
    """From its first ancestor down to itself."""
    lineage = [segment]
    while parent := lineage[-1].parent:
        lineage.append(parent)
    return lineage[::-1]
