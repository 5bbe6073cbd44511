"""The servers of a command: those that --base-url names, or else its own."""

import contextlib
import resource
from collections.abc import AsyncIterator, Callable, Iterable

from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.options import ServerOptions
from hsdump.engines.vllm.owned import OwnedServer
from hsdump.engines.vllm.remote import RemoteServer


@contextlib.asynccontextmanager
async def open_servers(
    options: ServerOptions, make_own: Callable[[], Iterable[OwnedServer]]
) -> AsyncIterator[list[Server]]:
    """They are not started yet, since a finished job needs none. Ours stop on the way out."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # every request in flight holds a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    remote = [RemoteServer(url, options) for url in dict.fromkeys(options.base_url)]
    servers: Iterable[Server] = remote or make_own()
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(server) for server in servers]
