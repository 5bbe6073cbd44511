"""`run`, `plan` and `submit`: each splits a flat config into its components' settings."""

from dataclasses import replace

from hsdump.common.errors import UsageError
from hsdump.common.options import given_values, split
from hsdump.common.tasks import run_to_end
from hsdump.common.terminal import log
from hsdump.jobs.config import RunConfig, SubmitConfig
from hsdump.jobs.dump_stage import RunResult, restore_engine_record
from hsdump.jobs.job import Job, dump_stage, plan_job, plan_with_known_weights
from hsdump.jobs.launchers import slurm
from hsdump.jobs.launchers.launch import launch
from hsdump.jobs.launchers.options import LauncherOptions, SlurmOptions
from hsdump.jobs.launchers.slurm import Submission
from hsdump.jobs.options import MetricsOptions
from hsdump.jobs.regenerate import is_regenerated, open_regeneration, regenerate
from hsdump.jobs.watching import Monitor, serving_job_metrics
from hsdump.prepare.plan.losses import require_small_losses
from hsdump.prepare.plan.report import PlanReport, report_plan


def run(config: RunConfig) -> RunResult:
    """Dump what is missing. Raises HsdumpError if the run cannot go on; nothing is lost by that."""
    job, launcher = split(Job, given_values(config)), config.part(LauncherOptions)
    job.check()
    with serving_job_metrics(Monitor(job.root), config.part(MetricsOptions)):
        costs = regenerate(job, launcher) if config.regenerate else {}
        dump, engines = job.patience.call(lambda: plan_job(job)), job.dump_worker.engines
        if launcher.launcher == "local":
            job.patience.call(lambda: run_to_end(restore_engine_record(engines, dump)))
        stage = job.patience.call(lambda: dump_stage(job, dump))
        launch(stage, launcher)
        result = stage.finish()
    return replace(result, costs=costs | result.costs)


def plan(config: RunConfig) -> PlanReport:
    """Tokenize and plan, with no GPU and no weights. A run with these settings uses the plan.

    With `regenerate`, it plans the prompts, and the dump only once they all have their replies.
    Raises HsdumpError if the plan, which is written, loses much of an input.
    """
    job = split(Job, given_values(config))
    return job.patience.call(lambda: _plan(job))


def _plan(job: Job) -> PlanReport:
    if job.rewrite.regenerate:
        open_regeneration(job)
    if not job.rewrite.regenerate or is_regenerated(job.root):
        made = plan_with_known_weights(job.dump_planning)
        job.remember()
        require_small_losses(made, job.planning.rows.dismiss)
    return report_plan(job.root, job.planning.model)


def submit(config: SubmitConfig, *, dry_run: bool = False) -> Submission:
    """Submit what is pending. A dry run does all but call sbatch, so its script can be used."""
    if config.base_url or config.launcher != "local":
        raise UsageError("each task starts its own engines: drop --base-url and --launcher")
    if config.metrics_port:
        log("Tasks serve no metrics. `hsdump status --metrics-port` serves those of the whole job.")
    job = split(Job, given_values(config))
    job.check()
    return slurm.submit_job(job, config.part(SlurmOptions), dry_run=dry_run)
