"""`hsdump feed`: engines, a bounded store in memory, and an HTTP front."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web

from hsdump.common.errors import UsageError
from hsdump.common.tasks import cancel_all, run_to_end
from hsdump.common.terminal import format_bytes, log
from hsdump.dataset.feed_protocol import KEY_VARIABLE, key_from_environment
from hsdump.engines.vllm.owned import start_guard
from hsdump.jobs.feed.front import Front
from hsdump.jobs.feed.handover import Handover
from hsdump.jobs.feed.options import FeedConfig, FeedOptions
from hsdump.jobs.feed.origins import DumpOrigin, ModelOrigin, Origin
from hsdump.jobs.feed.supply import Supply
from hsdump.jobs.options import DriverOptions
from hsdump.store.writer.disk import FEED_FOLDER_SUFFIX

CLOSING_SECONDS = 1  # for replies under way. Their callers would ask the next feed anyway.
_LOOPBACK = "127.0.0.1", "::1", "localhost"


def feed(config: FeedConfig) -> None:
    """Serve until a signal or the deadline."""
    run_to_end(serve(config, DumpOrigin(config) if config.dump else ModelOrigin(config)))


@contextlib.contextmanager
def _memory(options: FeedOptions) -> Iterator[tuple[Path, int]]:
    """A private folder and its budget. It is removed also when this process is killed."""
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


async def serve(config: FeedConfig, origin: Origin) -> None:
    key = config.api_key.get_secret_value().strip() if config.api_key else key_from_environment()
    if not key and config.host not in _LOOPBACK:
        log(f"warning: anyone who reaches this port can use the feed. Set ${KEY_VARIABLE}.")
    async with contextlib.AsyncExitStack() as stack:
        folder, memory = stack.enter_context(_memory(config))
        engines = await origin.engines(stack)
        supply = Supply(origin, memory, folder)
        handover = Handover(supply)
        front = Front(supply, handover, config.model or origin.settings.model, key)
        runner = web.AppRunner(
            front.application(),
            access_log=None,
            handler_cancellation=True,  # a caller that has left gives up its place in line
            shutdown_timeout=CLOSING_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, config.host, config.port, backlog=1024).start()
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"cannot listen on {config.host}:{config.port} ({error}): check --host and --port"
            ) from None
        log(f"Listening on {config.host}:{config.port}. /health answers 200 once it is ready.")
        stack.push_async_callback(cancel_all, [asyncio.create_task(handover.sweep_for_ever())])
        await supply.run(engines, config.part(DriverOptions))
