"""A server at an address, which somebody else starts and restarts."""

import asyncio
import time

from hsdump.common.errors import EngineDownError
from hsdump.common.terminal import log
from hsdump.engines.vllm.base import Server


class RemoteServer(Server):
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
