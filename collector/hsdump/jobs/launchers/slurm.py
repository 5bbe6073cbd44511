"""`hsdump submit`: plan once, divide the pending units among tasks, and submit a job array."""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from hsdump.common.commit import commit_bytes, make_folder, storage_errors
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.terminal import log
from hsdump.engines.options import EngineSettings
from hsdump.engines.vllm.flags import flag_value
from hsdump.engines.vllm.options import ServerOptions
from hsdump.jobs.activity import live_workers
from hsdump.jobs.generate.generate import GenerateStage
from hsdump.jobs.job import Job, dump_stage, plan_job
from hsdump.jobs.launchers.options import SlurmOptions
from hsdump.jobs.launchers.slurm_script import after_flags, batch_script, chain_script
from hsdump.jobs.regenerate import open_regeneration, portable_job
from hsdump.jobs.stage import Stage
from hsdump.store.dump.names import LOGS, SUBMISSIONS
from hsdump.store.dump.status import Status, status

SBATCH_SECONDS, SCONTROL_SECONDS = 300, 20


@dataclass(frozen=True)
class Submission:
    status: Status  # of the dump, before any task has run
    num_tasks: int = 0  # fewer than --tasks when fewer units are pending
    script: str = ""
    job_id: str | None = None  # None in a dry run, and when there is nothing to do
    regenerating: "Submission | None" = None  # the array that this one waits for


def submit_job(job: Job, options: SlurmOptions, *, dry_run: bool) -> Submission:
    _refuse_secrets(job.worker.engines.servers.vllm_flags)
    if options.nodes_per_task > 1:
        _check_nodes(job.worker.engines, options.nodes_per_task)
    stage: Stage | None = open_regeneration(job) if job.rewrite.regenerate else None
    if stage and not stage.units:
        stage.salvage()
    if not stage or not stage.units:
        stage = dump_stage(job, plan_job(job))
        if not stage.units:
            stage.salvage()  # the last task may have been killed before it could
    before = status(job.root)
    if not stage.units or (job.planning.rows.strict and before.invalid):
        return Submission(before)
    if workers := live_workers(job.root):
        log(f"warning: {workers[0].name} is at work on this dump; some units may be computed twice")

    num_tasks = min(options.tasks, len(stage.units))
    shares = [stage.units[task::num_tasks] for task in range(num_tasks)]
    document = stage.portable() | {"stage": stage.progress.stage, "units": shares}
    if not isinstance(stage, GenerateStage):
        script = _array(job, options, stage.servers, document, num_tasks)
        return Submission(before, num_tasks, script, None if dry_run else _sbatch(script))
    # The dump's units are not known yet, so each of its tasks takes a share by their numbers.
    then = {"job": portable_job(job)}
    first = _array(job, options, stage.servers, document | then, num_tasks)
    servers = job.dump_worker.engines.servers
    second = _array(job, options, servers, then | {"num_shares": options.tasks}, options.tasks)
    first_id = None if dry_run else _sbatch(first)
    second_id = first_id and _sbatch(second, *after_flags(first_id))
    regenerating = Submission(before, num_tasks, first, first_id)
    return Submission(before, options.tasks, chain_script(first, second), second_id, regenerating)


def _array(
    job: Job, options: SlurmOptions, servers: ServerOptions, work: dict[str, Any], num_tasks: int
) -> str:
    """Save an array's job file, and return its script."""
    _check_array_size(num_tasks)
    document = json.dumps(work | {"nodes": options.nodes_per_task}).encode()
    # The name is a hash of the content, so an array that is still queued keeps its own file.
    root = job.root.absolute()
    job_file = root / SUBMISSIONS / f"{xxhash.xxh3_64_hexdigest(document)}.json"
    commit_bytes(root, job_file, document, replace=True)
    with storage_errors(root / LOGS):
        make_folder(root / LOGS)
    flags, grace = across_nodes(servers, options.nodes_per_task).vllm_flags, job.worker.driver.grace
    return batch_script(options, flags, grace, job_file, num_tasks, root / LOGS)


def _refuse_secrets(vllm_args: Sequence[str]) -> None:
    for name in ("--api-key", "--hf-token"):
        if flag_value(vllm_args, name) is not None:
            raise UsageError(
                f"vLLM's {name} would be stored in the dump: drop it. The tasks' servers listen "
                "on private sockets, and take $HF_TOKEN from the environment"
            )


def _check_nodes(engines: EngineSettings, num_nodes: int) -> None:
    flags = engines.servers.vllm_flags
    if flag_value(flags, "--nnodes") not in (None, str(num_nodes)):
        raise UsageError("vLLM's --nnodes follows from --nodes-per-task: give only that")
    if engines.choice.engine == "transformers":
        raise UsageError("--nodes-per-task needs --engine vllm")
    if engines.servers.base_url or (engines.choice.num_engines or 1) > 1:
        raise UsageError("--nodes-per-task starts one engine: drop --base-url and --num-engines")
    for name in ("--node-rank", "--master-addr", "--data-parallel-size-local"):
        if flag_value(flags, name) is not None:
            raise UsageError(f"leave out vLLM's {name}: --nodes-per-task places the nodes")


def across_nodes(servers: ServerOptions, num_nodes: int) -> ServerOptions:
    """Return the settings of one engine that spans this many nodes."""
    flags = ["--nnodes", str(num_nodes), *servers.vllm_flags]
    return servers.model_copy(update={"vllm_args": flags}) if num_nodes > 1 else servers


def _check_array_size(num_tasks: int) -> None:
    """Refuse too large an array here, as sbatch says only "Invalid job array specification"."""
    try:
        shown = subprocess.run(
            ["scontrol", "show", "config"], capture_output=True, timeout=SCONTROL_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return  # a dry run needs no cluster
    for name, limit in re.findall(rb"(MaxArraySize|max_array_tasks) *= *(\d+)", shown):
        if num_tasks > int(limit):
            raise UsageError(
                f"this cluster's arrays have at most {int(limit):,} tasks ({name.decode()}): "
                "lower --tasks. Each task then takes more units"
            )


def _sbatch(script: str, *flags: str) -> str:
    """Submit the script and return the job's id."""
    try:
        reply = subprocess.run(
            ["sbatch", "--parsable", *flags],
            input=os.fsencode(script),
            capture_output=True,
            timeout=SBATCH_SECONDS,
        )
    except FileNotFoundError:
        raise UsageError("sbatch is not on the PATH: submit from a Slurm login node") from None
    except subprocess.TimeoutExpired:
        raise HsdumpError(
            f"sbatch did not answer in {SBATCH_SECONDS} s: look at `squeue` before you submit again"
        ) from None
    remarks = reply.stderr.decode(errors="replace").strip()
    if reply.returncode:
        raise UsageError(f"Slurm refused the job; --dry-run shows its script.\n{remarks}")
    if remarks:
        log(remarks)
    return reply.stdout.decode(errors="replace").strip().partition(";")[0]
