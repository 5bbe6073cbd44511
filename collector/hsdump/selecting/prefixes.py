"""Finding conversations that begin with all of another's tokens, as a row for each turn gives."""

from collections.abc import Iterator

import numpy as np

from hsdump.selecting.chance import scramble
from hsdump.selecting.pool import Pool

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
    for position, tokens in _tokens(pool):
        wholes[position], ends_one[tokens[-1]] = hashes(tokens)[-1], True
    known, owners = np.unique(wholes, return_index=True)
    for position, tokens in _tokens(pool):
        prefixes = hashes(tokens)[ends_one[tokens]]
        at = np.searchsorted(known, prefixes).clip(max=len(known) - 1)
        # It finds itself at least, and the shortest that it finds begins all the others.
        shortest[position] = owners[at[known[at] == prefixes][0]]
    return np.arange(len(pool)), shortest


def _tokens(pool: Pool) -> Iterator[tuple[int, np.ndarray]]:
    """With each conversation's position, in the order of the units."""
    start = 0
    for member, plan in pool.chosen():
        positions = start + member.mask_in(plan).cumsum() - 1
        for conversations in member.read_units(plan, "Comparing"):
            yield from ((int(positions[each.index]), each.input_ids) for each in conversations)
        start = int(positions[-1]) + 1
