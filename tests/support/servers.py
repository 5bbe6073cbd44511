"""Servers for tests, on loopback: real vLLM, and a thread for a stand-in."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from hsdump.core.options import ModelOptions
from hsdump.servers.vllm_command import serve_command, serve_environment

START_SECONDS = 900
# One unpinned thread: by default vLLM takes every core and spins on them.
ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Server:
    model: str
    url: str  # ends in /v1
    channel_dir: Path
    log_file: Path

    @property
    def flags(self):
        """What `run` and `send` need to use it."""
        return ["--base-url", self.url, "--channel-dir", str(self.channel_dir)]

    @property
    def options(self):
        """The same for RunConfig, with the model."""
        return {"model": self.model, "base_url": self.url, "channel_dir": self.channel_dir}

    def metric(self, name):
        with urllib.request.urlopen(self.url.removesuffix("/v1") + "/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve(model, *flags, plugin=True, env=None):
    """`hsdump serve`, or stock vLLM without `plugin`."""
    port = free_port()
    args = [*map(str, flags), "--port", str(port)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        server = Server(
            str(model), f"http://127.0.0.1:{port}/v1", folder / "channel", folder / "log"
        )
        if plugin:
            command = [sys.executable, "-m", "hsdump", "serve", str(model), *args]
            command += ["--channel-dir", str(server.channel_dir)]
        else:
            command = serve_command(ModelOptions(model=model), args)
        with server.log_file.open("wb") as log:
            process = subprocess.Popen(
                command,
                env=serve_environment(args) | ENVIRONMENT | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            _await_health(server, process)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _await_health(server, process):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            urllib.request.urlopen(server.url.removesuffix("/v1") + "/health", timeout=5).close()
            return
        time.sleep(0.5)
    lines = server.log_file.read_text(errors="replace").splitlines()
    errors = [line for line in lines if "Error" in line]
    raise RuntimeError("vLLM did not start:\n" + "\n".join([*errors[:10], *lines[-30:]]))


@contextlib.contextmanager
def serve_app(app, **runner_options):
    """Serve an aiohttp application from a thread, and yield its address."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, shutdown_timeout=0.1, **runner_options)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
