"""The steps before and after dumping, which every launcher shares.

A launcher calls `plan_job` and `find_work`, runs a `Worker` on those units, and calls `conclude`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import HsdumpError
from hsdump.common.options import given_values
from hsdump.common.tasks import interruptible
from hsdump.common.terminal import format_bytes, log
from hsdump.common.weights import hashes_of, keep_hashes, recall_hashes
from hsdump.engines.selection import check_vllm_flags
from hsdump.engines.vllm.command import warn_of_unused
from hsdump.engines.vllm.flags import without_flag
from hsdump.jobs.activity import DumpProgress
from hsdump.jobs.generate.options import RegenerateOptions
from hsdump.jobs.work import Backlog
from hsdump.jobs.worker import WorkerSettings
from hsdump.prepare.plan.losses import require_small_losses
from hsdump.prepare.plan.planner import PlanSettings, make_plan
from hsdump.store.dump.audit import audit
from hsdump.store.dump.command import remember_command
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.options import ShareOptions
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.space import check_space
from hsdump.store.dump.status import Status, describe, describe_notes, describe_share, status
from hsdump.training.export.card import finish_dump


@dataclass(frozen=True)
class Job:
    """The settings of one `run` or `submit`, split by component."""

    planning: PlanSettings
    worker: WorkerSettings
    share: ShareOptions
    rewrite: RegenerateOptions

    def __post_init__(self) -> None:
        check_vllm_flags(self.worker.engines)

    @property
    def root(self) -> Path:
        return self.planning.output.output_dir


@dataclass(frozen=True)
class RunResult:
    """What `run` did, and the `status` of the whole dump afterwards."""

    status: Status
    complete: bool  # every conversation of this process's share is dumped
    conversations: int  # these four count what this run committed
    tokens: int
    computed_tokens: int
    bytes: int
    seconds: float  # from the first request to the last commit
    advice: str  # how to read the dump, or the trainer's flags for it


def plan_with_known_weights(settings: PlanSettings) -> Plan:
    """Make the plan. The dump keeps the weights' hashes, so that no node reads them again."""
    root = settings.output.output_dir
    recall_hashes(root)
    plan = make_plan(settings)
    keep_hashes(root, hashes_of(settings.model.model, settings.lora.lora_path))
    return plan


def plan_job(job: Job) -> Dump:
    """Make or extend the plan. If it loses much of an input, stop before any GPU time is spent."""
    flags = job.worker.engines.servers.vllm_flags
    warn_of_unused(flags)
    with interruptible():
        plan = plan_with_known_weights(job.planning)
    last = plan.parts[-1]
    short = (share for share in last.shares if share.is_short)
    warnings = [*describe_notes(last.notes), *map(describe_share, short)]
    if warnings:
        log("\n".join(["warning:", *warnings]))
    remember_command(plan, given_values(job) | {"vllm_args": without_flag(flags, "--model")})
    require_small_losses(plan, job.planning.rows.dismiss)
    return Dump(job.root)


def find_work(job: Job, dump: Dump) -> tuple[Backlog, list[int]]:
    """Check this process's share of the dump, and return its units that have work left."""
    plan, limit = dump.plan(), job.planning.rows.limit
    share = list(filter(job.share.takes, range(len(plan.units))))
    with interruptible():
        audit(dump, share)
    backlog = Backlog(dump, plan.first_rows(limit) if limit else None)
    return backlog, backlog.pending(share)


def require_space(job: Job, backlog: Backlog, units: Sequence[int]) -> None:
    if units and not job.planning.output.ignore_free_space:
        check_space(backlog.dump, backlog.plan, backlog.conversations(units))


@contextlib.contextmanager
def finishing_on_error(dump: Dump) -> Iterator[None]:
    """If the run fails, still make the committed part of the dump usable by its trainer."""
    try:
        yield
    except HsdumpError:
        with contextlib.suppress(HsdumpError, OSError):
            if dump.format.commits():
                finish_dump(dump.root)
        raise


def conclude(backlog: Backlog, units: Sequence[int], progress: DumpProgress) -> RunResult:
    """Clean up after the workers, make the dump usable by its trainer, and count the result."""
    dump = backlog.dump
    remove_dead_temps(dump.root)  # left by the servers that have just stopped
    survey = dump.survey()
    # Check the earlier runs' conversations too: files can vanish during a long run.
    asked = backlog.conversations(units) | backlog.survey.dumped
    advice = finish_dump(dump.root) if survey.committed else ""
    return RunResult(
        status=status(dump.root),
        complete=bool(survey.dumped[np.flatnonzero(asked)].all()),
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
