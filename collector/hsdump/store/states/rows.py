"""Which rows of a shard hold the states of which tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hsdump.store.states.conversation import Conversation, Ranges, assign_rows
from hsdump.store.states.windows import kept_positions, positions_of, runs_of


@dataclass(frozen=True)
class ShardRows:
    """Both lists have an entry for each conversation. They differ only under a window."""

    kept: list[Ranges]  # the rows of its kept tokens
    # The rows of all its tokens, negative where a token has none. An engine computes a shared
    # prefix only once, so a conversation must also write the rows that only another one keeps.
    written: list[Ranges]
    num_rows: int


def shard_rows(conversations: Sequence[Conversation], share: bool, window: int | None) -> ShardRows:
    """Give every token a row, then drop the rows that no conversation's window keeps."""
    whole, num_rows = assign_rows(conversations, share)
    if window is None:
        return ShardRows(whole, whole, num_rows)
    is_kept, kept = np.zeros(num_rows, bool), []
    for conversation, ranges in zip(conversations, whole, strict=True):
        rows = positions_of(ranges)[kept_positions(conversation.loss_mask, window)]
        is_kept[rows] = True
        kept.append(runs_of(rows))
    new_rows = np.where(is_kept, is_kept.cumsum() - 1, np.arange(num_rows) - num_rows - 1)

    def renumbered(every: list[Ranges]) -> list[Ranges]:
        return [runs_of(new_rows[positions_of(ranges)]) for ranges in every]

    return ShardRows(renumbered(kept), renumbered(whole), int(is_kept.sum()))
