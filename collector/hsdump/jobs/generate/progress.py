"""A generation job's counts, and the progress log that reports them every minute."""

import asyncio
import contextlib
import json
import re
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from hsdump.common.errors import HsdumpError
from hsdump.common.terminal import log
from hsdump.jobs.generate.endpoint import Endpoint
from hsdump.jobs.generate.journal import append_line
from hsdump.jobs.generate.rows import Outcome

LOG_SECONDS: float = 60
METRICS_SECONDS = 5
_GAUGES = re.compile(
    r"^vllm:(num_requests_running|num_requests_waiting|kv_cache_usage_perc)\{.*\} (\S+)$", re.M
)


@dataclass
class GenerationSummary:
    """Input rows by status: done + skipped + invalid + failed + pending = rows."""

    rows: int = 0
    done: int = 0  # earlier runs included
    skipped: int = 0
    invalid: int = 0
    failed: int = 0
    pending: int = 0
    # The rest is about this run alone.
    submitted: int = 0
    finished: int = 0
    gen_tokens: int = 0
    t0: float = field(default_factory=time.time)  # when the servers were ready
    seconds: float = 0.0
    tok_per_s: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)  # each command's own

    def exit_status(self, *, strict: bool = False) -> int:
        unusable = self.rows > 0 and self.done == 0
        return int(bool(self.failed or self.pending or unusable or (strict and self.invalid)))


class ReplyStats:
    """Adds answered rows to the summary, and makes the lines of the progress log."""

    def __init__(self, summary: GenerationSummary, deadline: float | None) -> None:
        self._summary, self._deadline = summary, deadline
        self._lengths: Counter[int] = Counter()  # no more entries than the context has tokens
        self._answered: Counter[bool | None] = Counter()
        self._looped = 0

    def add(self, outcome: Outcome) -> None:
        summary = self._summary
        summary.finished += 1
        for name, count in outcome.counts.items():
            summary.counts[name] = summary.counts.get(name, 0) + count
        for sample in outcome.samples:
            summary.gen_tokens += sample.tokens
            self._lengths[sample.tokens] += 1
            self._answered[sample.answered] += 1
            self._looped += not sample.closed

    def line(self, submitted: int, in_flight: int) -> dict[str, Any]:
        now, summary = time.time(), self._summary
        parsed = self._answered[True] + self._answered[False]
        return {
            "time": time.strftime("%H:%M:%S"),
            "elapsed_min": round((now - summary.t0) / 60, 1),
            "submitted": submitted,
            "finished": summary.finished,
            "in_flight": in_flight,
            "gen_tokens": summary.gen_tokens,
            "tok_per_s": round(summary.gen_tokens / max(now - summary.t0, 1e-9)),
            "chain_tokens_median": self._quantile(0.5),
            "chain_tokens_p90": self._quantile(0.9),
            "chain_tokens_max": max(self._lengths, default=0),
            "parse_rate": self._answered[True] / parsed if parsed else None,
            "looped": self._looped,
            "minutes_to_deadline": self._deadline and round((self._deadline - now) / 60, 1),
        }

    def _quantile(self, share: float) -> float:
        if not self._lengths:
            return 0
        lengths = sorted(self._lengths)
        ends = list(accumulate(self._lengths[length] for length in lengths))
        rank, fraction = divmod(share * (ends[-1] - 1), 1)
        low, high = (lengths[bisect_right(ends, min(at, ends[-1] - 1))] for at in (rank, rank + 1))
        return round(low + (high - low) * fraction, 1)


async def keep_log(
    path: Path, line: Callable[[], dict[str, Any]], endpoints: Sequence[Endpoint]
) -> None:
    while True:
        await asyncio.sleep(LOG_SECONDS)
        fields = line()
        log(f"progress {json.dumps(fields)}")
        with contextlib.suppress(HsdumpError):  # writing the output will report a full disk
            append_line(path, fields)
        for endpoint in endpoints:
            if gauges := _GAUGES.findall(await engine_metrics(endpoint)):
                log(f"{endpoint.client.name}: " + ", ".join(map(" ".join, gauges)))


async def engine_metrics(endpoint: Endpoint) -> str:
    """The server's Prometheus text, or nothing."""
    with contextlib.suppress(HsdumpError, TimeoutError):
        async with asyncio.timeout(METRICS_SECONDS):
            text = await endpoint.client.get("/metrics")
            return text if isinstance(text, str) else ""
    return ""
