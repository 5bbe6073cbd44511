"""The outcome of checking one unit or file, and running many such checks at once."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from hsdump.core.errors import DamagedError, HsdumpError
from hsdump.states.stored import MismatchError

T = TypeVar("T")
R = TypeVar("R")
MAX_DEFAULT_WORKERS = 16


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)  # the files to blame; some may be missing
    mismatched: list[Path] = field(default_factory=list)  # whole, but not as the records say
    num_conversations: int = 0
    num_bytes: int = 0

    def blame(self, path: Path, fault: str) -> None:
        self.faults.append(fault)
        self.damaged.append(path)

    @contextlib.contextmanager
    def checking(self, path: Path) -> Iterator[None]:
        """Record what goes wrong inside as a fault of this file."""
        try:
            yield
        except MismatchError as error:
            self.faults.append(str(error))
            self.mismatched.append(path)
        except DamagedError as error:
            self.blame(path, str(error))
        except FileNotFoundError:
            self.blame(path, f"{path} is missing")
        except OSError as error:  # permissions or a sick mount: the file itself may be sound
            self.faults.append(f"{path} cannot be read: {error.strerror}")
        except HsdumpError:
            raise
        except Exception as error:  # damage can take any form, and must not end the check
            self.blame(path, f"{path} is damaged ({type(error).__name__}: {error})")


def check_all(
    check: Callable[[T], R], items: Sequence[T], workers: int | None, unit: str
) -> Iterator[R]:
    """Each item's result, in order, behind a progress bar. Reading and checksums free the GIL."""
    workers = workers or min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)
    pool = ThreadPoolExecutor(workers)
    futures = (pool.submit(check, item) for item in items)
    try:
        window = deque(itertools.islice(futures, 4 * workers))
        for _ in tqdm(items, desc="Verifying", unit=unit, disable=None, leave=False):
            window.extend(itertools.islice(futures, 1))
            yield window.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
