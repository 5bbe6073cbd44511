"""`hsdump feed`: an HTTP server that gives trainers hidden states, from a bounded cache."""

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
from hsdump.jobs.feed.backends import Backend, DumpBackend, ModelBackend
from hsdump.jobs.feed.online_files import OnlineFiles
from hsdump.jobs.feed.options import FeedConfig, FeedOptions
from hsdump.jobs.feed.producer import Producer
from hsdump.jobs.feed.routes import Routes
from hsdump.jobs.options import DriverOptions
from hsdump.store.writer.disk import FEED_FOLDER_SUFFIX

CLOSING_SECONDS = 1  # for replies under way; a caller that is cut off asks again
_LOOPBACK = "127.0.0.1", "::1", "localhost"


def feed(config: FeedConfig) -> None:
    """Serve until a signal or the deadline."""
    backend = DumpBackend(config) if config.dump else ModelBackend(config)
    run_to_end(serve(config, backend))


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


async def serve(config: FeedConfig, backend: Backend) -> None:
    key = config.api_key.get_secret_value().strip() if config.api_key else key_from_environment()
    if not key and config.host not in _LOOPBACK:
        log(f"warning: anyone who reaches this port can use the feed. Set ${KEY_VARIABLE}.")
    async with contextlib.AsyncExitStack() as stack:
        folder, memory = stack.enter_context(_cache_folder(config))
        engines = await backend.engines(stack)
        producer = Producer(backend, memory, folder)
        online_files = OnlineFiles(producer)
        routes = Routes(producer, online_files, config.model or backend.settings.model, key)
        runner = web.AppRunner(
            routes.application(),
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
        stack.push_async_callback(cancel_all, [asyncio.create_task(online_files.sweep_forever())])
        await producer.run(engines, config.part(DriverOptions))
