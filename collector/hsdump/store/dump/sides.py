"""The split that a trainer gets: a holdout by group, with every source on both sides."""

import numpy as np

from hsdump.store.dump.groups import groups_of, holdout_rank
from hsdump.store.dump.plan import Plan, source_names

_NO_GROUPS = np.empty(0, np.uint64)


def choose_held_out(
    groups: np.ndarray,
    sources: np.ndarray,
    share: float,
    trained_before: np.ndarray = _NO_GROUPS,
    held_before: np.ndarray = _NO_GROUPS,
) -> np.ndarray:
    """Mark the conversations to validate on, given the group and the source's number of each.

    A group's hash decides, as in `select --holdout`. Where that leaves a small source on one side,
    its group that came closest changes sides. A source of one group is trained. Groups that had a
    side before keep it.
    """
    distinct, numbers = np.unique(groups, return_inverse=True)
    ranks = holdout_rank(distinct)
    was_trained, was_held = np.isin(distinct, trained_before), np.isin(distinct, held_before)
    is_new = ~(was_trained | was_held)
    held = np.where(is_new, ranks < share, was_held & ~was_trained)
    order = np.argsort(sources, kind="stable")
    by_source = np.split(numbers[order], np.flatnonzero(np.diff(sources[order])) + 1)
    by_source = [np.unique(own) for own in by_source]

    def hold_one(own: np.ndarray) -> None:
        free = own[is_new[own]]
        if share and len(own) > 1 and len(free) and not held[own].any():
            held[free[ranks[free].argmin()]] = True

    for own in by_source:
        hold_one(own)
    for own in by_source:
        free = own[is_new[own]]
        if len(free) and held[own].all():
            held[free[ranks[free].argmax()]] = False
    hold_one(np.arange(len(distinct)))  # every source may be a single group
    return np.asarray(held[numbers])


def ranks_in_plan(plan: Plan, share: float) -> np.ndarray:
    """Return each conversation's `holdout_rank`, or -1 where `choose_held_out` marks it."""
    (groups,), sources = groups_of([plan]), source_names(plan).indices.to_numpy()
    ranks, kept = holdout_rank(groups), np.flatnonzero(~plan.removed)
    ranks[kept[choose_held_out(groups[kept], sources[kept], share)]] = -1
    return ranks
