"""One timed pass of each contestant. Each returns its tokens, seconds and bytes written."""

import asyncio
import contextlib
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from fleet import Server
from safetensors import safe_open
from workloads import Workload

import hsdump
from hsdump.engines.vllm.client import Client
from hsdump.engines.vllm.engine import MAX_INFLIGHT
from hsdump.engines.vllm.plugin_setup import GPU_STEP_TOKENS

Pass = tuple[int, float, int]
NUM_SLOTS = 4


async def _send(
    server: Server,
    workload: Workload,
    extra: Callable[[int], dict] = lambda _: {},
    after: Callable[[int], None] = lambda _: None,
    in_flight: int | None = None,
) -> None:
    # Enough to fill eight steps. More would only delay the first one.
    enough = 8 * GPU_STEP_TOKENS * len(workload.prompts) // workload.num_tokens
    window = asyncio.Semaphore(in_flight or min(max(enough, 128), MAX_INFLIGHT))
    async with Client(server.live.url, timeout=60) as client:

        async def one(number: int, prompt: list[int]) -> None:
            body = {"model": str(server.model), "prompt": prompt, "max_tokens": 1, "temperature": 0}
            async with window:
                await client.post("/v1/completions", body | extra(number))
                after(number)

        await asyncio.gather(*(one(*pair) for pair in enumerate(workload.prompts)))


def prefill(server: Server, workload: Workload, _: Path) -> Pass:
    started = time.monotonic()
    asyncio.run(_send(server, workload))
    return workload.num_tokens, time.monotonic() - started, 0


def dump(server: Server, workload: Workload, out: Path, **options: object) -> Pass:
    result = hsdump.run(
        hsdump.RunConfig(
            model=server.model,
            input_file=workload.file(server.model.parent),
            output_dir=out,
            base_url=server.live.url,
            channel_dir=server.live.channel_dir,
            timeout=60,
            max_restarts=0,
            **options,
        )
    )
    if not result.complete or result.tokens != workload.num_tokens:
        raise RuntimeError(f"the dump is not whole: {result}")
    return result.tokens, result.seconds, result.bytes


@contextlib.contextmanager
def _flushing() -> Iterator[None]:
    """Sync all the while, which is a peer's best case, and once more at the end."""
    done = threading.Event()

    def loop() -> None:
        while not done.wait(0.05):
            os.sync()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        os.sync()
        thread.join()


def connector(server: Server, workload: Workload, out: Path, synced: bool = False) -> Pass:
    out.mkdir(parents=True)
    paths = [out / f"{number}.safetensors" for number in range(len(workload.prompts))]
    salt = os.urandom(8).hex()  # it shares prefixes within a pass, but not with the last one

    def extra(number: int) -> dict:
        return {
            "cache_salt": salt,
            "kv_transfer_params": {"hidden_states_path": str(paths[number])},
        }

    def holds(path: Path, prompt: list[int]) -> bool:
        size = len(prompt) * NUM_SLOTS * server.width * 2
        return path.exists() and path.stat().st_size > size

    started = time.monotonic()
    with _flushing() if synced else contextlib.nullcontext():
        asyncio.run(_send(server, workload, extra))
        for path, prompt in zip(paths, workload.prompts, strict=True):
            while not holds(path, prompt):  # it replies before it writes
                if time.monotonic() - started > 120:
                    raise RuntimeError(f"the connector did not write {path}")
                time.sleep(0.002)
    seconds = time.monotonic() - started
    for path, prompt in zip(paths, workload.prompts, strict=True):
        with safe_open(path, "pt") as file:
            if file.get_tensor("token_ids").tolist() != prompt:
                raise RuntimeError(f"{path} holds other tokens")
    return workload.num_tokens, seconds, sum(path.stat().st_size for path in paths)


def one_at_a_time(server: Server, workload: Workload, out: Path) -> Pass:
    """A re-creation: a plain request, then `.cpu()` and `torch.save` of states of that size."""
    out.mkdir(parents=True)
    states = torch.randn(8192, NUM_SLOTS * server.width, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()

    def save(number: int) -> None:
        torch.save({"states": states[: len(workload.prompts[number])].cpu()}, out / f"{number}.pt")

    started = time.monotonic()
    with _flushing():
        asyncio.run(_send(server, workload, after=save, in_flight=1))
    seconds = time.monotonic() - started
    return workload.num_tokens, seconds, sum(path.stat().st_size for path in out.iterdir())


def disk(server: Server, workload: Workload, out: Path) -> Pass:
    """The disk alone, in tokens of this model: 8 threads of 32 MiB direct writes, then a sync."""
    out.mkdir(parents=True)
    row_bytes, block = NUM_SLOTS * server.width * 2, 32 << 20
    count = workload.num_tokens * row_bytes // block
    data = mmap.mmap(-1, block)
    data.write(os.urandom(block))
    descriptor = os.open(out / "probe", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, count * block)
    started = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        size = sum(pool.map(lambda n: os.pwrite(descriptor, data, n * block), range(count)))
    os.fsync(descriptor)
    seconds = time.monotonic() - started
    os.close(descriptor)
    return size // row_bytes, seconds, size
