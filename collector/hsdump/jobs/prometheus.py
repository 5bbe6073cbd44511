"""Serving metrics for Prometheus."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from hsdump.common.errors import UsageError


class _Collector(Collector):
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()


@contextlib.contextmanager
def serving_metrics(
    collect: Callable[[], Iterable[Metric]], host: str, port: int, remedy: str
) -> Iterator[None]:
    """Serve metrics on a port. Each scrape calls `collect` in a thread of its own."""
    try:
        server, _ = start_http_server(port, host, _registry(collect))
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot serve metrics on {host}:{port} ({error}): {remedy}") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def metrics_text(collect: Callable[[], Iterable[Metric]]) -> bytes:
    """Return the body of a /metrics reply, for a program that has its own HTTP server."""
    return generate_latest(_registry(collect))


def _registry(collect: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(collect))
    return registry


def counter(name: str, text: str, value: float) -> Metric:
    return CounterMetricFamily(f"hsdump_{name}", text, value)


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"hsdump_{name}", text, value)


def gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"hsdump_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
