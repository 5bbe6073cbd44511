"""Running many checks at once."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")
MAX_DEFAULT_WORKERS = 16


def num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_all(
    check: Callable[[T], R], items: Sequence[T], workers: int | None = None, unit: str | None = None
) -> Iterator[R]:
    """Each item's result, in order, with a bar if they have a `unit`. Reading frees the GIL."""
    workers = workers or min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)
    pool = ThreadPoolExecutor(workers)
    futures = (pool.submit(check, item) for item in items)
    try:
        window = deque(itertools.islice(futures, 4 * workers))
        for _ in tqdm(
            items, "Checking", unit=unit or "", disable=None if unit else True, leave=False
        ):
            window.extend(itertools.islice(futures, 1))
            yield window.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
