"""One task of a Slurm array: `python -m hsdump.cluster.task JOB_FILE TASK`."""

import contextlib
import json
import sys
from pathlib import Path

from hsdump.cli.run import report
from hsdump.config import RunConfig
from hsdump.core.errors import HsdumpError
from hsdump.core.tasks import run_to_end
from hsdump.core.terminal import log
from hsdump.dump.plan import Plan
from hsdump.engines.selection import open_servers, uses_vllm
from hsdump.launchers.base import open_dump
from hsdump.launchers.slurm_script import STOPPED_STATUS
from hsdump.running.job import conclude, dump_units, pending_units
from hsdump.running.progress import Progress


async def run_task(job_file: Path, task: int) -> int:
    """Dump the task's units, and return the exit status."""
    job = json.loads(job_file.read_bytes())
    config, share = RunConfig(**job["settings"]), set(job["units"][task])
    dump = open_dump(config)
    plan, progress = Plan(dump.root), Progress(None)
    if units := [unit for unit in pending_units(config, plan, dump.survey()) if unit in share]:
        async with contextlib.AsyncExitStack() as stack:
            vllm = uses_vllm(config)
            served = await stack.enter_async_context(open_servers(config)) if vllm else []
            progress = await dump_units(config, dump, plan, units, served)
    result = conclude(dump, units, progress)
    status = report(config, result)
    return STOPPED_STATUS if progress.stopped and not result.complete else status


def main(job_file: str, task: str) -> int:
    try:
        return run_to_end(run_task(Path(job_file), int(task)))
    except (HsdumpError, OSError) as error:
        log(f"error: {error}")
        return getattr(error, "exit_status", 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
