"""`hsdump.select`: choose planned conversations of dumps, and write the choice as a view."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log
from hsdump.dataset.select import chance, filters
from hsdump.dataset.select.groups import GROUP_COLUMNS, find_groups
from hsdump.dataset.select.options import SelectConfig
from hsdump.dataset.select.pool import Pool
from hsdump.store.dump.names import HALVES, PLAN
from hsdump.store.dump.ownership import is_dump, is_view, require_empty
from hsdump.store.dump.view import ViewRecord, members_of
from hsdump.store.formats import FORMATS

_SIZES = "num_tokens", "num_trained"


@dataclass(frozen=True)
class Selected:
    """A view, and what it lists."""

    root: Path
    conversations: int
    tokens: int
    trained_tokens: int


@dataclass(frozen=True)
class SelectResult:
    """Counts are of planned conversations, dumped or not."""

    planned: int  # in the dumps and views that were given
    left_out: dict[str, int]  # by the first flag that did so
    views: list[Selected]  # one, or a holdout's train and validation


def select(config: SelectConfig) -> SelectResult:
    """Write a view. No state is read or copied, and the same call again changes nothing."""
    root = config.output_dir.absolute()
    _check_folder(root, config)
    whole = Pool.of(config.dumps, _columns(config))
    pool, left_out = _narrow(whole, config)
    pools = {root: pool}
    if config.holdout:
        held = _held_out(pool, config.holdout, config.seed)
        pools = {root / HALVES[0]: pool.keep(~held), root / HALVES[1]: pool.keep(held)}
    _write({folder: ViewRecord.of(list(each.chosen()), folder) for folder, each in pools.items()})
    return SelectResult(len(whole), left_out, [_summary(*each) for each in pools.items()])


def _columns(config: SelectConfig) -> list[str]:
    """Only those that the flags need: a large ledger takes most of the time."""
    columns = {*_SIZES}
    columns.update(["file"] if config.source or config.exclude_source else [])
    columns.update(filters.ID_COLUMNS if config.exclude_ids else [])
    columns.update(["token_hash"] if config.sample else [])
    columns.update(GROUP_COLUMNS if config.holdout else [])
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
        if (count := min(config.sample, int(kept.sum()))) < config.sample:
            log(f"warning: --sample {config.sample} finds only {count:,} conversations")
        drawn = np.zeros(len(pool), bool)
        drawn[kept] = chance.sample(pool.hashes("token_hash")[kept], count, config.seed)
        leave_out("--sample", ~drawn)
    return pool.keep(kept), left_out


def _held_out(pool: Pool, share: float, seed: int) -> np.ndarray:
    if not (groups := find_groups(pool)).any():
        raise UsageError(
            f"--holdout has nothing to split: the {len(pool):,} chosen come from one row, are "
            "twins, or continue each other. Choose more conversations"
        )
    return chance.hold_out(pool.hashes("token_hash"), groups, share, seed)


def _check_folder(root: Path, config: SelectConfig) -> None:
    """The folder rule. Whether a view that is there is the same one shows only later."""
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
    """A half is never written beside the other half of another split."""
    for folder in sorted(records, key=lambda folder: not is_view(folder)):
        if records[folder].claim(folder) != records[folder]:
            members_of(folder)  # the same indexes, but perhaps of a dump that was planned anew


def _summary(root: Path, pool: Pool) -> Selected:
    tokens, trained = (int(pool.column(name).sum(dtype="int64")) for name in _SIZES)
    return Selected(root, len(pool), tokens, trained)
