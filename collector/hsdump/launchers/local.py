"""`hsdump run` on this machine: the worker is this process."""

from hsdump.core.tasks import run_to_end
from hsdump.running.job import Job, RunResult, conclude, plan_work, require_space
from hsdump.running.progress import DumpProgress
from hsdump.running.regenerate import regenerate
from hsdump.running.worker import Worker


def run(job: Job) -> RunResult:
    return run_to_end(_run(job))


async def _run(job: Job) -> RunResult:
    async with Worker(job.worker) as worker:
        if job.rewrite.regenerate:
            job = await regenerate(job, await worker.open_servers(generates=True))
        backlog, units = plan_work(job)
        require_space(job, backlog, units)
        progress = DumpProgress(backlog.num_tokens(units))
        await worker.dump(backlog, units, progress)
    return conclude(backlog.dump, units, progress)
