"""`hsdump run --launcher ray`: Ray Data hands batches of units to a pool of actors."""

import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from importlib import util
from typing import Any
from unittest import mock

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.terminal import log
from hsdump.engines.options import EngineSettings
from hsdump.engines.vllm.command import gpus_per_engine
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
from hsdump.jobs.launchers.base import portable_settings
from hsdump.jobs.launchers.ray_actor import DumpActor
from hsdump.jobs.stopping import Stop, handling_signals
from hsdump.jobs.work import Backlog
from hsdump.jobs.worker import WorkerSettings

MAX_BATCH_UNITS = 32  # large, because an engine idles at the end of each batch
BATCHES_PER_ACTOR = 2  # the remaining units are split this finely, so actors finish together
REPORT_SECONDS = 15  # after the grace time, for the actors to say what they did
# When Ray kills an actor it would kill the server's guard too, and orphan the engine's processes.
_ACTOR_ENVIRONMENT = {"RAY_kill_child_processes_on_worker_exit": "false"}


def run(job: Job, address: str | None) -> RunResult:
    backlog, units = find_work(job, plan_job(job))
    require_space(job, backlog, units)
    progress = DumpProgress(backlog.num_tokens(units))
    if units:
        with (
            finishing_on_error(backlog.dump),
            _connected(address),
            _relaying_signals(job.worker.driver.grace) as stop_requests,
            contextlib.closing(progress),
            contextlib.closing(_run_actors(job.worker, backlog, units, stop_requests)) as results,
        ):
            _add_to_progress(results, progress)
    return conclude(backlog, units, progress)


def _add_to_progress(results: Iterable[dict[str, Any]], progress: DumpProgress) -> None:
    first_order_at = math.inf
    for result in results:
        if result["exit_status"] == UsageError.exit_status:
            raise UsageError(result["error"])
        if result["exit_status"]:
            raise HsdumpError(result["error"])
        for name in progress.TOTALS:
            setattr(progress, name, getattr(progress, name) + int(result[name]))
        first_order_at = min(first_order_at, time.monotonic() - result["seconds"])
        progress.seconds = time.monotonic() - first_order_at
        progress.start()
        progress.advance(int(result["tokens"]))


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[None]:
    if not util.find_spec("ray"):
        raise UsageError("Ray is not installed: install hsdump[ray]")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints actors' output
        if not ray.is_initialized():  # a caller's own connection is left open
            try:
                stack.enter_context(_new_cluster_on_loopback(address))
                ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
            except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise HsdumpError(f"cannot reach Ray; check --ray-address: {error}") from None
            stack.callback(ray.shutdown)
        yield


@contextlib.contextmanager
def _new_cluster_on_loopback(address: str | None) -> Iterator[None]:
    """If `ray.init` is about to start a cluster, keep that cluster off the network.

    Ray listens on every interface unless its node's address is loopback, and `ray.init` replaces
    such an address. Only the switch that keeps Ray to one machine on macOS prevents that.
    """
    from ray._private import ray_constants, services

    with contextlib.ExitStack() as stack:
        if services.canonicalize_bootstrap_address(address) is None:
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        yield


@contextlib.contextmanager
def _relaying_signals(grace: float) -> Iterator[Any]:
    """Yield a queue that gets an item at the first signal. The actors watch it."""
    import ray
    from ray.util.queue import Queue
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # On the driver's node, since any other may be pre-empted.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    requests = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    done, first_signal = threading.Event(), threading.Lock()

    def relay() -> None:
        Stop(grace).request()  # only for its message
        requests.put_nowait(True)
        if not done.wait(grace + REPORT_SECONDS):  # as when actors still wait for a node
            os.kill(os.getpid(), signal.SIGINT)

    def handle(number: int, _: object) -> None:
        if first_signal.acquire(blocking=False):
            threading.Thread(target=relay, daemon=True).start()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    try:
        with handling_signals(handle):
            yield requests
    finally:
        done.set()
        requests.shutdown(force=True)


def _run_actors(
    settings: WorkerSettings, backlog: Backlog, units: Sequence[int], stop_requests: Any
) -> Generator[dict[str, Any], None, None]:
    """Run the units on a pool of actors, and yield each batch's result."""
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError

    nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    num_actors, gpus = pool_shape(settings.engines, nodes, len(units))
    log(f"Ray actors: {num_actors}, " + (f"with {gpus} GPU each." if gpus else "with no GPU."))
    batches = [{"units": batch} for batch in split_batches(units, num_actors)]
    dataset = ray.data.from_items(batches, override_num_blocks=len(batches))
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    # Ray restarts actors without end, so only this time-out stops a job that makes no progress.
    waits = settings.engines.servers.startup_timeout + settings.engines.servers.timeout
    context.execution_no_progress_timeout_s = waits * (settings.driver.max_restarts + 1)
    values = portable_settings(settings, backlog.dump) | {"num_engines": 1}
    dataset = dataset.map(
        DumpActor,
        fn_constructor_args=[values, backlog.only, backlog.identity, stop_requests],
        compute=ray.data.ActorPoolStrategy(size=num_actors, max_tasks_in_flight_per_actor=1),
        num_gpus=gpus or None,
        runtime_env={"env_vars": _ACTOR_ENVIRONMENT},
    )
    try:
        for block in dataset.iter_batches(batch_size=None, prefetch_batches=0, batch_format=None):
            yield from block.to_pylist()
    except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
        raise HsdumpError(f"Ray gave up; the same command carries on from here. {error}") from None


def pool_shape(
    engines: EngineSettings, gpus_by_node: Sequence[int], num_units: int
) -> tuple[int, int]:
    """Return the number of actors, and the number of GPUs that each gets."""
    gpus = gpus_per_engine(engines.servers.vllm_flags) if any(gpus_by_node) else 0
    room = sum(count // gpus for count in gpus_by_node) if gpus else 1
    if not room:
        raise UsageError(
            f"--tensor-parallel-size {gpus} needs that many GPUs on one node; "
            f"the largest in the Ray cluster has {max(gpus_by_node)}"
        )
    return min(engines.choice.num_engines or room, num_units), gpus


def split_batches(units: Sequence[int], num_actors: int) -> Iterator[list[int]]:
    """Split the units into batches that get smaller towards the end."""
    start = 0
    while start < len(units):
        left = len(units) - start
        size = min(max(left // (num_actors * BATCHES_PER_ACTOR), 1), MAX_BATCH_UNITS)
        yield list(units[start : start + size])
        start += size
