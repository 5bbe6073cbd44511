"""`hsdump.select`: choose planned conversations of dumps, and write the choice as a view."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.dataset.select import chance, filters
from hsdump.dataset.select.options import SelectConfig
from hsdump.dataset.select.pool import Pool
from hsdump.store.dump.groups import holdout_rank, is_held_out
from hsdump.store.dump.names import HALVES, PLAN
from hsdump.store.dump.ownership import is_dump, is_view, require_empty
from hsdump.store.dump.plan import first_words
from hsdump.store.dump.view import ViewRecord, members_of
from hsdump.store.formats import FORMATS

_SIZES = "num_tokens", "num_trained"


@dataclass(frozen=True)
class Selected:
    """One view that was written, and its size."""

    root: Path
    conversations: int
    tokens: int
    trained_tokens: int


@dataclass(frozen=True)
class SelectResult:
    """What `select` did. It counts planned conversations, whether dumped or not."""

    planned: int  # in the dumps and views that were given
    left_out: dict[str, int]  # by the first flag that did so
    views: list[Selected]  # one, or a holdout's train and validation


def select(config: SelectConfig) -> SelectResult:
    """Write a view. No state is read or copied, and the same call again changes nothing."""
    root = config.output_dir.absolute()
    _check_folder(root, config)
    whole = Pool.of(config.dumps, _columns(config))
    if not len(whole):
        raise UsageError("every conversation of the view has been removed from its input")
    pool, left_out = _narrow(whole, config)
    pools = {root: pool}
    if config.holdout:
        held = _held_out(pool, config.holdout, config.seed)
        pools = {root / HALVES[0]: pool.keep(~held), root / HALVES[1]: pool.keep(held)}
    _write({folder: ViewRecord.of(list(each.chosen()), folder) for folder, each in pools.items()})
    return SelectResult(len(whole), left_out, [_summary(*each) for each in pools.items()])


def _columns(config: SelectConfig) -> list[str]:
    """Name only the ledger columns that the flags need, since reading them takes most time."""
    columns = {*_SIZES}
    columns.update(filters.SOURCE_COLUMNS if config.source or config.exclude_source else [])
    columns.update(filters.ID_COLUMNS if config.exclude_ids else [])
    columns.update(["token_hash"] if config.sample else [])
    return sorted(columns)


def _narrow(pool: Pool, config: SelectConfig) -> tuple[Pool, dict[str, int]]:
    kept, left_out = np.ones(len(pool), bool), {}

    def leave_out(flag: str, mask: np.ndarray) -> None:
        left_out[flag] = int((kept & mask).sum())
        kept[mask] = False
        if not kept.any():
            raise UsageError(f"{flag} leaves none of the {len(pool):,} conversations")

    if config.source:
        leave_out("--source", ~filters.from_sources(pool, config.source, "--source"))
    if globs := config.exclude_source:
        leave_out("--exclude-source", filters.from_sources(pool, globs, "--exclude-source"))
    if config.exclude_ids:
        leave_out("--exclude-ids", filters.listed_in(pool, config.exclude_ids))
    if config.max_seq_len:
        leave_out("--max-seq-len", pool.column("num_tokens") > config.max_seq_len)
    if config.sample:
        count = min(config.sample, int(kept.sum()))
        if count < config.sample:
            log(f"warning: --sample {config.sample} finds only {count:,} conversations")
        drawn = np.zeros(len(pool), bool)
        hashes = first_words(pool.lines["token_hash"])
        drawn[kept] = chance.sample(hashes[kept], count, config.seed)
        leave_out("--sample", ~drawn)
    return pool.keep(kept), left_out


def _held_out(pool: Pool, fraction: float, seed: int) -> np.ndarray:
    """Mark the validation half. An empty half is refused: a row put there would have to go back."""
    groups = pool.groups()
    held = is_held_out(groups, fraction, seed)
    if held.any() and not held.all():
        return held
    ranks = np.unique(holdout_rank(groups, seed))
    if len(ranks) == 1:
        raise UsageError(
            f"--holdout has nothing to split: the {len(pool):,} chosen come from one row, or begin "
            "with the same prompt. Choose more conversations"
        )
    half, bound = HALVES[1], f"at least {math.floor(ranks[0] * 1e4 + 1) / 1e4}"
    if held.all():
        half, bound = HALVES[0], f"at most {math.floor(ranks[-1] * 1e4) / 1e4}"
    raise UsageError(
        f"--holdout {fraction} puts none of the {len(ranks):,} groups of conversations into "
        f"{half}/. Give {bound}, or another --seed"
    )


def _check_folder(root: Path, config: SelectConfig) -> None:
    """Refuse an output folder that holds anything but a view. `_write` compares that view."""
    own = {PLAN, *(name for format in FORMATS.values() for name in format.folders)}
    for folder in (root.resolve(), *root.resolve().parents):
        if folder.name in own and is_dump(folder.parent):
            raise UsageError(f"{root} is among the files of a dump: use another --output-dir")
    expected = [config.exclude_ids] if config.exclude_ids else []
    views = [root / name for name in HALVES] if config.holdout else [root]
    if config.holdout:
        require_empty(root, [*expected, *views])
    for folder in views:
        if not is_view(folder):
            require_empty(folder, expected)


def _write(records: dict[Path, ViewRecord]) -> None:
    """Check existing views first, so that no half is written beside a half of another split."""
    for folder in sorted(records, key=lambda folder: not is_view(folder)):
        if records[folder].claim(folder) != records[folder]:
            members_of(folder)  # the indexes agree; this raises if a dump was planned anew


def _summary(root: Path, pool: Pool) -> Selected:
    tokens, trained = (int(pool.column(name).sum(dtype="int64")) for name in _SIZES)
    return Selected(root, len(pool), tokens, trained)
