"""`hsdump run --launcher ray`: Ray Data hands batches of units to a pool of actors."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from importlib import util
from typing import Any

from hsdump.config import RunConfig
from hsdump.core.errors import HsdumpError, UsageError
from hsdump.core.terminal import log
from hsdump.dump.folder import Dump
from hsdump.dump.plan import Plan
from hsdump.launchers.base import worker_settings
from hsdump.launchers.ray_actor import COUNTS, DumpActor
from hsdump.running.progress import Progress
from hsdump.servers.vllm_command import gpus_per_engine

MAX_BATCH_UNITS = 32  # an engine drains once per batch
BATCHES_PER_ACTOR = 2  # of what is left, so that the actors end together
# When Ray kills an actor it would kill the server's guard too, and orphan the engine's processes.
_ACTOR_ENVIRONMENT = {"RAY_kill_child_processes_on_worker_exit": "false"}


def dump_on_ray(config: RunConfig, dump: Dump, plan: Plan, units: Sequence[int]) -> Progress:
    progress = Progress(int(plan.units.num_tokens[list(units)].sum()))
    first_order_at = float("inf")
    with _connected(config.ray_address), contextlib.closing(progress):
        for outcome in _outcomes(config, worker_settings(config, dump), units):
            if outcome["exit_status"]:
                kind = (
                    UsageError if outcome["exit_status"] == UsageError.exit_status else HsdumpError
                )
                raise kind(outcome["error"])
            for name in COUNTS:
                setattr(progress, name, getattr(progress, name) + int(outcome[name]))
            first_order_at = min(first_order_at, time.monotonic() - outcome["seconds"])
            progress.seconds = time.monotonic() - first_order_at
            progress.start()
            progress.advance(int(outcome["tokens"]))
    return progress


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[None]:
    if not util.find_spec("ray"):
        raise UsageError("Ray is not installed: install hsdump[ray]")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints actors' output
        if not ray.is_initialized():  # else it is the caller's, and stays
            try:
                ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
            except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise HsdumpError(f"cannot reach Ray; check --ray-address: {error}") from None
            stack.callback(ray.shutdown)
        yield


def _outcomes(
    config: RunConfig, settings: dict[str, Any], units: Sequence[int]
) -> Iterator[dict[str, Any]]:
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError

    nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    num_actors, gpus = pool_shape(config, nodes, len(units))
    log(f"Ray actors: {num_actors}, " + (f"with {gpus} GPU each." if gpus else "with no GPU."))
    batches = [{"units": batch} for batch in split(units, num_actors)]
    dataset = ray.data.from_items(batches, override_num_blocks=len(batches))
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    # Ray restarts actors without end, so this is what bounds a job that cannot get on.
    waits = config.startup_timeout + config.timeout
    context.execution_no_progress_timeout_s = waits * (config.max_restarts + 1)
    dataset = dataset.map(
        DumpActor,
        fn_constructor_args=[settings | {"num_engines": 1}],
        compute=ray.data.ActorPoolStrategy(size=num_actors, max_tasks_in_flight_per_actor=1),
        num_gpus=gpus or None,
        runtime_env={"env_vars": _ACTOR_ENVIRONMENT},
    )
    try:
        for block in dataset.iter_batches(batch_size=None, prefetch_batches=0, batch_format=None):
            yield from block.to_pylist()
    except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
        raise HsdumpError(f"Ray gave up; the same command carries on from here. {error}") from None


def pool_shape(config: RunConfig, gpus_by_node: Sequence[int], num_units: int) -> tuple[int, int]:
    """The number of actors, and the GPUs of each."""
    gpus = gpus_per_engine(config.vllm_args) if any(gpus_by_node) else 0
    room = sum(count // gpus for count in gpus_by_node) if gpus else 1
    if not room:
        raise UsageError(
            f"--tensor-parallel-size {gpus} needs that many GPUs on one node; "
            f"the largest in the Ray cluster has {max(gpus_by_node)}"
        )
    return min(config.num_engines or room, num_units), gpus


def split(units: Sequence[int], num_actors: int) -> Iterator[list[int]]:
    """Batches that shrink towards the end."""
    start = 0
    while left := len(units) - start:
        size = min(max(left // (num_actors * BATCHES_PER_ACTOR), 1), MAX_BATCH_UNITS)
        yield list(units[start : start + size])
        start += size
