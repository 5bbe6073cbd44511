"""A vLLM server that hsdump starts, restarts and stops."""

import asyncio
import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from hsdump.common.commit import make_file, make_folder, storage_errors
from hsdump.common.errors import EngineDownError, OutageError
from hsdump.common.options import ModelOptions
from hsdump.common.outages import quotes_outage
from hsdump.common.tasks import raise_open_file_limit
from hsdump.common.terminal import log
from hsdump.engines.vllm.base import RemoteServer, Server
from hsdump.engines.vllm.command import (
    lora_flags,
    require_private,
    serve_command,
    serve_environment,
)
from hsdump.engines.vllm.options import ServerOptions

STOP_SECONDS = 10
LOG_TAIL_BYTES = 200_000
_ERROR_LINE = re.compile(r"\b(?:\w+(?:Error|Exception):|error:|Value error,) (.+?)(?: \[type=.*)?$")
# Warnings, and what vLLM's other processes say about a fault that began elsewhere.
_NOT_CAUSES = (
    *("WARNING", "Found ulimit of"),  # the second has no level, and quotes an OSError
    *("See root cause", "See stack trace", "initialization failed", "cancelled"),
)


class OwnedServer(Server):
    """A server that hsdump runs. It listens on a private socket, so ports cannot collide."""

    def __init__(
        self,
        model: ModelOptions,
        options: ServerOptions,
        *,
        default_args: Sequence[str] = (),
        required_args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        log_file: Path | None = None,
        folder: Path | None = None,
    ) -> None:
        args = list(default_args)
        if options.lora_name and options.lora_path:
            args += lora_flags(options.lora_name, options.lora_path)
        require_private(options.vllm_flags)
        args += [*options.vllm_flags, *required_args]
        self._command, self._stop_signal = serve_command(model, args), signal.SIGTERM
        if "SLURM_JOB_ID" in os.environ and "-m" in self._command:
            self._command[self._command.index("-m")] = str(Path(__file__).with_name("shield.py"))
            self._stop_signal = signal.SIGINT
        # How long data-parallel front ends wait for the weights to load.
        timeout = {"VLLM_ENGINE_READY_TIMEOUT_S": str(math.ceil(options.startup_timeout))}
        self.env = timeout | serve_environment(args) | dict(env or {})
        self.folder = folder or self.new_folder()
        self._socket = self.folder / "socket"
        self.log_file = log_file or self.folder.with_suffix(".log")
        self.advise: Callable[[str], str] = str  # may reword an error of vLLM's
        self._keep_log = log_file is not None
        self._guard: subprocess.Popen[bytes] | None = None
        self._kill_at = 0.0
        super().__init__("http://localhost", options, str(self._socket))

    @staticmethod
    def new_folder() -> Path:
        """Return a path for a private folder, which is removed whenever the server stops."""
        temp = tempfile.gettempdir()
        short = temp if len(os.fsencode(temp)) < 70 else "/tmp"  # a socket's path holds 108 bytes
        return Path(short, f"hsdump-{os.urandom(6).hex()}")

    async def __aexit__(self, *_: object) -> None:
        try:
            self._stop()
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
            await super().__aexit__()
        if not self._keep_log:
            self.log_file.unlink(missing_ok=True)

    async def start(self) -> None:
        if self._guard is None:
            self._spawn()
        deadline = time.monotonic() + self.options.startup_timeout
        while not await self.client.healthy():
            if (status := self._process.poll()) is not None:
                failure = self._failure(f"exited at start-up (status {status})")
                if not quotes_outage(str(failure)):
                    raise failure
                self._stop()  # so that the caller's next try spawns it anew
                raise OutageError(str(failure))
            if time.monotonic() > deadline:
                seconds = self.options.startup_timeout
                raise self._failure(f"was not ready in {seconds:g} s (--startup-timeout)")
            await asyncio.sleep(0.25)

    async def restart(self, patience: float) -> None:
        self._keep_log = True
        await asyncio.to_thread(self._stop)
        await self.start()

    def _spawn(self, more_flags: Sequence[str] = ()) -> None:
        log(f"Starting vLLM; its log is {self.log_file}")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._socket.unlink(missing_ok=True)  # left behind if the last guard was killed
        with storage_errors(self.log_file):
            make_folder(self.log_file.parent, durable=False)
            make_file(self.log_file)
        with self.log_file.open("ab") as sink:
            self._log_start = sink.tell()
            self._guard = start_guard(self.folder, sink)
            self._process = subprocess.Popen(
                [*self._command, *more_flags, "--uds", str(self._socket)],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                process_group=self._guard.pid,
            )
        group = self._process, self._guard.pid
        threading.Thread(target=_end_group_with, args=group, daemon=True).start()

    def begin_to_stop(self) -> None:
        """Give vLLM STOP_SECONDS from now to remove its shared memory and exit."""
        if self._guard and not self._kill_at:
            self._kill_at = time.monotonic() + STOP_SECONDS
            self._process.send_signal(self._stop_signal)

    def _stop(self) -> None:
        self.begin_to_stop()
        guard, kill_at, self._guard, self._kill_at = self._guard, self._kill_at, None, 0.0
        if guard is None:
            return
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(kill_at - time.monotonic(), 0))
        finally:
            guard.communicate()
            with contextlib.suppress(ProcessLookupError):  # in case the guard was killed first
                os.killpg(guard.pid, signal.SIGKILL)
            self._process.wait()

    def _explain(self, fault: str) -> str:
        if (status := self._process.poll()) is not None:
            fault = f"was killed by signal {-status}" if status < 0 else "has stopped"
        return self._with_log(fault)

    def _failure(self, what: str) -> EngineDownError:
        return EngineDownError(f"vLLM {self._with_log(what)}")

    def _with_log(self, what: str) -> str:
        self._keep_log = True
        cause = self.advise(_last_error(self.log_file, self._log_start))
        last = f". Its last error: {cause}" if cause else ""
        return f"{what}{last}. Its log is {self.log_file}"


