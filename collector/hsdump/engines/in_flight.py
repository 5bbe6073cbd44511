"""Limits the requests and tokens in flight, so that a server gets a steady stream of work."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

MIN_REQUESTS = 4  # even of very long prompts, so that vLLM always has the next one waiting


class InFlightLimit:
    """Admits requests in order, as long as few enough requests and tokens are in flight.

    vLLM parses and queues a whole burst of requests before its next step, while the GPU idles.
    A steady stream is handled between steps.
    """

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._requests = self._tokens = 0
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def admit(self, tokens: int, enough_tokens: int) -> AsyncIterator[None]:
        async with self._turn:
            while self._requests >= self._max_requests or (
                self._requests >= MIN_REQUESTS and self._tokens >= enough_tokens
            ):
                self._freed.clear()
                await self._freed.wait()
            self._requests += 1
            self._tokens += tokens
        try:
            yield
        finally:
            self._requests -= 1
            self._tokens -= tokens
            self._freed.set()
