"""The settings of one `run` or `submit`, and the steps from them to the stage that dumps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hsdump.common.options import given_values
from hsdump.common.outages import Patience
from hsdump.common.terminal import log
from hsdump.common.weights import hashes_of, keep_hashes, recall_hashes
from hsdump.engines.selection import check_vllm_flags
from hsdump.engines.vllm.command import warn_of_unused, without_drafter
from hsdump.engines.vllm.flags import without_flag
from hsdump.jobs.dump_stage import DumpStage, WorkerSettings
from hsdump.jobs.generate.options import RegenerateOptions
from hsdump.jobs.work import Backlog
from hsdump.prepare.plan.losses import require_small_losses
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.plan.planner import PlanSettings, make_plan
from hsdump.prepare.rows.options import ImageOptions, InputOptions
from hsdump.store.dump.audit import audit
from hsdump.store.dump.command import remember_command
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.names import REGENERATED
from hsdump.store.dump.options import ShareOptions
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.space import check_space
from hsdump.store.dump.status import describe_notes, describe_share


@dataclass(frozen=True)
class Job:
    """The settings of one `run` or `submit`, split by component."""

    planning: PlanSettings
    worker: WorkerSettings
    share: ShareOptions
    rewrite: RegenerateOptions

    @property
    def root(self) -> Path:
        return self.planning.output.output_dir

    @property
    def patience(self) -> Patience:
        """Every step of a job can be repeated, so one that an outage ends is begun again."""
        return Patience(self.worker.engines.servers.timeout)

    @property
    def dump_planning(self) -> PlanSettings:
        """With --regenerate, the flags that read and choose rows are for the first stage."""
        if not self.rewrite.regenerate:
            return self.planning
        return replace(
            self.planning,
            inputs=InputOptions(input_file=[str(self.root / REGENERATED)]),
            rows=self.planning.rows.model_copy(update={"limit": None}),
            images=ImageOptions(),
            mix=MixOptions(),
        )

    @property
    def dump_worker(self) -> WorkerSettings:
        """With --regenerate, a drafter is for the first stage. So is vLLM, beside Transformers."""
        engines = self.worker.engines
        if self.rewrite.regenerate:
            choice, own = engines.choice, {"vllm_args": without_drafter(engines.servers.vllm_flags)}
            if choice.engine == "transformers":
                own = {"vllm_args": [], "base_url": []}
            else:
                choice = choice.model_copy(update={"engine": "vllm"})
            engines = replace(
                engines, choice=choice, servers=engines.servers.model_copy(update=own)
            )
        return replace(self.worker, engines=engines)

    def check(self) -> None:
        """Refuse vLLM's flags that cannot work, before any row is read."""
        check_vllm_flags(self.dump_worker.engines)

    def remember(self) -> None:
        """Let `run --output-dir` alone resume this job."""
        # `vllm_flags` spells each flag in full, so the secrets can be found and dropped.
        flags = without_flag(self.worker.engines.servers.vllm_flags, "--model")
        remember_command(Plan(self.root.absolute()), given_values(self) | {"vllm_args": flags})


def plan_with_known_weights(settings: PlanSettings) -> Plan:
    """Make the plan. The dump keeps the weights' hashes, so that no node reads them again."""
    root = settings.output.output_dir
    recall_hashes(root)
    plan = make_plan(settings)
    keep_hashes(root, hashes_of(settings.model.model, settings.lora.lora_path))
    return plan


def plan_job(job: Job) -> Dump:
    """Make or extend the plan. If it loses much of an input, stop before any GPU time is spent."""
    warn_of_unused(job.worker.engines.servers.vllm_flags)
    plan = plan_with_known_weights(job.dump_planning)
    last = plan.parts[-1]
    short = (share for share in last.shares if share.is_short)
    warnings = [*describe_notes(last.notes), *map(describe_share, short)]
    if warnings:
        log("\n".join(["warning:", *warnings]))
    job.remember()
    require_small_losses(plan, job.planning.rows.dismiss)
    return Dump(job.root)


def dump_stage(job: Job, dump: Dump) -> DumpStage:
    """Check this process's share of the dump, and that there is room for what it lacks."""
    plan, limit = dump.plan(), job.dump_planning.rows.limit
    share = list(filter(job.share.takes, range(len(plan.units))))
    audit(dump, share, units_only=not job.share.takes(0))  # one worker looks for stray files
    only = plan.first_rows(limit) if limit else None
    stage = DumpStage(job.dump_worker, Backlog(dump, share, only))
    require_space(job, stage.backlog, stage.units)
    return stage


def require_space(job: Job, backlog: Backlog, units: Sequence[int]) -> None:
    if units and not job.planning.output.ignore_free_space:
        check_space(backlog.dump, backlog.plan, backlog.conversations(units))
