"""Cold starts, in seconds from the launch of the process. Each has an empty compile cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contestants import prefill
from fleet import Server, launch
from workloads import Workload


def first_answer(server: Server, workload: Workload) -> float:
    """Of stock vLLM."""
    with tempfile.TemporaryDirectory(dir=server.model.parent) as cache:
        options = {"plugin": False, "env": {"VLLM_CACHE_ROOT": cache}, "log_file": server.log}
        started = time.monotonic()
        with launch(server.model, *server.args, **options) as server.live:
            server.live.wait()
            prefill(server, workload.head(1), Path())
            return time.monotonic() - started


def first_shard(server: Server, workload: Workload) -> float:
    """Of `hsdump run`, which plans, starts its own server and proves it."""
    work = server.model.parent
    with tempfile.TemporaryDirectory(dir=work) as folder, server.log.open("wb") as log:
        out, env = Path(folder, "dump"), os.environ | {"VLLM_CACHE_ROOT": f"{folder}/cache"}
        command = [sys.executable, "-m", "hsdump", "run", "--model", server.model]
        command += ["--input-file", workload.file(work), "--output-dir", out, "--", *server.args]
        started = time.monotonic()
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:
            while process.poll() is None and not any(out.glob("shards/*.safetensors")):
                time.sleep(0.05)
            seconds = time.monotonic() - started
        log.writelines(map(Path.read_bytes, out.glob("logs/*")))
    if process.returncode:
        raise RuntimeError(f"hsdump run ended with status {process.returncode}: see {server.log}")
    return seconds
