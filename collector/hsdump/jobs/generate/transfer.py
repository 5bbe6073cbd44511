"""Downloading a batch file and uploading its output. The vLLM key is never sent to these URLs."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from hsdump.common.commit import storage_errors
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.terminal import log
from hsdump.engines.vllm.client import PASSING_STATUSES

ATTEMPTS = 5
PAUSE_SECONDS: float = 5
ATTEMPT_SECONDS = 1000


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def redacted(url: str) -> str:
    """Return the URL without its password and its query, which often holds a signature."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(f"not a valid URL: {error}") from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


async def download(url: str, path: Path) -> None:
    async def attempt(session: aiohttp.ClientSession) -> int:
        async with session.get(url) as reply:
            if 400 <= reply.status < 500 and reply.status not in PASSING_STATUSES:
                raise UsageError(f"cannot download {redacted(url)}: HTTP {reply.status}")
            with path.open("wb") as file:
                async for chunk in reply.content.iter_any():
                    with storage_errors(path):
                        file.write(chunk)
            return reply.status

    if fault := await _with_retries(attempt, f"download {redacted(url)}"):
        raise HsdumpError(f"{fault}. Check the URL and run the same command again")


async def upload(path: Path, url: str) -> None:
    async def attempt(session: aiohttp.ClientSession) -> int:
        with path.open("rb") as file:
            # A redirect can turn the PUT into a GET, whose 200 would pass for success.
            async with session.put(url, data=file, allow_redirects=False) as reply:
                return reply.status

    if fault := await _with_retries(attempt, f"upload to {redacted(url)}"):
        raise HsdumpError(f"{fault}. The output is kept in {path}; the same command uploads it")


async def _with_retries(
    attempt: Callable[[aiohttp.ClientSession], Awaitable[int]], what: str
) -> str | None:
    """Call `attempt` until it gives a 2xx status. Return None then, or else the last fault."""
    timeout = aiohttp.ClientTimeout(total=ATTEMPT_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout) as session:
        for number in range(1, ATTEMPTS + 1):
            try:
                status = await attempt(session)
                if 200 <= status < 300:
                    return None
                cause = f"HTTP {status}"
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = type(error).__name__  # its text can quote the whole URL
            if number < ATTEMPTS:
                log(f"Cannot {what} ({cause}); trying again in {PAUSE_SECONDS:g} s.")
                await asyncio.sleep(PAUSE_SECONDS)
    return f"cannot {what} in {ATTEMPTS} attempts ({cause})"
