"""One task of a Slurm array: `python -m hsdump.cluster.task JOB_FILE TASK`."""

import json
from pathlib import Path

from hsdump.core.errors import DamagedError, HsdumpError
from hsdump.core.tasks import run_to_end
from hsdump.core.terminal import log
from hsdump.dump.audit import audit
from hsdump.launchers.base import receive_settings
from hsdump.launchers.slurm_script import STOPPED_STATUS
from hsdump.running.job import conclude, finishing_on_error, report
from hsdump.running.progress import DumpProgress
from hsdump.running.worker import Worker, require_same_plan


async def run_task(job_file: Path, task: int) -> int:
    """Dump the task's units, and return the exit status."""
    try:
        document = json.loads(job_file.read_bytes())
        values, share = document["settings"], document["units"][task]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise DamagedError(f"{job_file} is missing or damaged: submit again") from None
    settings, backlog = receive_settings(values, document.get("only"))
    require_same_plan(backlog.dump.root, document.get("plan", backlog.identity))
    audit(backlog.dump, share)  # the task may have waited for days
    units = backlog.pending(share)
    progress = DumpProgress(backlog.num_tokens(units))
    async with Worker(settings) as worker:
        with finishing_on_error(backlog.dump):
            stopped = await worker.dump(backlog, units, progress)
    result = conclude(backlog, units, progress)
    status = report(result)
    return STOPPED_STATUS if stopped and not result.complete else status


def main(job_file: str, task: str) -> int:
    try:
        return run_to_end(run_task(Path(job_file), int(task)))
    except (HsdumpError, OSError) as error:
        log(f"error: {error}")
        return getattr(error, "exit_status", 1)
