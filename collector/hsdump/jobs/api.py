"""`run`, `plan` and `submit`: each splits a flat config into its components' settings."""

from hsdump.common.errors import UsageError
from hsdump.common.options import given_values, split
from hsdump.common.terminal import log
from hsdump.engines.vllm.flags import without_flag
from hsdump.jobs.config import RunConfig, SubmitConfig
from hsdump.jobs.job import Job, RunResult, plan_with_known_weights
from hsdump.jobs.launchers import local, ray, slurm
from hsdump.jobs.launchers.options import LauncherOptions, SlurmOptions
from hsdump.jobs.launchers.slurm import Submission
from hsdump.jobs.options import MetricsOptions
from hsdump.jobs.watching import Monitor, serving_job_metrics
from hsdump.prepare.plan.losses import require_small_losses
from hsdump.prepare.plan.planner import PlanSettings
from hsdump.prepare.plan.report import PlanReport, report_plan
from hsdump.store.dump.command import remember_command


def run(config: RunConfig) -> RunResult:
    """Dump what is missing. Raises HsdumpError if the run cannot go on; nothing is lost by that."""
    job, launcher = split(Job, given_values(config)), config.part(LauncherOptions)
    with serving_job_metrics(Monitor(job.root), config.part(MetricsOptions)):
        if launcher.launcher == "ray":
            return ray.run(job, launcher.ray_address)
        return local.run(job)


def plan(config: RunConfig) -> PlanReport:
    """Tokenize and plan, with no GPU and no weights. A run with these settings uses the plan.

    Raises HsdumpError if the plan, which is written, loses much of an input.
    """
    settings = split(PlanSettings, given_values(config))
    # `vllm_flags` spells each flag in full, so `remember_command` can find and drop the secrets.
    flags = without_flag(config.vllm_flags, "--model")
    made = plan_with_known_weights(settings)
    remember_command(made, given_values(config) | {"vllm_args": flags})
    require_small_losses(made, config.dismiss)
    return report_plan(made.root, settings.model)


def submit(config: SubmitConfig, *, dry_run: bool = False) -> Submission:
    """Submit what is pending. A dry run does all but call sbatch, so its script can be used."""
    if config.regenerate:
        raise UsageError("--regenerate needs a single process: run `generate` first, then submit")
    if config.base_url or config.launcher != "local":
        raise UsageError("each task starts its own engines: drop --base-url and --launcher")
    if config.metrics_port:
        log("Tasks serve no metrics. `hsdump status --metrics-port` serves those of the whole job.")
    job = split(Job, given_values(config))
    return slurm.submit_job(job, config.part(SlurmOptions), dry_run=dry_run)
