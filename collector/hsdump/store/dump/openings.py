"""Openings: hashes of ever longer beginnings of a conversation, from which its group is chosen.

A conversation's first opening is its first prompt, and its last one is all of it. Conversations
with the same first opening belong together, unless it is as common as a greeting. Then the next
opening decides. A conversation's openings are kept as bytes, a little-endian uint64 for each.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from hsdump.store.states.conversation import Conversation

MAX_CHATS = 512  # an opening that more different chats share is common, and decides no group
_MIN_PROMPT_TOKENS = 4  # fewer are only a BOS or a role's header
_MAX_FILTER_BITS = 26


def scramble(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer. NumPy's generators may change between releases."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))


def prefix_hashes(tokens: np.ndarray) -> np.ndarray:
    """Return an array whose entry i is a hash of the tokens up to and including token i."""
    weights = _weights(len(tokens).bit_length())[: len(tokens)]
    return ((tokens.astype(np.uint64) + np.uint64(1)) * weights).cumsum().astype("<u8", copy=False)


@functools.cache
def _weights(bits: int) -> np.ndarray:
    return scramble(np.arange(1, 2**bits + 1, dtype=np.uint64)) | np.uint64(1)


def token_openings(tokens: np.ndarray, mask: np.ndarray) -> bytes:
    """Hash the tokens before each trained stretch, and then all of them."""
    (prompt_ends,) = (mask[1:] > mask[:-1]).nonzero()
    ends = [end for end in prompt_ends.tolist() if end + 1 >= _MIN_PROMPT_TOKENS]
    return prefix_hashes(tokens)[[*ends, -1]].tobytes()


@dataclass(frozen=True, eq=False)
class Openings:
    """The openings of many conversations: those of number i are `hashes[starts[i]:starts[i+1]]`."""

    hashes: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> Self:
        values = column.cast(pa.large_binary()).combine_chunks()
        _, offsets, data = values.buffers()
        starts = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset) // 8
        return cls(np.frombuffer(data or b"", "<u8", starts[-1]), starts)

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def last(self) -> np.ndarray:
        return np.asarray(self.hashes[self.starts[1:] - 1])

    def own(self, number: int) -> np.ndarray:
        return self.hashes[self.starts[number] : self.starts[number + 1]]

    def deciding(self) -> np.ndarray:
        """Return each conversation's first opening that is not common, or 0 if it has none."""
        counts = self.counts
        found = np.zeros(len(counts), np.uint64)
        undecided, depth = np.flatnonzero(counts), 0
        while len(undecided):
            found[undecided] = self.hashes[self.starts[undecided] + depth]
            ordered = undecided[np.argsort(found[undecided])]
            _, firsts, sizes = np.unique(found[ordered], return_index=True, return_counts=True)
            is_common = sizes > MAX_CHATS
            for at in np.flatnonzero(is_common):
                is_common[at] = self._are_many_chats(ordered[firsts[at] : firsts[at] + sizes[at]])
            depth += 1
            undecided = ordered[is_common.repeat(sizes) & (counts[ordered] > depth)]
        return found

    def _are_many_chats(self, numbers: np.ndarray) -> bool:
        """Count the conversations' branches, since one chat may have a row for each turn."""
        branches: dict[int, set[int]] = defaultdict(set)  # by depth
        for number in numbers:
            for depth, opening in enumerate(self.own(number).tolist()):
                branches[depth].add(opening)
                if len(branches[depth]) > MAX_CHATS:
                    return True
        return False

    def with_those_of_others(self, conversations: Iterable[Conversation]) -> "Openings":
        """Give these conversations, by their index, every token opening that they begin with.

        So a row that trains only a chat's last turn finds the row that trains its first.
        """
        known = np.unique(self.hashes)
        bits = min(len(known).bit_length() + 5, _MAX_FILTER_BITS)
        shift = np.uint64(64 - bits)
        may_be_known = np.zeros(2**bits, bool)  # spares most of the slow searches
        may_be_known[known >> shift] = True
        longer = {}
        for conversation in conversations:
            hashes = prefix_hashes(conversation.keys)
            hashes = hashes[may_be_known[(hashes >> shift).astype(np.intp)]]
            hashes = hashes[known[known.searchsorted(hashes).clip(max=len(known) - 1)] == hashes]
            if len(hashes) > len(self.own(conversation.index)):
                longer[conversation.index] = hashes.tobytes()
        if not longer:
            return self
        every = (longer.get(n) or self.own(n).tobytes() for n in range(len(self.starts) - 1))
        return self.of(pa.chunked_array([pa.array(every, pa.large_binary())]))

    def joined(self, rows: np.ndarray) -> "Openings":
        """Return the openings of each row, which are those of its conversations in turn."""
        row_of_hash = rows.repeat(self.counts)
        hashes = self.hashes[np.argsort(row_of_hash, kind="stable")]
        return Openings(hashes, np.concatenate([[0], np.bincount(row_of_hash).cumsum()]))
