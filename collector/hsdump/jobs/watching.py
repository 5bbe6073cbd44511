"""The whole job's progress, for `status --watch` and --metrics-port, read from the dump."""

import contextlib
import datetime
import math
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from prometheus_client import Metric

from hsdump.common.errors import HsdumpError
from hsdump.common.outages import Patience
from hsdump.common.terminal import format_bytes, printable
from hsdump.jobs.activity import WorkerReport, live_workers
from hsdump.jobs.options import MetricsOptions
from hsdump.jobs.prometheus import gauge, gauges, serving_metrics
from hsdump.store.dump.status import STATUSES, Status, describe, status
from hsdump.store.replies.records import ReplyCounts
from hsdump.store.replies.status import by_status

REFRESH_SECONDS = 2.0
# Counting a large dump takes seconds, so a count is reused for this many times its duration.
COUNT_REUSE_FACTOR = 10
_CLEAR_SCREEN = "\x1b[H\x1b[J"


@dataclass(frozen=True)
class Snapshot:
    status: Status
    workers: list[WorkerReport]

    @property
    def regenerating(self) -> ReplyCounts | None:
        """The counts of the first stage, until it has ended."""
        replies = self.status.regenerated
        return replies if replies and replies.pending else None

    @property
    def share_done(self) -> float:
        """Of the stage that is under way."""
        if self.regenerating:
            return 1 - self.regenerating.pending / self.regenerating.rows
        return self.status.tokens / (self.status.planned_tokens or 1)

    @property
    def tokens_per_second(self) -> float:
        return sum(worker.tokens_per_second for worker in self.workers)

    @property
    def seconds_left(self) -> float | None:
        """The stage's time left at the present rate, or None while nothing is being done."""
        left, rate = self.status.planned_tokens - self.status.tokens, self.tokens_per_second
        if self.regenerating:
            left, rate = self.regenerating.pending, sum(w.rows_per_second for w in self.workers)
        return left / rate if rate else None


class Monitor:
    """Takes snapshots of a job, from any thread, and limits how often its dump is counted."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._count_again_at = float("-inf")

    def snapshot(self) -> Snapshot:
        with self._lock:
            started = time.monotonic()
            if started >= self._count_again_at:
                self._status = status(self._root)
                self._count_again_at = started + COUNT_REUSE_FACTOR * (time.monotonic() - started)
            return Snapshot(self._status, live_workers(self._root))


def watch(monitor: Monitor) -> None:
    """Print the job's state until no row is pending and no worker is left."""
    while True:
        snapshot = Patience(math.inf).call(monitor.snapshot)
        if sys.stdout.isatty():
            print(_CLEAR_SCREEN + render(snapshot, shutil.get_terminal_size().lines), flush=True)
        else:
            print(render(snapshot), end="\n\n", flush=True)
        if not snapshot.status.pending and not snapshot.workers:
            return
        time.sleep(REFRESH_SECONDS)


def render(snapshot: Snapshot, height: int | None = None) -> str:
    """Return the screen's text. The slowest workers come first, since not all may fit."""
    workers = sorted(snapshot.workers, key=lambda worker: worker.tokens_per_second)
    headline = f"{snapshot.share_done * 1000 // 1 / 10:.1f}% done"  # never rounded up to 100
    if snapshot.status.regenerated:
        headline = f"{'Regenerating' if snapshot.regenerating else 'Dumping'}: {headline}"
    if snapshot.seconds_left is not None:
        written = format_bytes(sum(worker.bytes_per_second for worker in workers))
        left = datetime.timedelta(seconds=round(min(snapshot.seconds_left, 1e9)))
        headline += f", {snapshot.tokens_per_second:,.0f} tokens/s"
        headline += f", {left} left" if snapshot.regenerating else f", {written}/s, {left} left"
    lines = [headline, *describe(snapshot.status).split("\n"), f"Workers: {len(workers):,}"]
    room = max(height - len(lines) - 2, 1) if height else len(workers)
    for worker in workers[:room]:
        rate = "starting" if worker.starting else f"{worker.tokens_per_second:,.0f} tokens/s"
        lines.append(f"  {printable(worker.name):<30} {rate:>20}")
    if len(workers) > room:
        lines.append(f"  and {len(workers) - room:,} faster")
    return "\n".join(lines)


def serving_job_metrics(
    monitor: Monitor, options: MetricsOptions
) -> contextlib.AbstractContextManager[None]:
    if options.metrics_port is None:
        return contextlib.nullcontext()
    address = options.metrics_host, options.metrics_port
    remedy = "check --metrics-port and --metrics-host"
    return serving_metrics(partial(_collect, monitor), *address, remedy)


def _collect(monitor: Monitor) -> Iterator[Metric]:
    try:
        snapshot = monitor.snapshot()
    except (HsdumpError, OSError):  # as while a new dump is being planned
        return
    status = snapshot.status
    rows = {name: getattr(status, name) for name in STATUSES}
    failed = {reason: t.count for reason, t in status.reasons.get("failed", {}).items()}
    rates: dict[str, float] = defaultdict(float)
    for worker in snapshot.workers:
        rates[worker.name] += worker.tokens_per_second
    yield gauges("rows", "Input rows.", "status", rows)
    yield gauges("failed_rows", "Rows that an engine failed on.", "reason", failed)
    yield gauges("worker_tokens_per_second", "Over the last minute.", "worker", rates)
    if status.regenerated:
        yield gauges("reply_rows", "Rows to regenerate.", "status", by_status(status.regenerated))
    for name, text, value in [
        ("planned_tokens", "Tokens in the plan.", status.planned_tokens),
        ("dumped_tokens", "Tokens committed.", status.tokens),
        ("dumped_bytes", "Bytes committed.", status.bytes),
        ("done_ratio", "The share of the present stage that is done.", snapshot.share_done),
        ("workers", "Processes at work on the dump.", len(snapshot.workers)),
        ("remaining_seconds", "Time left at the present rate.", snapshot.seconds_left),
    ]:
        if value is not None:
            yield gauge(name, text, value)
