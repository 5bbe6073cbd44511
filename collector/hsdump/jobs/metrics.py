"""`--metrics-port`: what `status --watch` shows, for Prometheus."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from prometheus_client import Metric

from hsdump.common.errors import HsdumpError
from hsdump.jobs.options import MetricsOptions
from hsdump.jobs.prometheus import gauge, gauges, serving_metrics
from hsdump.jobs.watching import Monitor
from hsdump.store.dump.status import STATUSES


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
    for name, text, value in [
        ("planned_tokens", "Tokens in the plan.", status.planned_tokens),
        ("dumped_tokens", "Tokens committed.", status.tokens),
        ("dumped_bytes", "Bytes committed.", status.bytes),
        ("done_ratio", "The share of the planned tokens that is done.", snapshot.share_done),
        ("workers", "Processes at work on the dump.", len(snapshot.workers)),
        ("remaining_seconds", "Time left at the present rate.", snapshot.seconds_left),
    ]:
        if value is not None:
            yield gauge(name, text, value)
