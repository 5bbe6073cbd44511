"""After a trial with --limit or a draw: what the whole input would cost, from what was measured."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from hsdump.common.terminal import format_bytes
from hsdump.jobs.activity import DUMP, REGENERATE, StageCost
from hsdump.jobs.config import RunConfig
from hsdump.prepare.rows.sources import Source, find_sources
from hsdump.store.codecs import CODECS
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan, ledger_lines, source_names
from hsdump.store.dump.space import bytes_needed
from hsdump.store.replies.status import count_all, regeneration_of

UNCOUNTED_ROWS = 1_000_000  # stands for a remote dataset, which is not downloaded to be counted


@dataclass(frozen=True)
class Bill:
    rows: int  # of the whole input, if it `is_counted`
    is_counted: bool
    rows_taken: int
    tokens: int
    gpu_hours: dict[str, float]  # for each stage that this run has timed
    bytes: dict[str, int]  # by dtype

    def __str__(self) -> str:
        whole = f"The whole input's {self.rows:,}" if self.is_counted else f"Each {self.rows:,}"
        lines = [
            f"This trial took {self.rows_taken:,} rows. {whole} would have about "
            f"{self.tokens:,} tokens, and need:"
        ]
        lines += (
            f"  {stage:>10} {hours:9,.2f} GPU-hours" for stage, hours in self.gpu_hours.items()
        )
        lines += (f"  {dtype:>10} {format_bytes(size):>12}" for dtype, size in self.bytes.items())
        return "\n".join([*lines, "A trial of under a few minutes overstates the hours."])


def project(config: RunConfig, costs: Mapping[str, StageCost]) -> Bill | None:
    """Scale each source's part of the trial to all its rows. None if the trial had every row."""
    dump, replies = Dump(config.output_dir), regeneration_of(config.output_dir)
    plan = dump.plan()
    taken = replies.plan.rows_by_file if replies else _rows_by_file(plan)
    sources = find_sources(config, None if config.draws else config.limit)
    is_counted = not any(source.is_partial for source in sources)
    whole = {s.name: _count_rows(s) for s in sources} if is_counted else {"": UNCOUNTED_ROWS}
    num_rows, num_taken = sum(whole.values()), taken.total()
    if num_rows <= num_taken or not plan.num_conversations:
        return None
    names = source_names(plan) if replies else ledger_lines(plan, ["file"])["file"]
    # A source of which the trial has no row is taken to be like the average row.
    untried = sum(count for name, count in whole.items() if not taken[name]) / num_taken
    scales = {name: count / taken[name] + untried for name, count in whole.items() if taken[name]}
    weights = np.array([scales.get(name, num_rows / num_taken) for name in names.to_pylist()])
    lengths, trained = (c.to_numpy() for c in plan.catalog(["num_tokens", "num_trained"]).columns)
    tokens = {DUMP: weights @ lengths}
    if replies:
        tokens[REGENERATE] = (
            count_all(replies).totals["tokens"] * (weights @ trained) / trained.sum()
        )
    every, growth = np.ones(len(lengths), bool), tokens[DUMP] / lengths.sum()
    return Bill(
        num_rows,
        is_counted,
        num_taken,
        round(tokens[DUMP]),
        {name: tokens[name] * c.gpu_seconds / c.tokens / 3600 for name, c in costs.items()},
        {name: round(bytes_needed(dump.settings, plan, every, name) * growth) for name in CODECS},
    )


def _count_rows(source: Source) -> int:
    return sum(
        1 for _ in tqdm(source.records(), "Counting", unit=" rows", disable=None, leave=False)
    )


def _rows_by_file(plan: Plan) -> Counter[str]:
    rows = {
        place
        for table in plan.ledger(["file", "row"])
        for place in zip(*table.to_pydict().values(), strict=True)
    }
    return Counter(file for file, _ in rows)
