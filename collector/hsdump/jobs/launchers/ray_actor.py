"""The Ray actor: a worker that dumps each batch of units that Ray Data hands it."""

import asyncio
import concurrent.futures
import contextlib
import signal
import threading
import weakref
from typing import Any

from hsdump.common.errors import HsdumpError
from hsdump.jobs.activity import DumpProgress
from hsdump.jobs.launchers.base import receive_settings
from hsdump.jobs.worker import Worker, require_same_plan

CLOSE_SECONDS = 20
EXIT_SECONDS = 10
STOP_POLL_SECONDS = 0.5


def _close(stack: contextlib.AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    """Stop the actor's server. If the actor is killed, the server's guard process does so."""
    closing = asyncio.run_coroutine_threadsafe(stack.aclose(), loop)
    concurrent.futures.wait([closing], CLOSE_SECONDS)
    # Ray 2.61 can deadlock in its own teardown, after it has stopped watching this process, which
    # would then hold its GPU for good. The signal kills it.
    signal.alarm(EXIT_SECONDS)


class DumpActor:
    def __init__(
        self,
        settings: dict[str, Any],
        only: list[int] | None,
        plan_identity: str,
        stop_requests: Any,
    ) -> None:
        # One loop for all batches keeps the engine's connections. Its thread leaves signals to Ray.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._settings, self._progress = settings, DumpProgress(quiet=True)
        self._only, self._plan_identity = only, plan_identity
        self._stop_requests = stop_requests
        self._worker: Worker | None = None
        self._stack = contextlib.AsyncExitStack()
        # Not __del__: at exit that can run after the loop's thread has been frozen.
        weakref.finalize(self, _close, self._stack, self._loop)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Dump a batch and return its counts. Errors are returned too, to avoid a traceback."""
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
            require_same_plan(self._backlog.dump.root, self._plan_identity)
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
