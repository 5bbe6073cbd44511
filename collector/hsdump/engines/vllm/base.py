"""The interface of a vLLM server, and the kind that someone else runs. See also `owned.py`."""

import asyncio
import time
from abc import ABC, abstractmethod
from typing import Self

from hsdump.common.errors import EngineDownError, UsageError
from hsdump.common.terminal import log
from hsdump.engines.vllm.client import Client
from hsdump.engines.vllm.options import ServerOptions


class Server(ABC):
    """A vLLM server. Enter it with `async with`, then call `start`."""

    def __init__(self, url: str, options: ServerOptions, socket_path: str | None = None) -> None:
        self.options = options
        self.client = Client(
            url,
            api_key=options.api_key,
            timeout=options.timeout,
            socket_path=socket_path,
            explain=self._explain,
        )

    async def __aenter__(self) -> Self:
        await self.client.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.client.__aexit__()

    @abstractmethod
    async def start(self) -> None:
        """Return once the server answers; a started server stays as it is."""

    @abstractmethod
    async def restart(self, patience: float) -> None:
        """Return once the server answers again. A remote one gets `patience` seconds for that."""

    async def served_name(self) -> str:
        """Return the `model` for requests: the adapter's name with --lora, else the base model."""
        names = [str(card["id"]) for card in await self.client.models()]
        lora = self.options.lora_name
        if lora and lora not in names:
            raise UsageError(
                f"{self.client.name} has no adapter {lora!r}: start it with "
                f"--enable-lora --lora-modules {self.options.lora}"
            )
        return lora or names[0]

    def _explain(self, fault: str) -> str:
        """Add what is known about why the server is down."""
        return fault


class RemoteServer(Server):
    """A server at --base-url. hsdump can only wait for it."""

    async def start(self) -> None:
        try:
            await self.client.models()
        except EngineDownError as error:
            remedy = "Start it with `hsdump serve`, or check --base-url"
            raise EngineDownError(f"{error}. {remedy}") from None

    async def restart(self, patience: float) -> None:
        name = self.client.name
        log(f"Waiting up to {patience:g} s for {name} to come back.")
        deadline = time.monotonic() + patience
        while not await self.client.healthy():
            if time.monotonic() > deadline:
                raise EngineDownError(f"{name} did not come back in {patience:g} s")
            await asyncio.sleep(0.5)
