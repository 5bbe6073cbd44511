"""`hsdump run` on this machine: the worker is this process."""

from hsdump.common.tasks import run_to_end
from hsdump.jobs.activity import DumpProgress
from hsdump.jobs.job import (
    Job,
    RunResult,
    conclude,
    find_work,
    finishing_on_error,
    plan_job,
    require_space,
)
from hsdump.jobs.regenerate import regenerate
from hsdump.jobs.worker import Worker
from hsdump.prepare.plan.planner import check_folder


def run(job: Job) -> RunResult:
    return run_to_end(_run(job))


async def _run(job: Job) -> RunResult:
    async with Worker(job.worker) as worker:
        if job.rewrite.regenerate:
            check_folder(job.planning)
            job = await regenerate(job, await worker.open_servers(generates=True))
        dump = plan_job(job)
        await worker.restore_engine_record(dump)
        backlog, units = find_work(job, dump)
        require_space(job, backlog, units)
        progress = DumpProgress(backlog.num_tokens(units))
        with finishing_on_error(dump):
            await worker.dump(backlog, units, progress)
    return conclude(backlog, units, progress)
