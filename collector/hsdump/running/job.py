"""The main job's first and last steps, which are the same under every launcher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsdump.core.tasks import interruptible
from hsdump.core.terminal import format_bytes, log
from hsdump.dump.folder import Dump
from hsdump.dump.options import ShareOptions
from hsdump.dump.plan import Plan
from hsdump.dump.space import check_space
from hsdump.dump.status import Status, describe, status
from hsdump.exporting.finish import finish_dump
from hsdump.files.commit import remove_dead_temps
from hsdump.generation.options import RegenerateOptions
from hsdump.planning.planner import PlanSettings, make_plan
from hsdump.running.progress import DumpProgress
from hsdump.running.work import Backlog
from hsdump.running.worker import WorkerSettings


@dataclass(frozen=True)
class Job:
    planning: PlanSettings
    worker: WorkerSettings
    share: ShareOptions
    rewrite: RegenerateOptions

    @property
    def root(self) -> Path:
        return self.planning.output.output_dir


@dataclass(frozen=True)
class RunResult:
    """What `run` did, and the `status` of the whole dump afterwards."""

    status: Status  # of the whole dump
    complete: bool  # every conversation of this process's share is dumped
    conversations: int  # these four count what this run committed
    tokens: int
    computed_tokens: int
    bytes: int
    seconds: float  # from the first request to the last commit
    advice: str  # how to read the dump, or the trainer's flags for it


def plan_work(job: Job) -> tuple[Backlog, list[int]]:
    """Plan the input, and return this process's share of the units that are left."""
    with interruptible():
        plan = make_plan(job.planning)
    limit, backlog = job.planning.rows.limit, Backlog(Dump(job.root))
    wanted = _trial_units(plan, limit) if limit else range(len(plan.units))
    return backlog, backlog.pending(filter(job.share.takes, wanted))


def require_space(job: Job, backlog: Backlog, units: Sequence[int]) -> None:
    if units and not job.planning.output.ignore_free_space:
        check_space(backlog.dump, backlog.plan, units)


def _trial_units(plan: Plan, limit: int) -> list[int]:
    """Far more than --limit may be planned: take the first units, and what a trial has added."""
    leading = np.searchsorted(np.cumsum(plan.units.num_conversations), limit) + 1
    last = plan.parts[-1]
    added = last.first_unit if (last.input.limit or math.inf) <= limit else math.inf
    return [unit for unit in range(len(plan.units)) if unit < leading or unit >= added]


def conclude(dump: Dump, units: Sequence[int], progress: DumpProgress) -> RunResult:
    remove_dead_temps(dump.root)  # again, for the servers that have just been stopped
    survey = dump.survey()
    advice = finish_dump(dump.root) if survey.committed else ""
    return RunResult(
        status=status(dump.root),
        complete=all(map(survey.is_complete, units)),
        conversations=progress.conversations,
        tokens=progress.tokens,
        computed_tokens=progress.computed_tokens,
        bytes=progress.bytes,
        seconds=progress.seconds,
        advice=advice,
    )


def report(result: RunResult, *, strict: bool = False) -> int:
    """Print the summary and return the exit status."""
    counts = result.status
    print(describe(counts))
    if result.conversations:
        seconds = result.seconds
        print(
            f"This run dumped {result.conversations:,} conversations in {seconds:.1f} s: "
            f"{result.tokens:,} tokens ({result.computed_tokens:,} computed), "
            f"{result.tokens / seconds:,.0f} tokens/s, {format_bytes(result.bytes / seconds)}/s."
        )
    if result.advice:
        print(result.advice)
    if not counts.dumped + counts.pending + counts.failed:
        log("error: no row could be dumped; the summary gives the reasons")
    elif not result.complete:
        log("Rows remain or failed. The same command takes them up again.")
    elif strict and counts.invalid:
        log(f"error: {counts.invalid:,} rows are invalid, and --strict is set")
    else:
        return 0
    return 1
