"""The worker: one process's engines and driver. Every launcher runs this same class."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import UsageError
from hsdump.engines.base import Engine
from hsdump.engines.options import EngineSettings
from hsdump.engines.selection import make_engines, own_servers, uses_vllm
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.nodes import Node
from hsdump.engines.vllm.owned import open_servers
from hsdump.jobs.activity import DumpProgress, reporting
from hsdump.jobs.driver import Driver
from hsdump.jobs.options import DriverOptions
from hsdump.jobs.stopping import Stop
from hsdump.jobs.work import Backlog
from hsdump.store.dump.engine_record import EngineRecord, admit_engine
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.names import LOGS
from hsdump.store.dump.options import OutputOptions
from hsdump.store.dump.ownership import has_states, require_vouched
from hsdump.store.dump.plan import plan_identity


@dataclass(frozen=True)
class WorkerSettings:
    """A worker's settings. They name no input file, because a worker reads the dump's plan."""

    output: OutputOptions
    engines: EngineSettings
    driver: DriverOptions


class Worker:
    """Dumps units, inside `async with`. Engines start when first needed and stop on exit."""

    def __init__(self, settings: WorkerSettings, node: Node | None = None) -> None:
        """With `node`, the worker has one engine over several nodes, and runs on the first."""
        self._settings, self._node = settings, node
        self._stack = contextlib.AsyncExitStack()
        self._servers: list[Server] = []
        self._driver: Driver | None = None
        self.stop = Stop(settings.driver.grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def open_servers(
        self, *, generates: bool = False, images: ImageSetup | None = None
    ) -> list[Server]:
        """Return the worker's vLLM servers, not yet started. `dump` uses the same ones later."""
        engines, logs = self._settings.engines, self._settings.output.output_dir / LOGS
        opening = open_servers(
            engines.servers,
            lambda: own_servers(engines, logs, generates=generates, images=images, node=self._node),
        )
        self._servers = await self._stack.enter_async_context(opening)
        return self._servers

    async def dump(self, backlog: Backlog, units: Sequence[int], progress: DumpProgress) -> bool:
        """Dump the units, and return whether a signal stopped that.

        Every call on one worker must pass the same dump and the same `progress`.
        """
        if not units:
            return False
        self._driver = self._driver or await self._open_driver(backlog, progress)
        return await self._driver.drive(backlog.as_work(units))

    async def restore_engine_record(self, dump: Dump) -> None:
        """Start an engine to write engine.json again, if the dump has lost it."""
        if has_states(dump.root) and not EngineRecord.load(dump.root):
            engine, *_ = await self._engines(dump)
            record = await engine.start()
            require_vouched(dump.root, record.file_name, dump.settings, record)
            record.claim(dump.root)

    async def _engines(self, dump: Dump) -> list[Engine]:
        images = dump.plan().images
        if not self._servers and uses_vllm(self._settings.engines):
            await self.open_servers(images=images)
        return make_engines(self._settings.engines, dump.settings, images, self._servers)

    async def _open_driver(self, backlog: Backlog, progress: DumpProgress) -> Driver:
        root, settings = backlog.dump.root, backlog.dump.settings

        def accept(record: EngineRecord) -> EngineRecord:
            require_same_plan(root, backlog.identity)
            lacks_norm = settings.trainer_applies_norm and not record.norm
            if lacks_norm and not self._settings.engines.proofs.skip_proofs:
                raise UsageError(
                    f"{settings.format} applies a plain norm to the last state, but none gives "
                    "what this model's head sees: use another --format"
                )
            return admit_engine(root, record)

        remove_dead_temps(root)
        engines = await self._engines(backlog.dump)
        self._stack.callback(progress.close)
        self._stack.enter_context(reporting(root, progress))
        return Driver(engines, self._settings.driver, progress, accept, self.stop)


def require_same_plan(root: Path, identity: str) -> None:
    if plan_identity(root) != identity:
        raise UsageError(
            f"{root} was planned anew, with other settings, after this job began: run or submit "
            "it again"
        )
