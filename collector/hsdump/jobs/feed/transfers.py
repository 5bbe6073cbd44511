"""Reading requests and sending replies, with limits, so that a stalled caller holds nothing."""

import asyncio
import json
from collections.abc import Coroutine
from typing import Any, BinaryIO

from aiohttp import web

from hsdump.common.tasks import cancel_all

# A caller must move this much in each --caller-timeout, so a trickle is a stall too.
PIECE_BYTES = 4 << 20


async def read_body(request: web.Request, patience: float) -> bytes:
    """Return the request's body, or raise the reply for one that stalls or is too large."""
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(patience) as limit:
            while data := await request.content.readany():
                if len(body) // PIECE_BYTES < (len(body) + len(data)) // PIECE_BYTES:
                    limit.reschedule(loop.time() + patience)
                body += data
                if len(body) > request.client_max_size:  # it had no Content-Length
                    raise web.HTTPRequestEntityTooLarge(request.client_max_size, len(body))
    except TimeoutError:
        reply = web.HTTPRequestTimeout(text=f"the request stalled for {patience:g} s")
        reply.force_close()
        raise reply from None
    return bytes(body)


async def send_file(
    request: web.Request, file: BinaryIO, offset: int, count: int, patience: float
) -> None:
    """Send part of a file with sendfile, so that no state passes through Python.

    Raises ConnectionError if the caller has left, and TimeoutError if it stalls.
    """
    loop, end = asyncio.get_running_loop(), offset + count
    for start in range(offset, end, PIECE_BYTES):
        if not request.transport or request.transport.is_closing():
            raise ConnectionError
        async with asyncio.timeout(patience):
            await loop.sendfile(request.transport, file, start, min(PIECE_BYTES, end - start))


async def json_when_done(
    request: web.Request, work: Coroutine[Any, Any, Any], interval: float
) -> web.StreamResponse:
    """Reply with the work's result as JSON, however long the work takes.

    HTTP clients time out on silence, so a long wait begins the reply, and sends a space at each
    interval. An error that comes after that can only be told in the body.
    """
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task], timeout=interval)
        if task.done():
            return web.json_response(task.result())
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        while not task.done():
            await response.write(b" ")
            await asyncio.wait([task], timeout=interval)
        try:
            result = task.result()
        except web.HTTPException as error:
            result = {"error": {"code": error.status, "message": error.text}}
        await response.write(json.dumps(result).encode())
        return response
    finally:
        await cancel_all([task])
