"""Cuts conversations into the pieces that a trainer gets, so that each trained token counts once.

A piece is a run of consecutive rows: the rows that the drafter reads before its trained tokens,
those tokens, and any rows that it reads after them. docs/long.md has a picture.
"""

from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.dataset.dump_source import DumpSource
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.windows import MARGIN
from hsdump.training.trainers.launch import Launch, Reach


class Cut(NamedTuple):
    """The rows start..stop of a conversation, of which only first..last count in the loss."""

    start: int
    first: int
    last: int  # exclusive, like `stop`
    stop: int


def cut(loss_mask: np.ndarray, reach: Reach, length: int) -> Iterator[Cut]:
    """Cut one conversation for batches of `length` rows.

    If `length` is below `reach.shortest_batch`, long stretches stay whole, and may not fit.
    """
    trained = np.flatnonzero(loss_mask)
    gaps = np.flatnonzero(np.diff(trained) > reach.before + 1)
    for stretch in np.split(trained, gaps + 1):
        while len(stretch):
            first, end = int(stretch[0]), int(stretch[-1]) + 1
            start, count = max(first - reach.before, 0), len(stretch)
            if length >= reach.shortest_batch:
                count = int(stretch.searchsorted(start + length - reach.after))
            last = int(stretch[count - 1]) + 1
            yield Cut(start, first, last, min(last + reach.after, end))
            stretch = stretch[count:]


def choose_pieces(
    source: DumpSource, used: np.ndarray, launch: Launch, reach: Reach, window: int | None
) -> np.ndarray:
    """Return a table of the `used` conversations' pieces: a position in `source`, and a Cut.

    `reach` is the drafter's own, and `window` is the user's --window.
    """
    is_exact = window is None or reach.before <= window + MARGIN
    if window is not None and not is_exact:
        reach = replace(reach, before=max(window + MARGIN, reach.after))
    _require_stored(source, reach, window)
    if not reach.has_window:
        return _whole(source, used, launch)
    # Short conversations stay whole, which saves reading their masks.
    is_short = source.num_tokens <= min(reach.before, launch.max_length)
    stays_whole = used & is_short & (source.lengths == source.num_tokens)
    numbers, num_unusable = array("q"), 0
    for position, conversation in source.conversations(used & ~stays_whole):
        for piece in cut(conversation.loss_mask, reach, launch.max_length):
            own = _own_tokens(conversation, piece)
            if launch.row_rule and not launch.row_rule.allows(own):
                num_unusable += int(np.count_nonzero(own.loss_mask))
            else:
                numbers.extend((position, *piece))
    table = np.concatenate(
        [_uncut(source, stays_whole, launch), np.array(numbers, np.int64).reshape(-1, 5)]
    )
    positions, starts, _, _, stops = table.T
    _require_room(positions, stops - starts, launch, reach)
    if launch.row_rule and num_unusable:
        log(f"Leaving out {num_unusable:,} trained tokens in windows: {launch.row_rule.reason}.")
    rows, tokens = int((stops - starts).sum()), int(source.num_tokens[used].sum())
    if rows != tokens:
        how = "which is all that it reads" if is_exact else "as --window asks"
        log(
            f"The drafter gets {reach.before:,} rows before each trained token, {how}: "
            f"{rows:,} rows in {len(table):,} pieces, for {tokens:,} tokens."
        )
    return table[positions.argsort(kind="stable")]


def _own_tokens(conversation: Conversation, piece: Cut) -> Conversation:
    own = slice(piece.first, piece.last)
    return replace(
        conversation, input_ids=conversation.input_ids[own], loss_mask=conversation.loss_mask[own]
    )


def _uncut(source: DumpSource, chosen: np.ndarray, launch: Launch) -> np.ndarray:
    positions = np.flatnonzero(chosen)
    starts, stops = 0 * positions, np.minimum(source.num_tokens[positions], launch.max_length)
    return np.stack([positions, starts, starts, stops, stops], axis=1)


def _whole(source: DumpSource, used: np.ndarray, launch: Launch) -> np.ndarray:
    """Refuse a length at which the trainer would cut off trained tokens."""
    length = launch.max_length
    too_long = source.conversations(used & (source.num_tokens > length))
    lost = [np.count_nonzero(each.loss_mask[length:]) for _, each in too_long]
    if any(lost):
        raise UsageError(
            f"{launch.length_setting} is {length:,}, which would cut {sum(lost):,} trained tokens "
            f"off {np.count_nonzero(lost):,} conversations, and this drafter cannot be trained "
            f"exactly on windows. Raise it to {source.num_tokens[used].max()}, approximate with "
            f"--window {length // 4}, or leave those out with `hsdump select --max-seq-len`"
        )
    return _uncut(source, used, launch)


def _require_stored(source: DumpSource, reach: Reach, window: int | None) -> None:
    if source.window is None or reach.before <= source.window + MARGIN:
        return
    reads = f"reads {reach.before:,} rows before a trained token"
    again = f"with --window {reach.before - MARGIN}"
    if not reach.has_window:
        reads, again = "needs whole conversations", "without --window"
    who = "this drafter" if window is None else f"with --window {window}, this drafter"
    raise UsageError(
        f"{source.root} has only windows of {source.window:,}, and {who} {reads}. Dump again "
        f"{again}, or approximate with `hsdump train --window {source.window}`"
    )


def _require_room(positions: np.ndarray, sizes: np.ndarray, launch: Launch, reach: Reach) -> None:
    too_long = np.unique(positions[sizes > launch.max_length])
    if len(too_long):
        enough = min(int(sizes.max()), reach.shortest_batch)
        raise UsageError(
            f"{launch.length_setting} is {launch.max_length:,}, which is too short for "
            f"{len(too_long):,} conversations, since the drafter gets {reach.before:,} rows before "
            f"each trained token. Raise it to at least {enough}, or approximate with "
            f"--window {launch.max_length // 4}"
        )
