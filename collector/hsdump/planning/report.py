"""`hsdump plan`: what a run would do, before anything is spent on it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsdump.codecs.base import CODECS
from hsdump.core.options import ModelOptions
from hsdump.core.terminal import format_bytes
from hsdump.dump.folder import Dump
from hsdump.dump.space import bytes_free, bytes_needed
from hsdump.dump.status import Status, describe, status
from hsdump.planning.showing import Placed, Run, decode_runs, planned_conversations, render

_BAR_WIDTH = 40
_EXAMPLE_RUNS, _EXAMPLE_RUN_CHARS = 8, 600


@dataclass(frozen=True)
class PlanReport:
    """What `hsdump plan` prints: the `status`, lengths and bytes of a plan."""

    status: Status
    num_units: int
    lengths: dict[int, int]  # conversations of at most this many tokens, and over half as many
    dtype: str  # the dump's
    bytes_needed: dict[str, int]  # for what is not yet dumped
    bytes_free: int | None
    example: tuple[Placed, list[Run]] | None


def report_plan(root: Path, model: ModelOptions) -> PlanReport:
    dump = Dump(root)
    survey = dump.survey()
    made = survey.plan
    first = next(planned_conversations(made), None)
    return PlanReport(
        status=status(made.root),
        num_units=len(made.units),
        lengths=_histogram(made.catalog(["num_tokens"])[0].to_numpy()),
        dtype=dump.settings.dtype,
        bytes_needed={
            d: bytes_needed(dump.settings, survey.plan, ~survey.dumped, d) for d in CODECS
        },
        bytes_free=bytes_free(made.root),
        example=(first, decode_runs(first.conversation, model)) if first else None,
    )


def describe_plan(report: PlanReport) -> str:
    blocks = [describe(report.status)]
    if report.example:
        placed, runs = report.example
        blocks += [_length_bars(report), _sizes(report), render(placed, _shortened(runs))]
    return "\n\n".join(blocks)


def _histogram(lengths: np.ndarray) -> dict[int, int]:
    if not len(lengths):
        return {}
    lowest, highest = (int(length - 1).bit_length() for length in (lengths.min(), lengths.max()))
    return {
        2**power: int(((lengths > 2**power // 2) & (lengths <= 2**power)).sum())
        for power in range(lowest, highest + 1)
    }


def _length_bars(report: PlanReport) -> str:
    most = max(report.lengths.values())
    lines = [f"Units: {report.num_units:,}. Conversations by length in tokens:"]
    for top, count in report.lengths.items():
        bar = "#" * -(-count * _BAR_WIDTH // most)
        lines.append(f"  {f'{top // 2 + 1:,}-{top:,}':>15} {count:>11,} {bar}".rstrip())
    return "\n".join(lines)


def _sizes(report: PlanReport) -> str:
    free = report.bytes_free
    lines = [f"Bytes needed, with {'unknown space' if free is None else format_bytes(free)} free:"]
    for dtype, needed in report.bytes_needed.items():
        chosen = " (this dump)" if dtype == report.dtype else ""
        verdict = ": does not fit" if free is not None and needed > free else ""
        lines.append(f"  {dtype:>5} {format_bytes(needed):>9}{chosen}{verdict}")
    return "\n".join(lines)


def _shortened(runs: list[Run]) -> list[Run]:
    """Keep the edges of the mask, which are what there is to check."""
    half = _EXAMPLE_RUN_CHARS // 2
    kept = [
        (text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}", trained)
        for text, trained in runs[:_EXAMPLE_RUNS]
    ]
    return kept if len(runs) <= _EXAMPLE_RUNS else [*kept, (" [...]", False)]
