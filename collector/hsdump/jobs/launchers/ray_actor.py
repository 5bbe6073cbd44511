"""The Ray actor: a worker that does each batch of units that Ray Data hands it."""

import asyncio
import concurrent.futures
import contextlib
import os
import signal
import threading
import weakref
from typing import Any

from hsdump.common.errors import HsdumpError
from hsdump.jobs.stage import Stage, Worker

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


class StageActor:
    def __init__(
        self,
        kind: type[Stage],
        document: dict[str, Any],
        environment: dict[str, str],
        stop_requests: Any,
    ) -> None:
        os.environ.update(environment)
        # One loop for all batches keeps the engine's connections. Its thread leaves signals to Ray.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._kind, self._document, self._stop_requests = kind, document, stop_requests
        self._worker: Worker | None = None
        self._stack = contextlib.AsyncExitStack()
        # Not __del__: at exit that can run after the loop's thread has been frozen.
        weakref.finalize(self, _close, self._stack, self._loop)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Do a batch and return its counts. Errors are returned too, to avoid a traceback."""
        try:
            counts = self._run([int(unit) for unit in batch["units"]])
        except (HsdumpError, OSError) as error:
            return {"error": str(error), "exit_status": getattr(error, "exit_status", 1)}
        return counts | {"error": "", "exit_status": 0}

    def _run(self, units: list[int]) -> dict[str, float]:
        if self._worker is None:  # not in __init__, where Ray would retry a fault without end
            self._document["settings"]["num_engines"] = 1
            stage = self._kind.receive(self._document, ())
            self._worker, self._progress = Worker(stage), stage.progress
            self._progress.hide()
            self._stack.push_async_exit(self._worker)
        worker, progress = self._worker, self._progress
        before = {name: getattr(progress, name) for name in (*progress.TOTALS, "position")}
        if not worker.stop.requested and self._stop_requests.empty():
            future = asyncio.run_coroutine_threadsafe(worker.run(units), self._loop)
            while not concurrent.futures.wait([future], STOP_POLL_SECONDS).done:
                if not worker.stop.requested and not self._stop_requests.empty():
                    worker.stop.request(quiet=True)
            future.result()
        added = {name: getattr(progress, name) - count for name, count in before.items()}
        return added | {"seconds": progress.seconds}
