"""The HTTP client for vLLM. It handles time-outs and the API key, and retries transient faults."""

import asyncio
import copy
import json
import os
import random
import time
from collections.abc import Callable
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
from pydantic import SecretStr

from hsdump.common.errors import EngineDownError, HsdumpError, UsageError

KEY_VARIABLE = "VLLM_API_KEY"
PASSING_STATUSES = {408, 429, 502, 503, 504}
RETRIES = 4
FIRST_BACKOFF_SECONDS = 0.25
CONNECT_SECONDS = 10


class RefusedError(HsdumpError):
    """A live server refused this one request. Sending it again would not help."""

    def __init__(self, status: int, body: Any) -> None:
        error = body.get("error", body) if isinstance(body, dict) else body
        text = error.get("message", error) if isinstance(error, dict) else error
        super().__init__(f"HTTP {status}: {str(text)[:500]}")
        self.status, self.body = status, body


class Form(list[tuple[str, str | bytes]]):
    """A request's body as the fields of a form, in place of JSON. Bytes are sent as a file."""

    def encoded(self) -> aiohttp.FormData:
        data = aiohttp.FormData()
        for name, value in self:
            data.add_field(name, value, filename=name if isinstance(value, bytes) else None)
        return data


class Client:
    """Talks to one server, inside `async with`. Routes start at the server's root."""

    def __init__(
        self,
        url: str,
        *,
        api_key: SecretStr | None = None,
        timeout: float = 600,
        socket_path: str | None = None,
        explain: Callable[[str], str] = lambda fault: fault,
    ) -> None:
        """`explain` adds to the message for a server that is down, such as its last error."""
        self._root = url.rstrip("/").removesuffix("/v1")
        parts = urlsplit(self._root)
        self.name = "vLLM" if socket_path else parts.netloc.rpartition("@")[2] + parts.path
        self.timeout = timeout
        self._socket_path, self._explain = socket_path, explain
        key = api_key.get_secret_value() if api_key else None
        key = (key or os.getenv(KEY_VARIABLE) or "").strip()
        self._headers = {"Authorization": f"Bearer {key}"} if key and not parts.username else {}
        self._rank_header: dict[str, str] = {}
        self._last_reply = 0.0

    async def __aenter__(self) -> Self:
        # vLLM closes a connection that idles for 5 s. Closing ours first avoids a race.
        pool: dict[str, Any] = {"limit": 0, "keepalive_timeout": 3}
        path = self._socket_path
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(path, **pool) if path else aiohttp.TCPConnector(**pool),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def with_timeout(self, timeout: float) -> Self:
        """Return a client that shares this open client's connections, with another time-out."""
        other = copy.copy(self)
        other.timeout = timeout
        return other

    def for_rank(self, rank: int) -> Self:
        """Return a client that shares the connections, and talks to one data-parallel rank."""
        other = copy.copy(self)
        other._rank_header = {"X-data-parallel-rank": str(rank)}
        return other

    async def get(self, route: str) -> Any:
        return await self._request("GET", route, None)

    async def post(self, route: str, body: Any) -> Any:
        """Return the reply (parsed, if it is JSON), or raise RefusedError or EngineDownError."""
        return await self._request("POST", route, body)

    async def healthy(self) -> bool:
        try:
            async with asyncio.timeout(min(CONNECT_SECONDS, self.timeout)):
                return (await self._send("GET", "/health", None))[0] == 200
        except (aiohttp.ClientError, OSError):
            return False

    async def models(self) -> list[dict[str, Any]]:
        """List the served models, base model first: `id`, `root`, `parent`, `max_model_len`."""
        try:
            reply = await self.get("/v1/models")
        except RefusedError:
            reply = None
        if not isinstance(reply, dict) or not reply.get("data"):
            raise UsageError(f"{self.name} lists no models at /v1/models: check --base-url")
        return sorted(reply["data"], key=lambda card: bool(card.get("parent")))

    async def _request(self, method: str, route: str, body: Any) -> Any:
        for attempt in range(RETRIES + 1):
            if attempt:
                backoff = FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1)
                await asyncio.sleep(backoff * random.uniform(1, 1.5))
            try:
                status, reply = await self._send_unless_silent(method, route, body)
            except (aiohttp.ClientError, OSError) as error:
                fault = f"cannot be reached ({str(error) or type(error).__name__})"
                continue
            if 200 <= status < 300:
                return reply
            if status in (401, 403):
                raise UsageError(f"{self.name} refuses the API key: set --api-key or VLLM_API_KEY")
            fault = f"keeps answering {RefusedError(status, reply)}"
            if status in PASSING_STATUSES:
                continue
            # vLLM answers 500 both for one bad request and for every request once its engine died.
            if status < 500 or await self.healthy():
                raise RefusedError(status, reply)
        raise EngineDownError(f"{self.name} {self._explain(fault)}")

    async def _send_unless_silent(self, method: str, route: str, body: Any) -> tuple[int, Any]:
        """A request may queue for long, so the time-out runs from the server's last reply."""
        started = time.monotonic()
        sending = asyncio.ensure_future(self._send(method, route, body))
        try:
            while (left := max(started, self._last_reply) + self.timeout - time.monotonic()) > 0:
                await asyncio.wait([sending], timeout=left)
                if sending.done():
                    if method == "POST":  # the front end answers GET even if the engine hangs
                        self._last_reply = time.monotonic()
                    return sending.result()
        finally:
            if not sending.cancel() and not sending.cancelled():
                sending.exception()  # or asyncio would log it as never retrieved
        fault = f"gave no reply for {self.timeout:g} s (--timeout)"
        raise EngineDownError(f"{self.name} {self._explain(fault)}")

    async def _send(self, method: str, route: str, body: Any) -> tuple[int, Any]:
        url = self._root + route
        data, body = (body.encoded(), None) if isinstance(body, Form) else (None, body)
        async with self._session.request(
            method, url, data=data, json=body, headers=self._rank_header, allow_redirects=False
        ) as reply:
            raw = await reply.read()
        try:
            return reply.status, json.loads(raw)
        except ValueError:
            return reply.status, raw.decode(errors="replace")
