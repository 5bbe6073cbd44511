"""Finding the groups of related conversations, which a holdout must keep on one side.

Two conversations are related if they are duplicates, come from one input row, or if one begins with
all the tokens of the other.
"""

import math
from collections.abc import Iterator

import numpy as np

from hsdump.dataset.select.chance import scramble
from hsdump.dataset.select.pool import Pool
from hsdump.store.dump.view import Member
from hsdump.store.states.conversation import Conversation

GROUP_COLUMNS = ("file", "row", "row_hash", "token_hash", "num_tokens")
PROBED_UNITS = 64  # of each dump

Pairs = tuple[np.ndarray, np.ndarray]  # of positions in a pool


def find_groups(pool: Pool) -> np.ndarray:
    """Give each conversation the position of the first one in its group.

    The ledger shows duplicates and shared rows. Only the tokens show prefixes, and they take
    gigabytes, so all are read only if a sample of units has a pair that the ledger misses.
    """
    groups, probe = _by_ledger(pool), _probe(pool)
    probe_groups = _by_ledger(probe)
    one, other = prefix_pairs(probe)
    if (probe_groups[one] == probe_groups[other]).all():
        return groups
    return _join(groups, prefix_pairs(pool))


def prefix_pairs(pool: Pool) -> Pairs:
    """Pair each conversation with the shortest one that it begins with, which may be itself.

    Masks are ignored. The tokens are read twice, and only their hashes are kept.
    """
    longest = int(pool.column("num_tokens").max())
    weights = scramble(np.arange(1, longest + 1, dtype=np.uint64)) | np.uint64(1)

    def prefix_hashes(tokens: np.ndarray) -> np.ndarray:
        return np.cumsum((tokens.astype(np.uint64) + np.uint64(1)) * weights[: len(tokens)])

    full_hashes, shortest = np.zeros(len(pool), np.uint64), np.zeros(len(pool), np.int64)
    is_last_token = np.zeros(pool.members[0].dump.settings.vocab_size, bool)
    for position, conversation in _conversations(pool):
        full_hashes[position] = prefix_hashes(conversation.keys)[-1]
        is_last_token[conversation.input_ids[-1]] = True
    known, owners = np.unique(full_hashes, return_index=True)
    for position, conversation in _conversations(pool):
        prefixes = prefix_hashes(conversation.keys)[is_last_token[conversation.input_ids]]
        at = np.searchsorted(known, prefixes).clip(max=len(known) - 1)
        shortest[position] = owners[at[known[at] == prefixes][0]]
    return np.arange(len(pool)), shortest


def _conversations(pool: Pool) -> Iterator[tuple[int, Conversation]]:
    """Yield each conversation with its position in the pool, in the order of the units."""
    start = 0
    for member, plan in pool.chosen():
        positions = start + member.mask_in(plan).cumsum() - 1
        for conversations in member.read_units(plan, "Comparing"):
            yield from ((int(positions[each.index]), each) for each in conversations)
        start = int(positions[-1]) + 1


def _by_ledger(pool: Pool) -> np.ndarray:
    files = pool.lines["file"].combine_chunks().dictionary_encode().indices.to_numpy()
    places = files.astype(np.int64) << 40 | pool.column("row")
    groups = np.arange(len(pool))
    for keys in (places, pool.hashes("row_hash"), pool.hashes("token_hash")):
        groups = _join(groups, _equal_pairs(keys))
    return groups


def _probe(pool: Pool) -> Pool:
    """Take evenly spaced units whole, since a sample of rows would seldom hold both of a pair."""
    members, plans = [], []
    for member, plan in pool.chosen():
        units = member.units_in(plan)
        spaced = units[:: math.ceil(len(units) / PROBED_UNITS)]
        is_probed = np.isin(plan.catalog(["unit"])["unit"].to_numpy(), spaced)
        members.append(Member(member.dump, np.flatnonzero(is_probed)))
        plans.append(plan)
    return Pool.read(members, plans, GROUP_COLUMNS)


def _equal_pairs(keys: np.ndarray) -> Pairs:
    order = np.argsort(keys)
    repeats = np.flatnonzero(np.diff(keys[order]) == 0)
    return order[repeats], order[repeats + 1]


def _join(groups: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Merge the groups of each pair, by union-find on arrays. The lowest position is the root."""
    groups = groups.copy()
    while True:
        one, other = groups[pairs[0]], groups[pairs[1]]
        if (one == other).all():
            return groups
        np.minimum.at(groups, np.maximum(one, other), np.minimum(one, other))
        while (groups[groups] != groups).any():
            groups = groups[groups]
