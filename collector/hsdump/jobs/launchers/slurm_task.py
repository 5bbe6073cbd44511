"""One task of a Slurm array: `python -m hsdump.jobs.launchers.slurm_task JOB_FILE TASK`."""

import json
import os
import sys
from pathlib import Path

from hsdump.common.errors import DamagedError, HsdumpError
from hsdump.common.options import split
from hsdump.common.tasks import run_to_end
from hsdump.common.terminal import log
from hsdump.engines.selection import own_servers
from hsdump.engines.vllm.nodes import Node, OtherNodeServer
from hsdump.jobs.activity import DumpProgress
from hsdump.jobs.job import conclude, finishing_on_error, report
from hsdump.jobs.launchers.base import receive_settings
from hsdump.jobs.launchers.slurm_script import STOPPED_STATUS
from hsdump.jobs.worker import Worker, WorkerSettings, require_same_plan
from hsdump.store.dump.audit import audit
from hsdump.store.dump.names import LOGS, WORKERS
from hsdump.store.dump.plan import Plan


async def run_task(job_file: Path, task: int, *, follows: bool = False) -> int:
    """Dump the task's units and return the exit status.

    With `follows`, this is a further node of the task, which only runs its part of the engine.
    """
    try:
        document = json.loads(job_file.read_bytes())
        values, share = document["settings"], document["units"][task]
        only, plan_identity, num_nodes = document["only"], document["plan"], document["nodes"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise DamagedError(f"{job_file} is missing or damaged: submit again") from None
    if follows:
        return await _follow(split(WorkerSettings, values))
    settings, backlog = receive_settings(values, only)
    require_same_plan(backlog.dump.root, plan_identity)
    audit(backlog.dump, share, units_only=True)  # the task may have been queued for days
    units = backlog.pending(share)
    progress = DumpProgress(backlog.num_tokens(units))
    node = _node(settings, 0) if num_nodes > 1 else None
    async with Worker(settings, node) as worker:
        with finishing_on_error(backlog.dump):
            stopped = await worker.dump(backlog, units, progress)
    result = conclude(backlog, units, progress)
    status = report(result)
    return STOPPED_STATUS if stopped and not result.complete else status


async def _follow(settings: WorkerSettings) -> int:
    node = _node(settings, int(os.environ["SLURM_PROCID"]) + 1)
    logs = settings.output.output_dir / LOGS
    images = Plan(settings.output.output_dir).images
    (server,) = own_servers(settings.engines, logs, generates=False, images=images, node=node)
    assert isinstance(server, OtherNodeServer)
    async with server:
        await server.follow()
    return 0


def _node(settings: WorkerSettings, rank: int) -> Node:
    name = f"nodes-{os.environ['SLURM_JOB_ID']}-{os.getenv('SLURM_RESTART_COUNT', '0')}"
    return Node(rank, settings.output.output_dir / WORKERS / name)


def main(job_file: str, task: str, role: str = "") -> int:
    try:
        return run_to_end(run_task(Path(job_file), int(task), follows=role == "follow"))
    except (HsdumpError, OSError) as error:
        log(f"error: {error}")
        return getattr(error, "exit_status", 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
