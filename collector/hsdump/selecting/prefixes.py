"""Finding conversations that begin with all of another's tokens, as a row for each turn gives."""

from collections.abc import Iterator

import numpy as np

from hsdump.selecting.chance import scramble
from hsdump.selecting.pool import Pool

Pairs = tuple[np.ndarray, np.ndarray]  # of positions in a pool


def prefix_pairs(pool: Pool, most_units: int | None = None) -> Pairs:
    """Whatever their masks; equal tokens count. Reads the tokens twice, and keeps only hashes."""
    longest = int(pool.column("num_tokens").max())
    weights = scramble(np.arange(1, longest + 1, dtype=np.uint64)) | np.uint64(1)

    def hashes(tokens: np.ndarray) -> np.ndarray:
        """Of each prefix."""
        return np.cumsum((tokens.astype(np.uint64) + np.uint64(1)) * weights[: len(tokens)])

    read, wholes = [], np.zeros(len(pool), np.uint64)
    ends_one = np.zeros(pool.members[0].dump.settings.vocab_size, bool)
    for position, tokens in _tokens(pool, most_units):
        read.append(position)
        wholes[position], ends_one[tokens[-1]] = hashes(tokens)[-1], True
    known, first = np.unique(wholes[read], return_index=True)
    owners, longer, shorter = np.array(read)[first], [], []
    for position, tokens in _tokens(pool, most_units):
        prefixes = hashes(tokens)[ends_one[tokens]]
        at = np.searchsorted(known, prefixes).clip(max=len(known) - 1)
        found = owners[at[known[at] == prefixes]]  # at least itself, or its twin
        longer.append(position)
        shorter.append(found[0])  # the shortest begins all the others too
    return np.array(longer), np.array(shorter)


def _tokens(pool: Pool, most_units: int | None) -> Iterator[tuple[int, np.ndarray]]:
    """The conversations of evenly spaced units of each dump, with their positions."""
    start = 0
    for member, plan in pool.chosen():
        positions = start + member.mask_in(plan).cumsum() - 1
        for conversations in member.read_units(plan, "Comparing", most_units):
            yield from ((int(positions[each.index]), each.input_ids) for each in conversations)
        start = int(positions[-1]) + 1
