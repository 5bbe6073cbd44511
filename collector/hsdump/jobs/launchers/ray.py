"""`--launcher ray`: Ray Data hands batches of units to a pool of actors."""

import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from importlib import util
from typing import Any, NamedTuple
from unittest import mock

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.terminal import log
from hsdump.engines.vllm.topology import Topology
from hsdump.jobs.activity import StageProgress
from hsdump.jobs.launchers.options import CPUS_PER_GPU
from hsdump.jobs.launchers.ray_actor import StageActor
from hsdump.jobs.stage import Stage
from hsdump.jobs.stopping import Stop, handling_signals

BATCHES_PER_ACTOR = 2  # the remaining units are split this finely, so actors finish together
REPORT_SECONDS = 15  # after the grace time, for the actors to say what they did
# When Ray kills an actor it would kill the server's guard too, and orphan the engine's processes.
_ACTOR_ENVIRONMENT = {"RAY_kill_child_processes_on_worker_exit": "false"}


class PoolShape(NamedTuple):
    num_actors: int
    gpus: int  # of each
    cpus: int  # of each. Ray gives an actor as many threads, and vLLM keeps to that.


def run_on_actors(stage: Stage, address: str | None) -> bool:
    """Do the stage's units, and return whether a signal stopped that."""
    with (
        _connected(address),
        _relaying_signals(stage.driver.grace) as stop_requests,
        contextlib.closing(stage.progress),
        contextlib.closing(_run_actors(stage, stop_requests)) as results,
    ):
        _add_to_progress(results, stage.progress)
        return not stop_requests.empty()


def _add_to_progress(results: Iterable[dict[str, Any]], progress: StageProgress) -> None:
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
        progress.advance(int(result["position"]))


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


def _run_actors(stage: Stage, stop_requests: Any) -> Generator[dict[str, Any], None, None]:
    """Run the units on a pool of actors, and yield each batch's result."""
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    flags, num_units = stage.servers.vllm_flags, len(stage.units)
    num_actors, gpus, cpus = pool_shape(flags, nodes, stage.num_engines, num_units)
    log(f"Ray actors: {num_actors}, " + (f"with {gpus} GPU each." if gpus else "with no GPU."))
    stage.progress.num_gpus = num_actors * (gpus or 1)
    batches = [{"units": b} for b in split_batches(stage.units, num_actors, stage.batch_units)]
    dataset = ray.data.from_items(batches, override_num_blocks=len(batches))
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    # Ray restarts actors without end, so only this time-out stops a job that makes no progress.
    waits = stage.servers.startup_timeout + stage.servers.timeout * stage.batch_units.start
    context.execution_no_progress_timeout_s = waits * (stage.driver.max_restarts + 1)
    # As an argument, since Ray logs an actor's `runtime_env`.
    secrets = {name: os.environ[name] for name in os.environ.keys() & {"HF_TOKEN"}}
    dataset = dataset.map(
        StageActor,
        fn_constructor_args=[type(stage), stage.portable(), secrets, stop_requests],
        compute=ray.data.ActorPoolStrategy(size=num_actors, max_tasks_in_flight_per_actor=1),
        num_gpus=gpus or None,
        num_cpus=cpus,
        runtime_env={"env_vars": _ACTOR_ENVIRONMENT},
    )
    try:
        for block in dataset.iter_batches(batch_size=None, prefetch_batches=0, batch_format=None):
            yield from block.to_pylist()
    except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
        raise HsdumpError(f"Ray gave up; the same command carries on from here. {error}") from None


def pool_shape(
    flags: Sequence[str], nodes: Sequence[Mapping[str, float]], wanted: int | None, num_units: int
) -> PoolShape:
    """`nodes` has each node's resources."""
    most_gpus = int(max(node.get("GPU", 0) for node in nodes))
    if not most_gpus:
        num_actors = min(wanted or 1, num_units)
        cpus = int(max(node.get("CPU", 0) for node in nodes)) // num_actors
        return PoolShape(num_actors, 0, max(min(cpus, CPUS_PER_GPU), 1))
    gpus = Topology.of(flags).gpus_per_node
    fitting = [(node, int(node["GPU"]) // gpus) for node in nodes if node.get("GPU", 0) >= gpus]
    if not fitting:
        raise UsageError(
            f"an engine needs {gpus} GPUs on one node; "
            f"the largest in the Ray cluster has {most_gpus}"
        )
    cpus = min(CPUS_PER_GPU * gpus, *(int(node.get("CPU", 0)) // room for node, room in fitting))
    return PoolShape(min(wanted or sum(room for _, room in fitting), num_units), gpus, cpus)


def split_batches(units: Sequence[int], num_actors: int, sizes: range) -> Iterator[list[int]]:
    """Split the units into batches that get smaller towards the end."""
    start, least = 0, min(sizes.start, max(len(units) // num_actors, 1))
    while start < len(units):
        left = len(units) - start
        size = min(max(left // (num_actors * BATCHES_PER_ACTOR), least), sizes[-1])
        yield list(units[start : start + size])
        start += size
