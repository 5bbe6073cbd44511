"""The main job: plan, start the engines, dump what is missing, stop them, and account for it."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hsdump.capture.channel import ServerInfo
from hsdump.config import RunConfig
from hsdump.core.errors import UsageError
from hsdump.core.tasks import interruptible, run_all, run_to_end
from hsdump.dump.folder import Dump, Failure, Survey
from hsdump.dump.plan import Plan
from hsdump.dump.space import check_space
from hsdump.dump.status import Status, status
from hsdump.engines.selection import Served, make_engines, open_servers, uses_vllm
from hsdump.engines.vllm_engine import VllmEngine
from hsdump.files.commit import remove_dead_temps
from hsdump.planning.planner import make_plan
from hsdump.running.activity import reporting
from hsdump.running.driver import Driver
from hsdump.running.metrics import serving_metrics
from hsdump.running.progress import Progress
from hsdump.running.watching import Monitor
from hsdump.running.work import DumpUnit
from hsdump.trainers.finish import finish_dump


@dataclass(frozen=True)
class RunResult:
    status: Status  # of the whole dump
    complete: bool  # every conversation of this process's share is dumped
    conversations: int  # these four count what this run committed
    tokens: int
    computed_tokens: int
    bytes: int
    seconds: float  # from the first request to the last commit
    advice: str  # how to read the dump, or the trainer's flags for it


def run(config: RunConfig) -> RunResult:
    """Dump what is missing. Raises HsdumpError if the run cannot go on; nothing is lost by that."""
    with serving_metrics(Monitor(config.output_dir), config):
        return run_to_end(_run(config))


async def _run(config: RunConfig) -> RunResult:
    async with contextlib.AsyncExitStack() as stack:
        served: list[Served] = []
        if config.regenerate:
            served = await stack.enter_async_context(open_servers(config))
            config = await _regenerate(config, served)
        with interruptible():
            plan = make_plan(config)
        dump = Dump(config.output_dir)
        units = pending_units(config, plan, dump.survey())
        progress = Progress(None)
        if units:
            check_space(config, plan, units)
        if units and config.launcher == "ray":
            from hsdump.launchers.ray_job import dump_on_ray

            with interruptible():
                progress = dump_on_ray(config, dump, plan, units)
        elif units:
            if not served and uses_vllm(config):
                served = await stack.enter_async_context(open_servers(config))
            progress = await dump_units(config, dump, plan, units, served)
    return conclude(dump, units, progress)


async def _regenerate(config: RunConfig, served: list[Served]) -> RunConfig:
    from hsdump.generation.regenerate import dump_config, is_complete, regenerate

    servers = [server for server, _ in served]
    if not is_complete(config):
        # The probe finds a server that could not dump before hours go into generating.
        await run_all(VllmEngine(*pair, _runs_every_block).start() for pair in served)
    await regenerate(config, servers)
    return dump_config(config)


def _runs_every_block(info: ServerInfo) -> None:
    if info.skips_blocks:
        raise UsageError("--regenerate needs a server that was started without --no-final-state")


def pending_units(config: RunConfig, plan: Plan, survey: Survey) -> list[int]:
    """This process's share of the units that are not complete, untried ones first.

    Shares go by unit number, so workers agree on them whenever they start.
    """
    wanted = _trial_units(plan, config.limit) if config.limit else range(len(plan.units))
    share = (unit for unit in wanted if unit % config.num_shards in config.shard_ids)
    tried = {failure.unit for failure in survey.failures.values()}
    return sorted((unit for unit in share if not survey.is_complete(unit)), key=tried.__contains__)


def _trial_units(plan: Plan, limit: int) -> list[int]:
    """Far more than --limit may be planned: take the first units, and what a trial has added."""
    leading = np.searchsorted(np.cumsum(plan.units.num_conversations), limit) + 1
    last = plan.parts[-1]
    added = last.first_unit if (last.input.limit or math.inf) <= limit else math.inf
    return [unit for unit in range(len(plan.units)) if unit < leading or unit >= added]


async def dump_units(
    config: RunConfig, dump: Dump, plan: Plan, units: Sequence[int], served: list[Served]
) -> Progress:
    """Dump these units on the servers, or without any on the embedded engine."""
    remove_dead_temps(dump.root)
    progress = Progress(int(plan.units.num_tokens[list(units)].sum()))
    engines = make_engines(config, dump.settings, served)
    driver = Driver(engines, config, progress, lambda record: record.claim(dump.root))
    try:
        with reporting(dump.root, progress):
            await driver.drive(as_work(dump, plan, units, dump.survey()))
    finally:
        progress.close()
    progress.stopped = driver.stop.requested
    return progress


def as_work(dump: Dump, plan: Plan, units: Sequence[int], survey: Survey) -> Iterator[DumpUnit]:
    failures: dict[int, dict[int, Failure]] = defaultdict(dict)
    for index, failure in survey.failures.items():
        failures[failure.unit][index] = failure
    return (DumpUnit(dump, plan, unit, failures.get(unit, {})) for unit in units)


def conclude(dump: Dump, units: Sequence[int], progress: Progress) -> RunResult:
    remove_dead_temps(dump.root)  # now also those of the servers that were just stopped
    survey = dump.survey()
    advice = finish_dump(dump.root) if survey.committed else ""
    return RunResult(
        status=status(dump.root),
        complete=all(map(survey.is_complete, units)),
        conversations=progress.conversations,
        tokens=progress.tokens,
        computed_tokens=progress.computed_tokens,
        bytes=progress.bytes,
        seconds=progress.seconds,
        advice=advice,
    )
