"""Learns from a server's metrics how many requests its KV cache can hold as they grow.

vLLM starts a request whenever its prompt fits. When the replies then outgrow the cache, it drops
the youngest and computes them again later. A client that holds requests back avoids that.
"""

import asyncio
import contextlib
import re
from collections import defaultdict, deque
from statistics import fmean

from hsdump.common.errors import HsdumpError
from hsdump.engines.vllm.client import Client, RefusedError

WITHOUT_METRICS = 1024
MAX_PER_RANK = 2048  # twice what vLLM runs at most by default, so that it has the next ones at hand
FILL = 0.97  # of the cache
# A step with fewer requests takes as long as reading the weights does. Up to here, a fuller step
# gains more than the dropped requests cost.
FULL_STEP = 256
FIRST_GUESS = 512  # the tokens of a reply, until some have finished
SCRAPE_SECONDS = 5
_GAUGE = re.compile(
    r"^vllm:(num_requests_running|num_requests_waiting|kv_cache_usage_perc)\{.*\} (\S+)$", re.M
)
_CACHE_INFO = re.compile(r"^vllm:cache_config_info\{.*", re.M)


class RequestWindow:
    """How many requests to keep in flight on one server."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.metrics = ""  # the last scrape
        self.gauges: dict[str, list[float]] = {}  # for each data-parallel rank
        self.capacity = 0  # the tokens that the KV cache holds, if the server has said so
        self._has_metrics = True
        self._peaks = deque([0.0], maxlen=2)  # as shares of the cache
        self._latest = 0.0
        self._num_sent = self._guessed_tokens = self._num_finished = 0

    @property
    def limit(self) -> int:
        if not self.gauges:
            return WITHOUT_METRICS
        return max(self._fitting, min(2 * self._fitting, FULL_STEP * self._num_ranks))

    @property
    def _num_ranks(self) -> int:
        return len(self.gauges["kv_cache_usage_perc"])

    @property
    def _fitting(self) -> int:
        """The cache divided by the most that a running request has lately held on average.

        "Lately" is the last two turnovers, since replies of equal length peak together.
        """
        share = max(self._peaks)
        if len(self._peaks) == 1 and self.capacity and self._num_sent:
            share = max(share, self._guessed_tokens / self._num_sent / self.capacity)
        ceiling = MAX_PER_RANK * self._num_ranks
        return max(1, int(FILL / max(share, FILL / ceiling)))

    def sent(self, prompt_tokens: int, max_tokens: int) -> None:
        self._num_sent += 1
        self._guessed_tokens += prompt_tokens + min(max_tokens, FIRST_GUESS)

    def finished(self, num_requests: int) -> None:
        self._num_finished += num_requests
        if self._latest and self._num_finished >= self._fitting:
            self._num_finished = 0
            self._peaks.append(self._latest)

    async def scrape(self) -> None:
        """Read the server's metrics, unless it has shown that it has none. This never raises."""
        with contextlib.suppress(HsdumpError, TimeoutError):
            try:
                async with asyncio.timeout(SCRAPE_SECONDS):
                    text = await self._client.get("/metrics") if self._has_metrics else None
            except RefusedError:
                text = None
            self._has_metrics = isinstance(text, str)
            if isinstance(text, str):
                self.observe(text)

    def observe(self, metrics: str) -> None:
        gauges = defaultdict(list)
        for name, value in _GAUGE.findall(metrics):
            gauges[name].append(float(value))
        self.metrics = metrics
        if len(gauges) < 3:  # as under --disable-log-stats
            return
        self.gauges = dict(gauges)
        self.capacity = sum(map(_cache_tokens, _CACHE_INFO.findall(metrics)))
        running, waiting = sum(gauges["num_requests_running"]), sum(gauges["num_requests_waiting"])
        # While the window fills or drains, the requests in it are unusually young or old.
        if running and running + waiting >= 0.75 * self._fitting:
            self._latest = fmean(gauges["kv_cache_usage_perc"]) / running
            self._peaks[-1] = max(self._peaks[-1], self._latest)


def _cache_tokens(info: str) -> int:
    labels = {name: int(value) for name, value in re.findall(r'(\w+)="(\d+)"', info)}
    in_blocks = labels.get("num_gpu_blocks", 0) * labels.get("block_size", 0)
    return labels.get("kv_cache_size_tokens", in_blocks)  # older versions give only the blocks
