"""Groups of related conversations, and the split that keeps each group on one side."""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from hsdump.store.dump.openings import Openings, scramble
from hsdump.store.dump.origins import read_origins
from hsdump.store.dump.plan import Plan, first_words, ledger_lines


def groups_of(plans: Sequence[Plan]) -> list[np.ndarray]:
    """Return an array for each plan of a dump or a view. Its entry i is conversation i's group.

    Dumps give related conversations the same group, unless one has them as chats and another as
    tokens or from 0.1, or their opening is common in only one. Such groups are joined here, under
    the earlier dump's.
    """
    by_plan = [read_origins(plan, ["group"])["group"].to_numpy() for plan in plans]
    if len(plans) == 1:
        return by_plan
    sizes = list(map(len, by_plan))
    groups, dumps = np.concatenate(by_plan), np.arange(len(plans)).repeat(sizes)
    pairs = [_pairs(keys, groups, dumps) for keys in _shared_keys(plans)]
    one, other = np.concatenate(pairs, axis=1)
    return np.split(_join(groups, one, other) if len(one) else groups, np.cumsum(sizes[:-1]))


def is_held_out(groups: np.ndarray, fraction: float, seed: int = 0) -> np.ndarray:
    """Mark the groups that are for validation. A group's mark does not depend on the others."""
    return holdout_rank(groups, seed) < fraction


def holdout_rank(groups: np.ndarray, seed: int = 0) -> np.ndarray:
    """Give each group a random number from 0 to 1. Every larger fraction holds the group out."""
    return (random_ranks(groups, f"holdout {seed}") >> np.uint64(11)) / 2.0**53


def random_ranks(keys: np.ndarray, purpose: str) -> np.ndarray:
    return scramble(keys ^ np.uint64(xxhash.xxh3_64_intdigest(purpose.encode())))


def _shared_keys(plans: Sequence[Plan]) -> Iterator[np.ndarray]:
    """Yield hashes that related conversations share: of their prompt, their tokens, their row."""
    tables = [read_origins(plan, ["token_group", "token_openings"]) for plan in plans]
    yield np.concatenate([table["token_group"].to_numpy() for table in tables])
    yield np.concatenate([Openings.of(table["token_openings"]).last for table in tables])
    yield np.concatenate([first_words(ledger_lines(plan, ["row_hash"])[0]) for plan in plans])


def _pairs(keys: np.ndarray, groups: np.ndarray, dumps: np.ndarray) -> np.ndarray:
    """Pair the positions that have one key and two groups, unless one dump has it in two groups.

    That is the key of a greeting, which would chain unrelated chats together.
    """
    order = np.argsort(keys, kind="stable")
    one, other = order[:-1], order[1:]
    disagree = (np.diff(keys[order]) == 0) & (np.diff(groups[order]) != 0)
    one, other = one[disagree], other[disagree]
    is_greeting = np.isin(keys[one], keys[one[dumps[one] == dumps[other]]])
    return np.stack([one[~is_greeting], other[~is_greeting]])


def _join(groups: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Merge the groups at each pair of positions, by union-find on arrays. The earliest wins."""
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    roots = firsts[numbers]
    while (roots[one] != roots[other]).any():
        pair = roots[one], roots[other]
        np.minimum.at(roots, np.maximum(*pair), np.minimum(*pair))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return np.asarray(groups[roots])
