"""Finding conversations that begin with all of another's tokens, as a row for each turn gives."""

from collections.abc import Iterator

import numpy as np

from hsdump.dataset.select.chance import scramble
from hsdump.dataset.select.pool import Pool
from hsdump.store.states.conversation import Conversation

Pairs = tuple[np.ndarray, np.ndarray]  # of positions in a pool


def prefix_pairs(pool: Pool) -> Pairs:
    """Whatever their masks; equal tokens count. Reads the tokens twice, and keeps only hashes."""
    longest = int(pool.column("num_tokens").max())
    weights = scramble(np.arange(1, longest + 1, dtype=np.uint64)) | np.uint64(1)

    def hashes(tokens: np.ndarray) -> np.ndarray:
        """Of each prefix."""
        return np.cumsum((tokens.astype(np.uint64) + np.uint64(1)) * weights[: len(tokens)])

    wholes, shortest = np.zeros(len(pool), np.uint64), np.zeros(len(pool), np.int64)
    ends_one = np.zeros(pool.members[0].dump.settings.vocab_size, bool)
    for position, each in _conversations(pool):
        wholes[position], ends_one[each.input_ids[-1]] = hashes(each.keys)[-1], True
    known, owners = np.unique(wholes, return_index=True)
    for position, each in _conversations(pool):
        prefixes = hashes(each.keys)[ends_one[each.input_ids]]
        at = np.searchsorted(known, prefixes).clip(max=len(known) - 1)
        # It finds itself at least, and the shortest that it finds begins all the others.
        shortest[position] = owners[at[known[at] == prefixes][0]]
    return np.arange(len(pool)), shortest


def _conversations(pool: Pool) -> Iterator[tuple[int, Conversation]]:
    """With each conversation's position, in the order of the units."""
    start = 0
    for member, plan in pool.chosen():
        positions = start + member.mask_in(plan).cumsum() - 1
        for conversations in member.read_units(plan, "Comparing"):
            yield from ((int(positions[each.index]), each) for each in conversations)
        start = int(positions[-1]) + 1
