"""Prometheus metrics of a running batch: its own counts, then the engine's."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from hsdump.core.errors import UsageError
from hsdump.generation.job import Job
from hsdump.generation.progress import GenerationSummary, engine_metrics


@contextlib.asynccontextmanager
async def serve_metrics(job: Job, host: str, port: int) -> AsyncIterator[None]:
    async def scrape(_: web.Request) -> web.Response:
        # Several servers would repeat each other's series; those can be scraped directly.
        engine = await engine_metrics(job.endpoints[0]) if len(job.endpoints) == 1 else ""
        return web.Response(text=_own_metrics(job.summary) + engine)

    app = web.Application()
    app.add_routes([web.get("/", scrape), web.get("/metrics", scrape)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise UsageError(
                f"cannot serve metrics on {host}:{port} ({error.strerror}); choose another --port"
            ) from None
        yield
    finally:
        await runner.cleanup()


def _own_metrics(summary: GenerationSummary) -> str:
    registry = CollectorRegistry()
    rows = Gauge("hsdump_batch_rows", "Input rows by status.", ["status"], registry=registry)
    for status in ("done", "failed", "pending"):
        rows.labels(status).set(getattr(summary, status))
    tokens = Gauge("hsdump_batch_output_tokens", "Tokens saved in this run.", registry=registry)
    tokens.set(summary.gen_tokens)
    return generate_latest(registry).decode()
