"""Puts a feed together: its cache's folder, its engines and its HTTP server."""

import asyncio
import contextlib
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web

from hsdump.common.errors import UsageError
from hsdump.common.tasks import cancel_all
from hsdump.common.terminal import format_bytes
from hsdump.engines.vllm.owned import start_guard
from hsdump.jobs.feed.backends import Backend
from hsdump.jobs.feed.connections import Connections
from hsdump.jobs.feed.online_files import OnlineFiles
from hsdump.jobs.feed.options import FeedConfig, FeedOptions
from hsdump.jobs.feed.producer import Producer
from hsdump.jobs.feed.routes import Routes
from hsdump.jobs.options import DriverOptions
from hsdump.store.writer.disk import FEED_FOLDER_SUFFIX

CLOSING_SECONDS = 1  # for replies under way; a caller that is cut off asks again


@contextlib.contextmanager
def _cache_folder(options: FeedOptions) -> Iterator[tuple[Path, int]]:
    """Yield the cache's folder and size. The folder is removed even if this process is killed."""
    if not options.memory_dir.is_dir():
        raise UsageError(f"--memory-dir {options.memory_dir}: there is no such folder")
    size, free = int(options.memory), shutil.disk_usage(options.memory_dir).free
    if "memory" not in options.model_fields_set:
        size = min(size, free // 2)  # a trainer's loader needs shared memory too
    elif size > free:
        raise UsageError(
            f"--memory is {format_bytes(size)}, but {options.memory_dir} has {format_bytes(free)} "
            "free: lower it, or enlarge that (Docker's --shm-size), or name another --memory-dir"
        )
    folder = Path(tempfile.mkdtemp(FEED_FOLDER_SUFFIX, "", options.memory_dir)).absolute()
    guard = start_guard(folder)
    try:
        yield folder, size
    finally:
        guard.communicate()


async def serve(config: FeedConfig, backend: Backend, listener: socket.socket) -> None:
    async with contextlib.AsyncExitStack() as stack:
        folder, memory = stack.enter_context(_cache_folder(config))
        engines = await backend.engines(stack)
        producer, connections = (
            Producer(backend, memory, folder),
            Connections(config.caller_timeout),
        )
        online_files = OnlineFiles(producer)
        runner = web.AppRunner(
            Routes(producer, online_files, connections, config).application(),
            access_log=None,
            handler_cancellation=True,  # a caller that has left gives up its place in line
            shutdown_timeout=CLOSING_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        assert runner.server
        tasks = [
            asyncio.create_task(producer.run(engines, config.part(DriverOptions), config.timeout)),
            asyncio.create_task(producer.revive_idle_engines()),
            asyncio.create_task(online_files.sweep_forever()),
            asyncio.create_task(connections.serve(listener, runner.server)),
        ]
        stack.push_async_callback(cancel_all, tasks)
        # Only the first task ever returns. If another fails, the feed must not live on without it.
        await next(asyncio.as_completed(tasks))
