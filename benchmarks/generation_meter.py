"""What limits a pass of generation.py: the GPU's load, each process's CPU, and vLLM's queue."""

import asyncio
import contextlib
import re
import shutil
import subprocess
import time
from collections import defaultdict
from statistics import fmean

import psutil

GPU_QUERY = "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits", "--id=0"


@contextlib.contextmanager
def gpu_load(into):
    if not shutil.which("nvidia-smi"):
        yield
        return
    smi = subprocess.Popen(["nvidia-smi", *GPU_QUERY, "-lms", "250"], stdout=subprocess.PIPE)
    try:
        yield
    finally:
        smi.terminate()
        samples = re.findall(rb"(\d+), (\d+)\n", smi.communicate()[0]) or [(0, 0)]
    into["gpu_percent"] = round(fmean(int(percent) for percent, _ in samples))
    into["gpu_mib"] = max(int(mib) for _, mib in samples)


@contextlib.contextmanager
def cpu_load(into):
    """Note the cores that each busy process takes. Python code can use one at most."""
    before, started = _cpu_seconds(), time.monotonic()
    yield
    seconds, into["cores"] = time.monotonic() - started, defaultdict(list)
    for (role, pid), used in _cpu_seconds().items():
        cores = (used - before.get((role, pid), 0)) / seconds
        if cores >= 0.05:
            into["cores"][role].append(round(cores, 2))


def _cpu_seconds():
    own = psutil.Process()
    seconds = {("client", own.pid): sum(own.cpu_times()[:2])}
    for child in own.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_engine = re.match("VLLM::(EngineCore|Worker)", " ".join(child.cmdline()))
            seconds["engines" if is_engine else "front_ends", child.pid] = sum(
                child.cpu_times()[:2]
            )
    return seconds


@contextlib.asynccontextmanager
async def server_load(into, endpoints):
    """Note the servers' mean load over time, from the metrics that hsdump itself reads."""
    samples = defaultdict(list)

    async def sample():
        while True:
            await asyncio.sleep(0.5)
            for endpoint in endpoints:
                samples["window"].append(endpoint.window.limit)
                for name, values in endpoint.window.gauges.items():
                    samples[name].append(sum(values))

    before, sampling = await _preemptions(endpoints), asyncio.create_task(sample())
    try:
        yield
    finally:
        sampling.cancel()
    into["per_server"] = {name: round(fmean(values), 2) for name, values in samples.items()}
    into["preemptions"] = round(await _preemptions(endpoints) - before)


async def _preemptions(endpoints):
    metrics = "\n".join([await endpoint.client.get("/metrics") for endpoint in endpoints])
    return sum(map(float, re.findall(r"^vllm:num_preemptions_total\{.*\} (\S+)$", metrics, re.M)))