def start_guard(folder: Path, output: IO[bytes] | None = None) -> subprocess.Popen[bytes]:
    """Start a process that removes the folder and kills its own group once its stdin closes."""
    command = [sys.executable, "-IS", str(Path(__file__).with_name("guard.py")), str(folder)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0
    )


def _end_group_with(front_end: subprocess.Popen[bytes], group: int) -> None:
    """Kill the group when the front end exits. Else its engine keeps the socket; requests hang."""
    front_end.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _last_error(log_file: Path, start: int) -> str:
    try:
        with log_file.open("rb") as file:
            file.seek(max(start, log_file.stat().st_size - LOG_TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError as error:  # a failing disk may be why the server is down
        return f"its log cannot be read ({error.strerror})"
    lines = [line for line in text.splitlines() if not any(n in line for n in _NOT_CAUSES)]
    causes = [match[1] for match in map(_ERROR_LINE.search, lines) if match]
    return causes[-1][:600].rstrip(".") if causes else ""


@contextlib.asynccontextmanager
async def open_servers(
    options: ServerOptions, make_own: Callable[[], Iterable[OwnedServer]]
) -> AsyncIterator[list[Server]]:
    """Yield the servers unstarted, since a finished job needs none. Owned ones stop on exit."""
    raise_open_file_limit()  # every request in flight holds a socket
    remote = [RemoteServer(url, options) for url in dict.fromkeys(options.base_url)]
    servers: Iterable[Server] = remote or make_own()
    async with contextlib.AsyncExitStack() as stack:
        entered = [await stack.enter_async_context(server) for server in servers]
        for server in entered:  # these run first, so that the servers stop side by side
            if isinstance(server, OwnedServer):
                stack.callback(server.begin_to_stop)
        yield entered
