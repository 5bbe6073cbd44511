"""Prometheus metrics of a running batch: its own counts, then the engine's."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from hsdump.jobs.generate.job import GenerationJob
from hsdump.jobs.generate.progress import METRICS_SECONDS, engine_metrics
from hsdump.jobs.prometheus import gauge, gauges, serving_metrics


def serving_batch_metrics(
    job: GenerationJob, host: str, port: int
) -> contextlib.AbstractContextManager[None]:
    collect = partial(_collect, job, asyncio.get_running_loop())
    return serving_metrics(collect, host, port, "choose another --port")


def _collect(job: GenerationJob, loop: asyncio.AbstractEventLoop) -> Iterator[Metric]:
    rows = {status: getattr(job.summary, status) for status in ("done", "failed", "pending")}
    yield gauges("batch_rows", "Input rows by status.", "status", rows)
    yield gauge("batch_output_tokens", "Tokens saved in this run.", job.summary.gen_tokens)
    # Several servers would repeat each other's series; those can be scraped directly.
    if len(job.endpoints) == 1:
        with contextlib.suppress(
            TimeoutError, RuntimeError, ValueError
        ):  # the batch may have ended
            asking = asyncio.run_coroutine_threadsafe(engine_metrics(job.endpoints[0]), loop)
            yield from text_string_to_metric_families(asking.result(2 * METRICS_SECONDS))
