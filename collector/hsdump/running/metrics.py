"""`--metrics-port`: what `status --watch` shows, for Prometheus."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hsdump.config import MetricsOptions
from hsdump.core.errors import HsdumpError, UsageError
from hsdump.dump.status import STATUSES
from hsdump.running.watching import Monitor


@contextlib.contextmanager
def serving_metrics(monitor: Monitor, options: MetricsOptions) -> Iterator[None]:
    host, port = options.metrics_host, options.metrics_port
    if port is None:
        yield
        return
    registry = CollectorRegistry()
    registry.register(_JobCollector(monitor))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot serve metrics on {host}:{port} ({error}): check --metrics-port and "
            "--metrics-host"
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


class _JobCollector(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            snapshot = self._monitor.snapshot()
        except (HsdumpError, OSError):  # as while a new dump is being planned
            return
        status = snapshot.status
        rows = {name: getattr(status, name) for name in STATUSES}
        failed = {reason: t.count for reason, t in status.reasons.get("failed", {}).items()}
        rates: dict[str, float] = defaultdict(float)
        for worker in snapshot.workers:
            rates[worker.name] += worker.tokens_per_second
        yield _labelled("rows", "Input rows.", "status", rows)
        yield _labelled("failed_rows", "Rows that an engine failed on.", "reason", failed)
        yield _labelled("worker_tokens_per_second", "Over the last minute.", "worker", rates)
        for name, text, value in [
            ("planned_tokens", "Tokens in the plan.", status.planned_tokens),
            ("dumped_tokens", "Tokens committed.", status.tokens),
            ("dumped_bytes", "Bytes committed.", status.bytes),
            ("done_ratio", "The share of the planned tokens that is done.", snapshot.share_done),
            ("workers", "Processes at work on the dump.", len(snapshot.workers)),
            ("remaining_seconds", "Time left at the present rate.", snapshot.seconds_left),
        ]:
            if value is not None:
                yield GaugeMetricFamily(f"hsdump_{name}", text, value)


def _labelled(name: str, text: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"hsdump_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
