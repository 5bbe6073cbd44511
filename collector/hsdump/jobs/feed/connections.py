"""The feed's sockets: it accepts only as many as it has files for, and drops the silent ones."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hsdump.common.errors import UsageError
from hsdump.common.tasks import raise_open_file_limit, run_all

MAX_CALLERS = 4096  # that are being served or wait for memory; further ones get a 503
# A caller costs its socket, a file that is sent to it, and a request to an engine.
FILES_PER_CALLER, RESERVED_FILES = 3, 160
SPARE_CONNECTIONS = 32  # on which the 503s, /health and /metrics are answered
# While callers wait to be accepted: the time for a request's headers, and for reading a reply.
CROWDED_SECONDS, CROWDED_ANSWERED_SECONDS = 1, 0.03
POLL_SECONDS, SWEEP_SECONDS = 0.01, 0.25
_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


def listen(host: str, port: int) -> socket.socket:
    """Open the feed's port. Callers wait in the kernel's queue until they are accepted."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address[:2], family=family, backlog=MAX_CALLERS)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot listen on {host}:{port} ({error}): check --host and --port"
        ) from None
    listener.setblocking(False)
    return listener


@dataclass
class _Connection:
    socket: socket.socket
    idle_since: float | None = field(default_factory=time.monotonic)  # None during a request
    was_answered: bool = False

    def drop(self) -> None:
        """End the connection. Its transport notices, and closes the socket."""
        with contextlib.suppress(OSError):
            if not self.was_answered:
                self.socket.send(_TIMED_OUT)
            self.was_answered = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Connections:
    """Keeps the callers' sockets from taking the files that the cache and the engines need."""

    def __init__(self, patience: float) -> None:
        """A connection on which no request is being handled is dropped after `patience` seconds."""
        room = (raise_open_file_limit() - RESERVED_FILES) // FILES_PER_CALLER
        self.max_callers = min(max(room, 1), MAX_CALLERS)
        self._patience = patience
        self._open: dict[int, _Connection] = {}  # by file descriptor

    async def serve(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        await run_all([self._accept_forever(listener, protocol), self._sweep_forever()])

    @contextlib.contextmanager
    def handling(self, transport: asyncio.BaseTransport | None) -> Iterator[None]:
        """Mark a connection as busy. Meanwhile the request's handler must set its own limits."""
        connection = transport and self._open.get(transport.get_extra_info("socket").fileno())
        if not connection:
            raise asyncio.CancelledError  # as aiohttp does for a caller that has left
        connection.idle_since = None
        try:
            yield
        finally:
            connection.idle_since, connection.was_answered = time.monotonic(), True

    async def _accept_forever(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        loop = asyncio.get_running_loop()
        while True:
            while len(self._open) >= self.max_callers + SPARE_CONNECTIONS:
                await asyncio.sleep(POLL_SECONDS)
                self._sweep(CROWDED_SECONDS, CROWDED_ANSWERED_SECONDS)
            try:
                accepted, _ = await loop.sock_accept(listener)
                self._open[accepted.fileno()] = _Connection(accepted)
                await loop.connect_accepted_socket(protocol, accepted)
            except OSError:  # the caller has left, or the whole machine is out of files
                await asyncio.sleep(POLL_SECONDS)

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._sweep(self._patience, self._patience)

    def _sweep(self, for_new: float, for_answered: float) -> None:
        """Forget the closed connections, and drop those that have been idle for this long."""
        now = time.monotonic()
        for descriptor, connection in list(self._open.items()):
            patience = for_answered if connection.was_answered else for_new
            if connection.socket.fileno() < 0:
                del self._open[descriptor]
            elif connection.idle_since and now - connection.idle_since > patience:
                connection.drop()
