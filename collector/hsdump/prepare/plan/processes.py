"""Scanning batches of rows on every core, in order, with a bounded number in flight.

Workers are forked: they share the loaded tokenizer, start at once, and never import the caller's
script, which therefore needs no `__main__` guard.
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
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm import tqdm

from hsdump.common.errors import HsdumpError
from hsdump.common.tasks import num_cores
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.sources import Source

Batch = tuple[int, list[Record]]  # a source's number, and some of its rows

BATCH_ROWS = 64
_BATCH_CHARS = 2**20
_CHECK_SECONDS = 2


@dataclass(frozen=True)
class RowReader:
    sources: Sequence[Source]
    check: Callable[[], None] = lambda: None  # called now and then; it may raise to end the pass

    @property
    def files(self) -> list[str]:
        return [source.name for source in self.sources]

    def batches(
        self,
        title: str,
        rows_of: Callable[[int], Iterator[int]] | None = None,
        limit: int | None = None,
    ) -> Iterator[Batch]:
        """`rows_of` lists the rows of a source that are wanted, in order."""
        checked = time.monotonic()
        with tqdm(desc=title, unit=" rows", disable=None, leave=False) as bar:
            for number, source in enumerate(self.sources):
                records = _only(source.records(), rows_of(number)) if rows_of else source.records()
                for batch in _batched(source.name, itertools.islice(records, limit)):
                    yield number, batch
                    bar.update(len(batch))
                    limit = None if limit is None else limit - len(batch)
                    if time.monotonic() - checked > _CHECK_SECONDS:
                        self.check()
                        checked = time.monotonic()
                if limit == 0:
                    return


def _only(records: Iterator[Record], rows: Iterator[int]) -> Iterator[Record]:
    at = 0
    for row in rows:
        if (record := next(itertools.islice(records, row - at, None), None)) is None:
            raise OSError("it has become shorter while it was read")
        yield record
        at = row + 1


def _batched(name: str, records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, chars = [], 0
    try:
        for record in records:
            batch.append(record)
            chars += record.size
            if len(batch) >= BATCH_ROWS or chars >= _BATCH_CHARS:
                yield batch
                batch, chars = [], 0
    except OSError as error:  # the caller would report it as a failed write
        raise HsdumpError(
            f"cannot read {name}: {error.strerror or error}. Mend that and run the same command "
            "again"
        ) from error
    if batch:
        yield batch


T = TypeVar("T")

BATCHES_WITHOUT_POOL = 4
_BATCHES_PER_WORKER = 3
_PARENTS_SIGNALS = {signal.SIGINT, signal.SIGUSR1}
_scanner: Callable[[Batch], Any]  # in a worker


def scanning(
    scanner: Callable[[Batch], T], batches: Iterable[Batch]
) -> contextlib.AbstractContextManager[Iterator[tuple[Batch, T]]]:
    """Gives each batch with its result. The workers end with the block."""
    return contextlib.closing(_scan_all(scanner, batches))


def _scan_all(
    scanner: Callable[[Batch], T], batches: Iterable[Batch]
) -> Generator[tuple[Batch, T], None, None]:
    batches = iter(batches)
    workers = num_cores()
    alone = workers == 1 or multiprocessing.current_process().daemon  # which may not fork
    with _no_tokenizer_threads():
        for batch in itertools.islice(batches, None if alone else BATCHES_WITHOUT_POOL):
            yield batch, scanner(batch)
        if (first := next(batches, None)) is not None:
            yield from _scan_in_pool(scanner, itertools.chain([first], batches), workers)


def _scan_in_pool(
    scanner: Callable[[Batch], T], batches: Iterable[Batch], workers: int
) -> Iterator[tuple[Batch, T]]:
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (scanner, os.getpid()))
    window: deque[tuple[Batch, Future[T]]] = deque()
    try:
        _fork_workers(pool)
        for batch in batches:
            window.append((batch, pool.submit(_scan, batch)))
            if len(window) > workers * _BATCHES_PER_WORKER:
                done, future = window.popleft()
                yield done, future.result()
        for done, future in window:
            yield done, future.result()
    except BrokenProcessPool:
        raise HsdumpError(
            "a tokenizing process was killed, most likely for lack of memory. Run the same command "
            "again, with more memory or on fewer cores (taskset)"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _fork_workers(pool: ProcessPoolExecutor) -> None:
    """The first task forks them all. Ctrl-C is held back until they ignore it."""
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
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _scan(batch: Batch) -> Any:
    return _scanner(batch)


@contextlib.contextmanager
def _no_tokenizer_threads() -> Iterator[None]:
    """The tokenizer's own thread pool does not survive a fork."""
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
