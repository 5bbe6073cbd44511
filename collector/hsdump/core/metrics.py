"""Serving metrics for Prometheus."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hsdump.core.errors import UsageError


class _Collector(Collector):
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()


@contextlib.contextmanager
def serving_metrics(
    collect: Callable[[], Iterable[Metric]], host: str, port: int, remedy: str
) -> Iterator[None]:
    """Each scrape calls `collect`, on a thread of its own."""
    registry = CollectorRegistry()
    registry.register(_Collector(collect))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot serve metrics on {host}:{port} ({error}): {remedy}") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"hsdump_{name}", text, value)


def gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"hsdump_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
