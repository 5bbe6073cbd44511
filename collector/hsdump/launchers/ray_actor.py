"""A Ray actor: one engine, started once, and the driver over each batch of units."""

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref
from typing import Any

from hsdump.capture.order import Order
from hsdump.capture.receipt import Receipt
from hsdump.config import RunConfig
from hsdump.core.errors import HsdumpError
from hsdump.dump.engine_record import EngineRecord
from hsdump.dump.plan import Plan
from hsdump.engines.base import Advance, Engine
from hsdump.engines.selection import make_engines, open_servers, uses_vllm
from hsdump.files.commit import remove_dead_temps
from hsdump.launchers.base import open_dump
from hsdump.running.activity import reporting
from hsdump.running.driver import Driver
from hsdump.running.job import as_work
from hsdump.running.progress import Progress

CLOSE_SECONDS = 20
COUNTS = "conversations", "tokens", "computed_tokens", "bytes"


class _StartedOnce:
    """An engine that outlives its driver. If it dies between two, the next one restarts it."""

    def __init__(self, engine: Engine) -> None:
        self.name, self._engine = engine.name, engine
        self._record: EngineRecord | None = None

    async def start(self) -> EngineRecord:
        self._record = self._record or await self._engine.start()
        return self._record

    async def restart(self) -> EngineRecord:
        self._record = None
        self._record = await self._engine.restart()
        return self._record

    def wants_more(self) -> bool:
        return self._engine.wants_more()

    async def dump(self, order: Order, advance: Advance, careful: bool) -> Receipt:
        return await self._engine.dump(order, advance, careful)


def _close(stack: contextlib.AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    """Stop the server in good order. If the actor is killed instead, its guard steps in."""
    concurrent.futures.wait([asyncio.run_coroutine_threadsafe(stack.aclose(), loop)], CLOSE_SECONDS)


class DumpActor:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._stack = contextlib.AsyncExitStack()
        # A loop that lasts as long as the engine's connections, and leaves signals to Ray.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        # Not __del__: at exit that can run after the loop's thread has been frozen.
        weakref.finalize(self, _close, self._stack, self._loop)
        self._config = RunConfig(**settings)
        self._progress = Progress(None, quiet=True)
        self._engines: list[Engine] = []

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return what the batch added. A fault is returned too: Ray would print a traceback."""
        progress, message, exit_status = self._progress, "", 0
        before = {name: getattr(progress, name) for name in COUNTS}
        work = self._dump_batch([int(unit) for unit in batch["units"]])
        try:
            asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except (HsdumpError, OSError) as error:
            message, exit_status = str(error), getattr(error, "exit_status", 1)
        added = {name: getattr(progress, name) - before[name] for name in COUNTS}
        return added | {"seconds": progress.seconds, "error": message, "exit_status": exit_status}

    async def _dump_batch(self, units: list[int]) -> None:
        if not self._engines:
            await self._open()
        root = self._dump.root
        driver = Driver(self._engines, self._config, self._progress, lambda r: r.claim(root))
        await driver.drive(as_work(self._dump, self._plan, units, self._survey))

    async def _open(self) -> None:
        config, stack = self._config, self._stack
        self._dump = open_dump(config)
        self._plan, self._survey = Plan(self._dump.root), self._dump.survey()
        remove_dead_temps(self._dump.root)
        stack.enter_context(reporting(self._dump.root, self._progress))
        served = await stack.enter_async_context(open_servers(config)) if uses_vllm(config) else []
        self._engines = [_StartedOnce(e) for e in make_engines(config, self._dump.settings, served)]
