"""Running a function over batches of rows on every core, with results in input order.

Workers are forked: they share the loaded tokenizer, start at once, and never import the caller's
script, which therefore needs no `__main__` guard. Only a few batches per worker are in flight.
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from hsdump.common.errors import HsdumpError
from hsdump.common.tasks import num_cores
from hsdump.prepare.plan.batches import Batch

T = TypeVar("T")

BATCHES_WITHOUT_POOL = 4  # a small input is done before a pool would have started
_BATCHES_PER_WORKER = 3
_PARENTS_SIGNALS = {signal.SIGINT, signal.SIGUSR1}
_scanner: Callable[[Batch], Any]  # set only in a worker


def scanning(
    scanner: Callable[[Batch], T], batches: Iterable[Batch]
) -> contextlib.AbstractContextManager[Iterator[tuple[Batch, T]]]:
    """Open an iterator of each batch with its result. The workers exit when the block ends."""
    return contextlib.closing(_scan_all(scanner, batches))


def _scan_all(
    scanner: Callable[[Batch], T], batches: Iterable[Batch]
) -> Generator[tuple[Batch, T], None, None]:
    batches = iter(batches)
    workers = num_cores()
    no_pool = workers == 1 or multiprocessing.current_process().daemon  # a daemon may not fork
    with _no_tokenizer_threads():
        for batch in itertools.islice(batches, None if no_pool else BATCHES_WITHOUT_POOL):
            yield batch, scanner(batch)
        first = next(batches, None)
        if first is not None:
            yield from _scan_in_pool(scanner, itertools.chain([first], batches), workers)


def _scan_in_pool(
    scanner: Callable[[Batch], T], batches: Iterable[Batch], workers: int
) -> Iterator[tuple[Batch, T]]:
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (scanner, os.getpid()))
    in_flight: deque[tuple[Batch, Future[T]]] = deque()
    try:
        _fork_workers(pool)
        for batch in batches:
            in_flight.append((batch, pool.submit(_scan, batch)))
            if len(in_flight) > workers * _BATCHES_PER_WORKER:
                done, future = in_flight.popleft()
                yield done, future.result()
        for done, future in in_flight:
            yield done, future.result()
    except BrokenProcessPool:
        raise HsdumpError(
            "a tokenizing process was killed, most likely for lack of memory. Run the same command "
            "again, with more memory or on fewer cores (taskset)"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _fork_workers(pool: ProcessPoolExecutor) -> None:
    """Fork the workers by submitting a first task. Ctrl-C is blocked until they ignore it."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENTS_SIGNALS)
    try:
        with warnings.catch_warnings():
            # Python warns of other threads' locks; workers use nothing that those threads hold.
            warnings.simplefilter("ignore", DeprecationWarning)
            pool.submit(int)
    except OSError as error:
        for worker in pool._processes.values():
            worker.kill()
        raise HsdumpError(
            f"cannot start the tokenizing processes: {error.strerror}. Run on fewer cores (taskset)"
        ) from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _start_worker(scanner: Callable[[Batch], Any], parent: int) -> None:
    global _scanner
    _scanner = scanner
    gc.freeze()  # a collection would copy every inherited page that it visits
    # Image processors run on torch, whose threads do not survive a fork.
    os.environ["OMP_NUM_THREADS"] = "1"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in _PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _scan(batch: Batch) -> Any:
    return _scanner(batch)


@contextlib.contextmanager
def _no_tokenizer_threads() -> Iterator[None]:
    """Turn off the tokenizer's own thread pool, which does not survive a fork."""
    name = "TOKENIZERS_PARALLELISM"
    before = os.environ.get(name)
    os.environ[name] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
