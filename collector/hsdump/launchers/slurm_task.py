"""One task of a Slurm array: `python -m hsdump.cluster.task JOB_FILE TASK`."""

import json
from pathlib import Path

from hsdump.core.errors import HsdumpError
from hsdump.core.tasks import run_to_end
from hsdump.core.terminal import log
from hsdump.launchers.base import receive_settings
from hsdump.launchers.slurm_script import STOPPED_STATUS
from hsdump.running.job import conclude, report
from hsdump.running.progress import DumpProgress
from hsdump.running.worker import Worker


async def run_task(job_file: Path, task: int) -> int:
    """Dump the task's units, and return the exit status."""
    document = json.loads(job_file.read_bytes())
    settings, backlog = receive_settings(document["settings"])
    units = backlog.pending(document["units"][task])
    progress = DumpProgress(backlog.num_tokens(units))
    async with Worker(settings) as worker:
        stopped = await worker.dump(backlog, units, progress)
    result = conclude(backlog.dump, units, progress)
    status = report(result)
    return STOPPED_STATUS if stopped and not result.complete else status


def main(job_file: str, task: str) -> int:
    try:
        return run_to_end(run_task(Path(job_file), int(task)))
    except (HsdumpError, OSError) as error:
        log(f"error: {error}")
        return getattr(error, "exit_status", 1)
