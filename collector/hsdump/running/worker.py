"""The one worker: a process's engines and its driver, wherever a launcher has put it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from hsdump.dump.folder import Dump
from hsdump.dump.names import LOGS
from hsdump.dump.options import OutputOptions
from hsdump.engines.options import EngineSettings
from hsdump.engines.selection import make_engines, own_servers, uses_vllm
from hsdump.files.commit import remove_dead_temps
from hsdump.running.activity import reporting
from hsdump.running.driver import Driver
from hsdump.running.options import DriverOptions
from hsdump.running.progress import DumpProgress
from hsdump.running.work import Backlog
from hsdump.servers.base import Server
from hsdump.servers.opening import open_servers


@dataclass(frozen=True)
class WorkerSettings:
    """It names no input: a worker reads the dump's plan."""

    output: OutputOptions
    engines: EngineSettings
    driver: DriverOptions


class Worker:
    """Inside `async with`. Engines start when they are first needed, and last until the end."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._stack = contextlib.AsyncExitStack()
        self._servers: list[Server] = []
        self._driver: Driver | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def open_servers(self, *, generates: bool = False) -> list[Server]:
        """vLLM servers, not yet started, which `dump` then uses too."""
        engines, logs = self._settings.engines, self._settings.output.output_dir / LOGS
        opening = open_servers(
            engines.servers, lambda: own_servers(engines, logs, generates=generates)
        )
        self._servers = await self._stack.enter_async_context(opening)
        return self._servers

    async def dump(self, backlog: Backlog, units: Sequence[int], progress: DumpProgress) -> bool:
        """Return whether a signal stopped it. Later calls must give the same dump and progress."""
        if not units:
            return False
        self._driver = self._driver or await self._open_driver(backlog.dump, progress)
        return await self._driver.drive(backlog.as_work(units))

    async def _open_driver(self, dump: Dump, progress: DumpProgress) -> Driver:
        settings = self._settings
        remove_dead_temps(dump.root)
        if not self._servers and uses_vllm(settings.engines):
            await self.open_servers()
        self._stack.callback(progress.close)
        self._stack.enter_context(reporting(dump.root, progress))
        engines = make_engines(settings.engines, dump.settings, self._servers)
        return Driver(engines, settings.driver, progress, lambda record: record.claim(dump.root))
