"""The one way that tests, benchmarks and examples start a server: real vLLM, or a stand-in."""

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

from hsdump.common.options import ModelOptions
from hsdump.engines.vllm.command import serve_command, serve_environment

START_SECONDS = 420
# The card may be shared.
SMALL_GPU_CACHE = ["--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.02"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    model: str
    url: str  # ends in /v1
    channel_dir: Path
    log_file: Path
    process: subprocess.Popen

    @property
    def flags(self):
        """What `run` and `send` need to use it."""
        return ["--base-url", self.url, "--channel-dir", str(self.channel_dir)]

    @property
    def options(self):
        """The same for RunConfig, with the model."""
        return {"model": self.model, "base_url": self.url, "channel_dir": self.channel_dir}

    def metric(self, name):
        lines = self._get("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def wait(self, seconds=START_SECONDS, other_nodes=()):
        """Return once it is ready."""
        deadline, nodes = time.monotonic() + seconds, [self, *other_nodes]
        while all(node.process.poll() is None for node in nodes) and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self._get("/health")
                return self
            time.sleep(0.25)
        logs = [node.log_file.read_text(errors="replace") for node in reversed(nodes)]
        lines = "".join(logs).splitlines()
        errors = [line for line in lines if "Error" in line]
        raise RuntimeError("vLLM did not start:\n" + "\n".join([*errors[:10], *lines[-30:]]))

    def _get(self, route):
        with _DIRECT.open(self.url.removesuffix("/v1") + route, timeout=60) as reply:
            return reply.read().decode()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def launch(model, *flags, plugin=True, env=None, log_file=None, channel_dir=None):
    """`hsdump serve` on loopback, or stock vLLM without `plugin`. It is not ready before `wait`."""
    port = free_port()
    args = [*map(str, flags), "--port", str(port)]
    with tempfile.TemporaryDirectory() as name:
        channel_dir, log_file = channel_dir or Path(name, "channel"), log_file or Path(name, "log")
        if plugin:
            command = [sys.executable, "-m", "hsdump", "serve", str(model), *args]
            command += ["--channel-dir", str(channel_dir)]
        else:
            command = serve_command(ModelOptions(model=model), args)
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                command,
                env=serve_environment(args) | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield Server(str(model), f"http://127.0.0.1:{port}/v1", channel_dir, log_file, process)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def serve(model, *flags, **options):
    """`launch`, and wait until it is ready."""
    with launch(model, *flags, **options) as server:
        yield server.wait()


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
