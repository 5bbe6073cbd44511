"""One task of a Slurm array: `python -m hsdump.jobs.launchers.slurm_task JOB_FILE TASK`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from hsdump.common.errors import DamagedError, HsdumpError
from hsdump.common.options import split
from hsdump.common.outages import DEFAULT_TIMEOUT, Patience, is_outage, read_if_present
from hsdump.common.tasks import run_to_end
from hsdump.common.terminal import log
from hsdump.engines.vllm.nodes import Node, OtherNodeServer
from hsdump.jobs.activity import DUMP, REGENERATE
from hsdump.jobs.dump_stage import DumpStage
from hsdump.jobs.generate.generate import GenerateStage
from hsdump.jobs.job import Job, dump_stage, plan_job
from hsdump.jobs.launchers.launch import launch
from hsdump.jobs.launchers.slurm import across_nodes
from hsdump.jobs.launchers.slurm_script import STOPPED_STATUS
from hsdump.jobs.regenerate import is_regenerated, require_regenerated
from hsdump.jobs.stage import Stage
from hsdump.store.dump.names import WORKERS

STAGES: dict[str, type[Stage]] = {DUMP: DumpStage, REGENERATE: GenerateStage}


def run_task(job_file: Path, task: int, *, follows: bool = False) -> int:
    """Do the task's units and return the exit status.

    With `follows`, this is a further node of the task, which only runs its part of the engine.
    """
    data = Patience(DEFAULT_TIMEOUT).call(lambda: read_if_present(job_file))
    try:
        document = json.loads(data or b"")
        num_nodes = document["nodes"]
        share = document["units"][task] if "num_shares" not in document else None
        kind = STAGES[document.get("stage", DUMP)]
    except (ValueError, LookupError, TypeError):
        raise DamagedError(f"{job_file} is missing or damaged: submit again") from None
    if share is None:
        stage = _share_of_regenerated(document["job"], task, document["num_shares"])
    else:
        stage = kind.receive(document, () if follows else share)
    stage.servers = across_nodes(stage.servers, num_nodes)
    if follows:
        return run_to_end(_follow(stage))
    stopped = launch(stage, node=_node(stage, 0) if num_nodes > 1 else None)
    status = stage.report()
    if stopped:
        return status and STOPPED_STATUS
    if isinstance(stage, GenerateStage):  # plan once, or each task of the dump would, on its GPUs
        job = split(Job, document["job"])
        job.patience.call(lambda: is_regenerated(job.root) and plan_job(job))
    return status


def _share_of_regenerated(values: dict[str, Any], task: int, count: int) -> Stage:
    job = split(Job, values | {"num_shards": count, "shard_id_step": count, "shard_id_begin": task})
    job.patience.call(lambda: require_regenerated(job.root))
    return job.patience.call(lambda: dump_stage(job, plan_job(job)))


async def _follow(stage: Stage) -> int:
    (server,) = stage.own_servers(_node(stage, int(os.environ["SLURM_PROCID"]) + 1))
    assert isinstance(server, OtherNodeServer)
    async with server:
        await server.follow()
    return 0


def _node(stage: Stage, rank: int) -> Node:
    name = f"nodes-{os.environ['SLURM_JOB_ID']}-{os.getenv('SLURM_RESTART_COUNT', '0')}"
    return Node(rank, stage.root / WORKERS / name)


def main(job_file: str, task: str, role: str = "") -> int:
    try:
        return run_task(Path(job_file), int(task), follows=role == "follow")
    except (HsdumpError, OSError) as error:
        log(f"error: {error}")
        # After a requeue the mount may be back, or the task on another node.
        return STOPPED_STATUS if is_outage(error) else getattr(error, "exit_status", 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
