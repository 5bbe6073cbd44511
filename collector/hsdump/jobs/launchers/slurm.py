"""`hsdump submit`: plan once, divide the pending units among tasks, and submit a job array."""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

import xxhash

from hsdump.common.commit import commit_bytes, make_folder, storage_errors
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.terminal import log
from hsdump.engines.options import EngineSettings
from hsdump.engines.vllm.flags import flag_value
from hsdump.jobs.activity import live_workers
from hsdump.jobs.job import Job, find_work, plan_job, require_space
from hsdump.jobs.launchers.base import portable_settings
from hsdump.jobs.launchers.options import SlurmOptions
from hsdump.jobs.launchers.slurm_script import batch_script
from hsdump.jobs.worker import WorkerSettings
from hsdump.store.dump.names import LOGS, SUBMISSIONS
from hsdump.store.dump.status import Status, status
from hsdump.training.export.card import finish_dump

SBATCH_SECONDS, SCONTROL_SECONDS = 300, 20


@dataclass(frozen=True)
class Submission:
    status: Status  # of the dump, before any task has run
    num_tasks: int = 0  # fewer than --tasks when fewer units are pending
    script: str = ""
    job_id: str | None = None  # None in a dry run, and when there is nothing to do


def submit_job(job: Job, options: SlurmOptions, *, dry_run: bool) -> Submission:
    _refuse_secrets(job.worker.engines.servers.vllm_flags)
    task_settings = _across_nodes(job.worker, options.nodes_per_task)
    dump = plan_job(job)  # without --nnodes, so that a later `run` can reuse the stored command
    backlog, units = find_work(job, dump)
    before = status(job.root)
    if not units and backlog.survey.committed:
        finish_dump(dump.root)  # the last task may have been killed before it could
    if not units or (job.planning.rows.strict and before.invalid):
        return Submission(before)
    require_space(job, backlog, units)
    if workers := live_workers(dump.root):
        log(f"warning: {workers[0].name} is at work on this dump; some units may be computed twice")

    num_tasks = min(options.tasks, len(units))
    _check_array_size(num_tasks)
    shares = [units[task::num_tasks] for task in range(num_tasks)]
    document = json.dumps(
        {
            "settings": portable_settings(task_settings, dump),
            "units": shares,
            "nodes": options.nodes_per_task,
            "only": backlog.only,
            "plan": backlog.identity,
        }
    ).encode()
    # The name is a hash of the content, so an array that is still queued keeps its own file.
    job_file = dump.root / SUBMISSIONS / f"{xxhash.xxh3_64_hexdigest(document)}.json"
    commit_bytes(dump.root, job_file, document, replace=True)
    log_folder = dump.root / LOGS
    with storage_errors(log_folder):
        make_folder(log_folder)
    script = batch_script(options, task_settings, job_file, num_tasks, log_folder)
    return Submission(before, num_tasks, script, None if dry_run else _sbatch(script))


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


def _across_nodes(worker: WorkerSettings, num_nodes: int) -> WorkerSettings:
    """Return the settings of a worker whose one engine spans this many nodes."""
    if num_nodes == 1:
        return worker
    engines = worker.engines
    _check_nodes(engines, num_nodes)
    flags = ["--nnodes", str(num_nodes), *engines.servers.vllm_flags]
    servers = engines.servers.model_copy(update={"vllm_args": flags})
    return replace(worker, engines=replace(engines, servers=servers))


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


def _sbatch(script: str) -> str:
    """Submit the script and return the job's id."""
    try:
        reply = subprocess.run(
            ["sbatch", "--parsable"],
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
