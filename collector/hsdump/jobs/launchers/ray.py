"""`hsdump run --launcher ray`: Ray Data hands batches of units to a pool of actors."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from importlib import util
from typing import Any

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.terminal import log
from hsdump.engines.options import EngineSettings
from hsdump.engines.vllm.vllm_command import gpus_per_engine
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
from hsdump.jobs.launchers.base import portable_settings, receive_settings
from hsdump.jobs.stopping import Stop, handling_signals
from hsdump.jobs.work import Backlog
from hsdump.jobs.worker import Worker, WorkerSettings, require_same_plan

CLOSE_SECONDS = 20
EXIT_SECONDS = 10
STOP_POLL_SECONDS = 0.5


def _close(stack: contextlib.AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    """Stop the server in good order. If the actor is killed instead, its guard does that."""
    closing = asyncio.run_coroutine_threadsafe(stack.aclose(), loop)
    concurrent.futures.wait([closing], CLOSE_SECONDS)
    # Ray 2.61 can deadlock in its own teardown, after it has stopped watching this process, which
    # would then hold its GPU for good. The signal kills it.
    signal.alarm(EXIT_SECONDS)


class DumpActor:
    def __init__(
        self, settings: dict[str, Any], only: list[int] | None, plan: str, stop_requests: Any
    ) -> None:
        # A loop that lasts as long as the engine's connections, and leaves signals to Ray.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._settings, self._progress = settings, DumpProgress(quiet=True)
        self._only, self._plan, self._stop_requests = only, plan, stop_requests
        self._worker: Worker | None = None
        self._stack = contextlib.AsyncExitStack()
        # Not __del__: at exit that can run after the loop's thread has been frozen.
        weakref.finalize(self, _close, self._stack, self._loop)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return what the batch added. A fault is returned too: Ray would print a traceback."""
        progress, message, exit_status = self._progress, "", 0
        before = {name: getattr(progress, name) for name in progress.TOTALS}
        try:
            self._dump([int(unit) for unit in batch["units"]])
        except (HsdumpError, OSError) as error:
            message, exit_status = str(error), getattr(error, "exit_status", 1)
        added = {name: getattr(progress, name) - count for name, count in before.items()}
        return added | {"seconds": progress.seconds, "error": message, "exit_status": exit_status}

    def _dump(self, units: list[int]) -> None:
        if self._worker is None:  # not in __init__, where Ray would retry a fault without end
            settings, self._backlog = receive_settings(self._settings, self._only)
            require_same_plan(self._backlog.dump.root, self._plan)
            self._worker = Worker(settings)
            self._stack.push_async_exit(self._worker)
        if self._worker.stop.requested or not self._stop_requests.empty():
            return
        dumping = self._worker.dump(self._backlog, units, self._progress)
        future = asyncio.run_coroutine_threadsafe(dumping, self._loop)
        while not concurrent.futures.wait([future], STOP_POLL_SECONDS).done:
            if not self._worker.stop.requested and not self._stop_requests.empty():
                self._worker.stop.request(quiet=True)
        future.result()


MAX_BATCH_UNITS = 32  # an engine runs dry at the end of each batch, so they are large
BATCHES_PER_ACTOR = 2  # the remaining units are cut into this many, so that actors end together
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
            contextlib.closing(_outcomes(job.worker, backlog, units, stop_requests)) as outcomes,
        ):
            _tally(outcomes, progress)
    return conclude(backlog, units, progress)


def _tally(outcomes: Iterable[dict[str, Any]], progress: DumpProgress) -> None:
    first_order_at = math.inf
    for outcome in outcomes:
        if status := outcome["exit_status"]:
            raise (UsageError if status == UsageError.exit_status else HsdumpError)(
                outcome["error"]
            )
        for name in progress.TOTALS:
            setattr(progress, name, getattr(progress, name) + int(outcome[name]))
        first_order_at = min(first_order_at, time.monotonic() - outcome["seconds"])
        progress.seconds = time.monotonic() - first_order_at
        progress.start()
        progress.advance(int(outcome["tokens"]))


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


@contextlib.contextmanager
def _relaying_signals(grace: float) -> Iterator[Any]:
    """Yield a queue that gets an item at the first signal. The actors watch it."""
    import ray
    from ray.util.queue import Queue
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # On the driver's node, since any other may be pre-empted.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    requests = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    done, first = threading.Event(), threading.Lock()

    def relay() -> None:
        Stop(grace).request()
        requests.put_nowait(True)
        if not done.wait(grace + REPORT_SECONDS):  # as when actors still wait for a node
            os.kill(os.getpid(), signal.SIGINT)

    def handle(number: int, _: object) -> None:
        if first.acquire(blocking=False):
            threading.Thread(target=relay, daemon=True).start()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    try:
        with handling_signals(handle):
            yield requests
    finally:
        done.set()
        requests.shutdown(force=True)


def _outcomes(
    settings: WorkerSettings, backlog: Backlog, units: Sequence[int], stop_requests: Any
) -> Generator[dict[str, Any], None, None]:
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
    """The number of actors, and the GPUs of each."""
    gpus = gpus_per_engine(engines.servers.vllm_flags) if any(gpus_by_node) else 0
    room = sum(count // gpus for count in gpus_by_node) if gpus else 1
    if not room:
        raise UsageError(
            f"--tensor-parallel-size {gpus} needs that many GPUs on one node; "
            f"the largest in the Ray cluster has {max(gpus_by_node)}"
        )
    return min(engines.choice.num_engines or room, num_units), gpus


def split_batches(units: Sequence[int], num_actors: int) -> Iterator[list[int]]:
    """Batches that shrink towards the end."""
    start = 0
    while left := len(units) - start:
        size = min(max(left // (num_actors * BATCHES_PER_ACTOR), 1), MAX_BATCH_UNITS)
        yield list(units[start : start + size])
        start += size
