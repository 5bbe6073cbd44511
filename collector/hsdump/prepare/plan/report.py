"""The report of `hsdump plan`: what a run would dump, and how much space that needs."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from hsdump.common.options import ModelOptions
from hsdump.common.terminal import format_bytes, printable
from hsdump.prepare.plan.showing import (
    PlannedRow,
    TextRun,
    decode_runs,
    planned_conversations,
    render,
)
from hsdump.store.codecs import CODECS
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.notes import meaning, remedy
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import REMOVED, SUPERSEDED
from hsdump.store.dump.space import bytes_free, bytes_needed, tokens_by_unit
from hsdump.store.dump.status import Status, describe, status
from hsdump.store.states.rows import shard_rows

USUAL_WINDOW = 2048  # of speculators' drafters
_SAMPLED_UNITS = 64
_BAR_WIDTH = 40
_SOURCES_SHOWN = 20
_EXAMPLE_RUNS, _EXAMPLE_RUN_CHARS = 8, 600


@dataclass
class SourceReport:
    """What one input file or dataset contributes to the plan."""

    name: str
    rows: int = 0  # as `status` counts them
    conversations: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    bytes: int = 0  # once dumped; a unit's bytes are split among its conversations by length


@dataclass(frozen=True)
class PlanReport:
    """What `hsdump plan` prints: the `status`, lengths and bytes of a plan."""

    status: Status
    num_units: int
    lengths: dict[int, int]  # by a power of two n: the conversations of n/2 + 1 to n tokens
    dtype: str  # the dump's
    bytes_needed: dict[str, int]  # by dtype, for what is not yet dumped
    bytes_free: int | None
    example: tuple[PlannedRow, list[TextRun]] | None
    sources: list[SourceReport] = field(default_factory=list)
    window_share: float | None = None  # the share of the rows that USUAL_WINDOW would keep


def report_plan(root: Path, model: ModelOptions) -> PlanReport:
    dump = Dump(root)
    survey = dump.survey()
    plan = survey.plan
    first = next(planned_conversations(plan), None)
    return PlanReport(
        status=status(plan.root),
        num_units=len(plan.units),
        lengths=_histogram(plan.catalog(["num_tokens"])[0].to_numpy()[~plan.removed]),
        dtype=dump.settings.dtype,
        bytes_needed={
            d: bytes_needed(dump.settings, survey.plan, ~survey.dumped, d) for d in CODECS
        },
        bytes_free=bytes_free(plan.root),
        example=(first, decode_runs(first.conversation, model)) if first else None,
        sources=_sources(plan, bytes_needed(dump.settings, plan, np.ones_like(survey.dumped))),
        window_share=None if dump.settings.window else _window_share(plan),
    )


def _window_share(plan: Plan) -> float | None:
    """Estimate it from evenly spaced units. It is exact for a plan of few."""
    num_units = len(plan.units)
    units = np.linspace(0, num_units - 1, min(num_units, _SAMPLED_UNITS)).round().astype(int)
    num_kept = sum(
        shard_rows(plan.read_unit(unit), plan.units.shared_prefixes[unit], USUAL_WINDOW).num_rows
        for unit in units.tolist()
    )
    return num_kept / int(plan.units.num_stored_rows[units].sum()) if num_units else None


def _sources(plan: Plan, total_bytes: int) -> list[SourceReport]:
    units = plan.units
    num_tokens = tokens_by_unit(plan, ~plan.removed)
    num_stored = np.minimum(num_tokens, units.num_stored_rows)
    bytes_per_row = total_bytes / max(num_stored.sum(), 1)
    bytes_per_token = bytes_per_row * num_stored / np.maximum(num_tokens, 1)  # by unit
    unit_of = plan.catalog(["unit"])[0].to_numpy()
    reports: dict[str, SourceReport] = {}
    for lines in plan.ledger(["file", "status", "index", "num_tokens", "num_trained"]):
        table = lines.filter(pc.not_equal(lines["status"], REMOVED))
        files = table["file"].combine_chunks().dictionary_encode()
        file_of_line, num_files = files.indices.to_numpy(), len(files.dictionary)
        is_row = pc.not_equal(table["status"], SUPERSEDED).to_numpy()
        is_planned = pc.is_valid(table["index"])
        planned, file_of = table.filter(is_planned), file_of_line[is_planned.to_numpy()]
        tokens = planned["num_tokens"].to_numpy()
        sizes = tokens * bytes_per_token[unit_of[planned["index"].to_numpy()]]
        sums = {
            "rows": np.bincount(file_of_line, is_row, num_files),
            "conversations": np.bincount(file_of, None, num_files),
            "tokens": np.bincount(file_of, tokens, num_files),
            "trained_tokens": np.bincount(file_of, planned["num_trained"].to_numpy(), num_files),
            "bytes": np.bincount(file_of, sizes, num_files),
        }
        for number, file in enumerate(files.dictionary.to_pylist()):
            report = reports.setdefault(file, SourceReport(file))
            for name, by_file in sums.items():
                setattr(report, name, getattr(report, name) + round(by_file[number].item()))
    return list(reports.values())


def plan_as_json(report: PlanReport) -> dict[str, Any]:
    status = report.status
    totals = "planned_tokens", "trained_tokens", "stored_rows", "absent", "lost", "removed"
    sizes = "num_units", "lengths", "dtype", "bytes_needed", "bytes_free", "window_share"
    return status.counts() | {
        **{name: getattr(status, name) for name in totals},
        "reasons": {
            name: {reason: tally.model_dump() for reason, tally in tallies.items()}
            for name, tallies in status.reasons.items()
        },
        "notes": {
            note: tally.model_dump() | {"detail": meaning(note), "remedy": remedy(note)}
            for note, tally in status.notes.items()
        },
        "sources": [asdict(source) for source in report.sources],
        "shares": [share.model_dump() for share in status.shares],
        **{name: getattr(report, name) for name in sizes},
    }


def describe_plan(report: PlanReport) -> str:
    blocks = [describe(report.status)]
    if report.example:
        row, runs = report.example
        blocks += [_source_lines(report.sources), _length_bars(report), _sizes(report)]
        blocks.append(render(row, _shortened(runs)))
    return "\n\n".join(blocks)


def _source_lines(sources: list[SourceReport]) -> str:
    lines = [f"{'Rows':>11} {'Tokens':>15} {'Trained':>15} {'Bytes':>9}  Source"]
    lines += (
        f"{s.rows:>11,} {s.tokens:>15,} {s.trained_tokens:>15,} {format_bytes(s.bytes):>9}  "
        + printable(s.name)
        for s in sources[:_SOURCES_SHOWN]
    )
    if len(sources) > _SOURCES_SHOWN:
        lines.append(f"  and {len(sources) - _SOURCES_SHOWN:,} more, which --json lists")
    return "\n".join(lines)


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
        bar = "#" * math.ceil(count * _BAR_WIDTH / most)
        lines.append(f"  {f'{top // 2 + 1:,}-{top:,}':>15} {count:>11,} {bar}".rstrip())
    return "\n".join(lines)


def _sizes(report: PlanReport) -> str:
    free = report.bytes_free
    lines = [f"Bytes needed, with {'unknown space' if free is None else format_bytes(free)} free:"]
    for dtype, needed in report.bytes_needed.items():
        chosen = " (this dump)" if dtype == report.dtype else ""
        verdict = ": does not fit" if free is not None and needed > free else ""
        lines.append(f"  {dtype:>5} {format_bytes(needed):>9}{chosen}{verdict}")
    if report.window_share is not None:
        smaller = format_bytes(report.bytes_needed[report.dtype] * report.window_share)
        lines.append(
            f"--window {USUAL_WINDOW} would save {1 - report.window_share:.0%}, and need about "
            f"{smaller} in {report.dtype}."
        )
    return "\n".join(lines)


def _shortened(runs: list[TextRun]) -> list[TextRun]:
    """Cut the middle out of long runs. Their ends are what shows whether the mask is right."""
    half = _EXAMPLE_RUN_CHARS // 2
    kept = [
        (text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}", trained)
        for text, trained in runs[:_EXAMPLE_RUNS]
    ]
    return kept if len(runs) <= _EXAMPLE_RUNS else [*kept, (" [...]", False)]
