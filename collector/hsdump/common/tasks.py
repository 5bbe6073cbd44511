"""Running work concurrently, on threads and in asyncio."""

import asyncio
import contextlib
import itertools
import os
import resource
import signal
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")
MAX_DEFAULT_WORKERS = 16


def num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def raise_open_file_limit() -> int:
    """Raise this process's limit on open files as far as it may go, and return the limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def check_all(
    check: Callable[[T], R], items: Sequence[T], workers: int | None = None, unit: str | None = None
) -> Iterator[R]:
    """Run `check` on threads, and yield the results in order. A `unit` adds a progress bar."""
    workers = workers or min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)
    pool = ThreadPoolExecutor(workers)
    futures = (pool.submit(check, item) for item in items)
    try:
        window = deque(itertools.islice(futures, 4 * workers))
        hidden = None if unit else True  # None: shown only on a terminal
        for _ in tqdm(items, "Checking", unit=unit or "", disable=hidden, leave=False):
            window.extend(itertools.islice(futures, 1))
            yield window.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks and wait for their clean-up."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_all(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines concurrently, and return their results. The first error cancels the rest."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C end blocking code in a coroutine; asyncio would wait for the next `await`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but also works inside a running loop, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, work).result()
    return asyncio.run(work)
