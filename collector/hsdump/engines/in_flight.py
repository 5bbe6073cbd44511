"""Pacing by tokens: a request leaves when an earlier one has been answered."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

FEWEST_REQUESTS = 4  # even of very long prompts, so that vLLM always has the next one waiting


class InFlightLimit:
    """Lets requests out in order, while few requests and few tokens are unanswered.

    vLLM's front end and scheduler take in a whole burst before the next step, and the GPU runs dry
    meanwhile. A steady trickle is taken in between steps.
    """

    def __init__(self, most_requests: int) -> None:
        self._most_requests = most_requests
        self._requests = self._tokens = 0
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def admit(self, tokens: int, enough_tokens: int) -> AsyncIterator[None]:
        async with self._turn:
            while self._requests >= self._most_requests or (
                self._requests >= FEWEST_REQUESTS and self._tokens >= enough_tokens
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
