"""Decides, before the first step, which conversations a run uses. None is lost without a word."""

import numpy as np

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.dataset.dump_source import DumpSource
from hsdump.training.options import DEFAULT_HOLDOUT, TrainConfig
from hsdump.training.split import Rows, SavedSplit, Split
from hsdump.training.trainers.launch import Launch


def require_complete(source: DumpSource, config: TrainConfig) -> None:
    if not len(source):
        raise UsageError(
            f"{source.root} holds no states yet: fill it with `hsdump run`, or give --feed"
        )
    if not source.num_missing:
        return
    lacks = (
        f"{source.root} lacks {source.num_missing:,} of its {source.num_planned:,} conversations"
    )
    if not config.allow_partial:
        raise UsageError(
            f"{lacks}. Finish the dump, give --feed for the others, or train without them with "
            "--allow-partial"
        )
    log(f"{lacks}, and this run goes without them.")


def usable_rows(source: DumpSource, launch: Launch) -> np.ndarray:
    """Mark the conversations that the algorithm can use, and say how many it cannot."""
    usable, rule = np.ones(len(source), bool), launch.row_rule
    if not rule:
        return usable
    for position, conversation in source.conversations():
        usable[position] = rule.allows(conversation)
    if not usable.any():
        raise UsageError(f"no conversation of {source.root} can be used, since {rule.reason}")
    if not usable.all():
        log(f"Leaving out {(~usable).sum():,} of {len(source):,} conversations: {rule.reason}.")
    return usable


def kept_rows(rows: Rows, usable: np.ndarray, launch: Launch, earlier: SavedSplit) -> np.ndarray:
    """Narrow `usable` to a resumed run's own rows, since its checkpoint counts its way in them."""
    start = launch.start
    if not (start and start.resumes and len(earlier.rows)):
        return usable
    is_new = usable & ~np.isin(rows.keys, earlier.rows)
    num_gone = len(earlier.rows) - int((usable & ~is_new).sum())
    if num_gone and not start.takes_new_rows:
        log(f"{num_gone:,} conversations of this run are gone, so the epoch's order changes.")
    if not is_new.any():
        return usable
    new = f"{is_new.sum():,} conversations are new since {start.path} was saved"
    remedy = f"To train on them, {launch.how_to_go_on}"
    if start.is_finished:
        raise UsageError(f"{new}, but that run is finished, so nothing would be trained. {remedy}")
    if start.takes_new_rows:
        return usable
    if (is_new == usable).all():
        raise UsageError(f"all {new}, and it resumes only on its own. {remedy}")
    log(f"{new}, and this run keeps to its own. {remedy}, once it has finished.")
    return usable & ~is_new


def choose_split(
    rows: Rows,
    used: np.ndarray,
    given: np.ndarray,
    config: TrainConfig,
    launch: Launch,
    earlier: SavedSplit,
) -> Split:
    """Split the `used` rows. `given` marks those that the user named for validation, if any."""
    shares = [share for share in (config.holdout, launch.holdout) if share is not None]
    if given.any() or launch.validation:
        if config.holdout is not None:
            raise UsageError("leave out --holdout: the data to validate on is named already")
        split, share = Split.of(used, given), 0.0
    else:
        share = shares[0] if shares else DEFAULT_HOLDOUT
        split = Split.by_group(rows, used, share, earlier)
    if not len(split.train):
        raise UsageError(f"{config.dump} has no conversation that is not held out for validation")
    if share and not len(split.validation) and not len(earlier.rows):
        raise UsageError(
            f"{config.dump} has too few unrelated conversations to hold some out for validation: "
            "add more, or train without it with --holdout 0"
        )
    moved = split.count_moved(rows, earlier)
    if moved and launch.start and launch.start.resumes:
        raise UsageError(
            f"{moved:,} conversations of {config.dump} were on the other side of the split when "
            f"{launch.start.path} was trained. Name the data of that run, or {launch.how_to_go_on}"
        )
    return split
