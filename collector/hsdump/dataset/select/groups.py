"""The groups of conversations that a holdout keeps on one side."""

import numpy as np

from hsdump.dataset.select.pool import Pool
from hsdump.dataset.select.prefixes import Pairs, prefix_pairs
from hsdump.store.dump.view import Member

GROUP_COLUMNS = ("file", "row", "row_hash", "token_hash", "num_tokens")
PROBED_UNITS = 64  # of each dump


def find_groups(pool: Pool) -> np.ndarray:
    """For each conversation, the position of its group's first.

    The ledger shows twins and the conversations of one row. Only the tokens show that one begins
    with another, and they take gigabytes: all are read only if some units show such a pair.
    """
    groups, probe = _by_ledger(pool), _probe(pool)
    known, (one, other) = _by_ledger(probe), prefix_pairs(probe)
    return groups if (known[one] == known[other]).all() else _join(groups, prefix_pairs(pool))


def _by_ledger(pool: Pool) -> np.ndarray:
    files = pool.lines["file"].combine_chunks().dictionary_encode().indices.to_numpy()
    places = files.astype(np.int64) << 40 | pool.column("row")
    groups = np.arange(len(pool))
    for keys in (places, pool.hashes("row_hash"), pool.hashes("token_hash")):
        groups = _join(groups, _equal_pairs(keys))
    return groups


def _probe(pool: Pool) -> Pool:
    """Evenly spaced units, and all of each: a thin sample seldom has both of a pair."""
    members, plans = [], []
    for member, plan in pool.chosen():
        units = member.units_in(plan)
        spaced = units[:: -(-len(units) // PROBED_UNITS)]
        is_probed = np.isin(plan.catalog(["unit"])["unit"].to_numpy(), spaced)
        members.append(Member(member.dump, np.flatnonzero(is_probed)))
        plans.append(plan)
    return Pool.read(members, plans, GROUP_COLUMNS)


def _equal_pairs(keys: np.ndarray) -> Pairs:
    order = np.argsort(keys)
    repeats = np.flatnonzero(np.diff(keys[order]) == 0)
    return order[repeats], order[repeats + 1]


def _join(groups: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Union-find on arrays: hang each group under the lowest that it touches, until none does."""
    groups = groups.copy()
    while ((one := groups[pairs[0]]) != (other := groups[pairs[1]])).any():
        np.minimum.at(groups, np.maximum(one, other), np.minimum(one, other))
        while ((above := groups[groups]) != groups).any():
            groups = above
    return groups
