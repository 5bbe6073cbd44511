"""A worker's progress: its bar, and the report file from which other nodes read its rate.

The reports are for display, and tell a worker whom to wait for. No decision about what is stored
depends on them.
"""

import contextlib
import os
import re
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict

from hsdump.common.commit import make_folder, remove_idle
from hsdump.common.errors import OutageError
from hsdump.common.outages import list_folder, read_if_present, unless_outage
from hsdump.common.terminal import Progress, format_bytes
from hsdump.store.dump.names import WORKERS
from hsdump.store.dump.ownership import STALE_SECONDS
from hsdump.store.writer.order import Order, Receipt

DUMP, REGENERATE = "dump", "regenerate"  # the stages
LOG_FILE_INTERVAL_SECONDS = 30  # between updates of the bar, when stderr is not a terminal
REPORT_SECONDS = 5.0
RATE_SAMPLES = 13  # rates are means over the last minute
_REPORT_NAME = re.compile(r"[0-9a-f]{16}(\.tmp)?")


class StageCost(NamedTuple):
    tokens: int
    gpu_seconds: float


class StageProgress(Progress):
    """What one process has done of a stage. Ray adds its actors' TOTALS up."""

    stage: ClassVar[str]
    TOTALS: ClassVar[tuple[str, ...]]
    tokens = bytes = num_gpus = 0
    seconds = 0.0  # from the first request to the last result

    def hide(self) -> None:
        self._style["disable"] = True

    def counters(self) -> tuple[int, int, int]:
        """Return the tokens, bytes and input rows so far, from which the rates are reported."""
        return self.position, self.bytes, 0

    def costs(self) -> dict[str, StageCost]:
        cost = StageCost(self.tokens, self.seconds * self.num_gpus)
        return {self.stage: cost} if self.tokens else {}


class DumpProgress(StageProgress):
    """The bar counts tokens as they are computed, and the totals count them once committed."""

    stage = DUMP
    TOTALS = "conversations", "tokens", "computed_tokens", "bytes"

    def __init__(self, total_tokens: int | None = None, *, quiet: bool = False) -> None:
        super().__init__(
            total_tokens,
            unit=" tokens",
            unit_scale=True,
            smoothing=0.05,
            mininterval=0.2 if sys.stderr.isatty() else LOG_FILE_INTERVAL_SECONDS,
            postfix="0 B/s",
            disable=quiet,
        )
        self.conversations = 0
        self.computed_tokens = 0  # fewer than `tokens` where prefixes were cached
        self.failed = 0

    def committed(self, order: Order, receipt: Receipt) -> None:
        self.conversations += len(order.conversations)
        self.tokens += order.num_tokens
        self.computed_tokens += receipt.computed_tokens
        self.bytes += receipt.bytes
        self.seconds = self.elapsed
        self.annotate(f"{format_bytes(self.bytes / self.seconds)}/s")


class WorkerReport(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    name: str
    written_at: float
    starting: bool  # its engines are loading
    tokens_per_second: float
    bytes_per_second: float
    stage: str = DUMP
    rows_per_second: float = 0


@contextlib.contextmanager
def reporting(
    root: Path, progress: StageProgress, timeout: float = 0, interval: float = REPORT_SECONDS
) -> Iterator[None]:
    """Rewrite this process's report every `interval` s, in a thread, as the disk may be slow.

    A silent worker's report is left for `timeout` s, since its node may only be cut off.
    """
    done = threading.Event()
    arguments = root / WORKERS, progress, max(timeout, STALE_SECONDS), interval, done
    thread = threading.Thread(target=_report, args=arguments, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(interval)


def _report(
    folder: Path, progress: StageProgress, kept_for: float, interval: float, done: threading.Event
) -> None:
    name = f"{socket.gethostname()}:{os.getpid()}"
    path = folder / os.urandom(8).hex()  # containers can share both a host name and a pid
    draft = path.with_suffix(".tmp")
    samples: deque[tuple[float, int, int, int]] = deque(maxlen=RATE_SAMPLES)
    _remove_stale(folder, kept_for)
    while not done.is_set():
        samples.append((time.monotonic(), *progress.counters()))
        seconds, tokens, size, rows = (b - a for a, b in zip(samples[0], samples[-1], strict=True))
        worker = WorkerReport(
            name=name,
            written_at=time.time(),
            starting=not progress.started,
            tokens_per_second=max(tokens, 0) / (seconds or 1),
            bytes_per_second=size / (seconds or 1),
            stage=progress.stage,
            rows_per_second=rows / (seconds or 1),
        )
        if worker.starting:  # keep the start-up time out of the rates
            samples = deque([samples[-1]], RATE_SAMPLES)
        with contextlib.suppress(OSError, OutageError):
            make_folder(folder, durable=False)
            draft.write_text(worker.model_dump_json())
            draft.replace(path)
        done.wait(interval)
    for own in (path, draft):
        with contextlib.suppress(OSError):
            own.unlink()
    _remove_stale(folder, kept_for)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _report_files(folder: Path) -> list[Path]:
    with unless_outage(OSError):
        return [folder / name for name in list_folder(folder) if _REPORT_NAME.fullmatch(name)]
    return []


def _remove_stale(folder: Path, seconds: float) -> None:
    with contextlib.suppress(OutageError):
        remove_idle(_report_files(folder), seconds)


def recent_reports(root: Path, seconds: float = STALE_SECONDS) -> Iterator[WorkerReport]:
    """Yield the reports of the last `seconds`. Each is read only when it is asked for."""
    for path in _report_files(root / WORKERS):
        with unless_outage(OSError, ValueError):
            worker = WorkerReport.model_validate_json(read_if_present(path) or b"")
            if not path.suffix and abs(time.time() - worker.written_at) <= seconds:
                yield worker


def live_workers(root: Path) -> list[WorkerReport]:
    return sorted(recent_reports(root), key=lambda worker: worker.name)
