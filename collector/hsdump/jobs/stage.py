"""A stage of a job, such as regenerating or dumping, and the worker that every launcher runs.

A stage is a plan of numbered units, which any process may take up and whose first commit wins.
A launcher deals `units` to workers, here or on other nodes, and knows nothing else about them.
"""

import contextlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from hsdump.common.errors import HsdumpError, OutageError
from hsdump.common.outages import Patience, is_folder
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.flags import normalise, without_flag
from hsdump.engines.vllm.nodes import Node
from hsdump.engines.vllm.options import ServerOptions
from hsdump.engines.vllm.owned import OwnedServer, open_servers
from hsdump.jobs.activity import StageProgress, reporting
from hsdump.jobs.options import DriverOptions
from hsdump.jobs.stopping import Stop

Drive = Callable[[Sequence[int]], Awaitable[bool]]  # does units, and says if a signal stopped it


class Stage(ABC):
    # How many units Ray hands an engine at once. Large, because it idles at the end of each batch.
    batch_units: ClassVar[range] = range(1, 33)

    root: Path  # the shared folder for logs, workers' reports and Slurm's job files
    units: list[int]  # those of this process's share that have work left
    progress: StageProgress
    servers: ServerOptions
    num_engines: int | None
    driver: DriverOptions
    was_stopped = False  # by a signal

    @property
    def patience(self) -> Patience:
        """For outages. A process that was told to stop has no time to wait."""
        return Patience(self.servers.timeout, lambda: self.was_stopped)

    def reporting(self) -> contextlib.AbstractContextManager[None]:
        """Tell other nodes that this process is at work on the stage."""
        return reporting(self.root, self.progress, self.servers.timeout)

    def portable(self) -> dict[str, Any]:
        """Return JSON from which `received` makes this stage on another node, days later.

        A stage that runs only in its command's process needs neither method.
        """
        raise NotImplementedError

    @classmethod
    def received(cls, document: Mapping[str, Any], share: Sequence[int]) -> Self:
        """Raises UsageError if this node's model, or the plan, is no longer the document's."""
        raise NotImplementedError

    @classmethod
    def receive(cls, document: Mapping[str, Any], share: Sequence[int]) -> Self:
        """Call `received`, and wait out an outage."""
        patience = Patience(ServerOptions.pick(document["settings"]).timeout)
        return patience.call(lambda: cls.received(document, share))

    @abstractmethod
    def own_servers(self, node: Node | None) -> list[OwnedServer]:
        """Set up the vLLM servers to start, with this stage's own settings. There may be none."""

    @abstractmethod
    async def open_driver(self, servers: Sequence[Server], stop: Stop) -> Drive: ...

    @abstractmethod
    def salvage(self) -> None:
        """Make what is committed usable, after an error."""

    @abstractmethod
    def report(self) -> int:
        """Finish the stage, print this process's summary, and return its exit status."""

    @contextlib.contextmanager
    def salvaging(self) -> Iterator[None]:
        try:
            yield
        except OutageError:
            raise
        except HsdumpError:
            with contextlib.suppress(HsdumpError, OSError):
                self.salvage()
            raise


class Worker:
    """Does a stage's units, inside `async with`. Engines start when needed, and stop on exit."""

    def __init__(self, stage: Stage, node: Node | None = None) -> None:
        """With `node`, the worker has one engine over several nodes, and runs on the first."""
        self._stage, self._node = stage, node
        self._stack = contextlib.AsyncExitStack()
        self._drive: Drive | None = None
        self.stop = Stop(stage.driver.grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def run(self, units: Sequence[int]) -> bool:
        """Do the units, and return whether a signal stopped that."""
        stage = self._stage
        if not units or stage.driver.past_deadline:
            return False
        if self._drive is None:
            self._stack.enter_context(stage.reporting())
            own = partial(stage.patience.call, partial(stage.own_servers, self._node))
            opening = open_servers(stage.servers, own)
            servers = await self._stack.enter_async_context(opening)
            stage.progress.num_gpus = len({gpu for server in servers for gpu in _gpus(server)})
            self._drive = await stage.patience.wait_for(
                partial(stage.open_driver, servers, self.stop)
            )
            self._stack.callback(stage.progress.close)
        return await self._drive(units)


def _gpus(server: Server) -> list[object]:
    """Return a server's GPUs. Where they are not known, it counts as one."""
    named = server.env.get("CUDA_VISIBLE_DEVICES") if isinstance(server, OwnedServer) else None
    return list(named.split(",")) if named else [server]


def portable_values(values: Mapping[str, Any], weights: str | None) -> dict[str, Any]:
    """Return flat settings as JSON values, with absolute paths and without the API key.

    A hub model is pinned to the commit `weights`, since a branch may move while the job waits.
    """
    values = {name: v.absolute() if isinstance(v, Path) else v for name, v in values.items()}
    if is_folder(values["model"]):
        values["model"] = os.path.abspath(values["model"])
    elif weights and not weights.startswith("files:"):
        values["revision"] = weights
    if values.get("lora"):
        name, _, path = values["lora"].partition("=")
        values["lora"] = f"{name}={os.path.abspath(path)}"
    flags = normalise(values.get("vllm_args", []))  # this reads vLLM's --config
    values |= {"api_key": None, "vllm_args": without_flag(flags, "--model")}
    return json.loads(json.dumps(values, default=str, sort_keys=True))
