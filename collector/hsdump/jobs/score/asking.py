"""Sends questions to the server pool, and keeps each reply's rounds and seconds."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsdump.common.errors import EngineDownError, HsdumpError, UsageError
from hsdump.common.tasks import cancel_all, run_all
from hsdump.common.terminal import Progress, log
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.client import RefusedError
from hsdump.jobs.driver import PoolDriver
from hsdump.jobs.generate.endpoint import Endpoint, WrongReplyError
from hsdump.jobs.generate.prompts import Prompter
from hsdump.jobs.generate.reply_driver import COMEBACK_SECONDS, SCRAPE_SECONDS
from hsdump.jobs.options import DriverOptions
from hsdump.jobs.pool import ServerState, WorkItem
from hsdump.jobs.score.options import ScoreConfig
from hsdump.jobs.score.prompts import Question

ROUND_METRICS = "--per-request-spec-decode-metrics", "detailed"
MAX_RESTARTS = 2
Numbered = tuple[int, Question]


@dataclass(frozen=True)
class ServedReply:
    question: Question
    ids: list[int]
    seconds: float
    num_drafts: int  # the most in a round; 0 without a drafter
    accepted: np.ndarray  # in each round
    drafted: np.ndarray

    @property
    def anchors(self) -> np.ndarray:
        """For each round, the index of the token that it drafts from, prompt included."""
        gains = self.accepted + 1
        return np.asarray(len(self.question.ids) + gains.cumsum() - gains)

    @property
    def is_all_rounds(self) -> bool:
        """Whether every step but the first had drafts. Else `anchors` are too small."""
        written = 1 + (self.accepted + 1).cumsum()  # the last round may go past the reply's end
        return bool(len(written) and [1, *written][-2] < len(self.ids) <= written[-1])


class Asker(PoolDriver[Endpoint, Numbered]):
    def __init__(
        self, servers: Sequence[Server], config: ScoreConfig, prompter: Prompter, *, drafts: bool
    ) -> None:
        """`drafts` says whether the servers have a drafter."""
        self.endpoints, self._started = list(map(Endpoint, servers)), list[Endpoint]()
        options = DriverOptions(max_restarts=MAX_RESTARTS, grace=0)
        super().__init__(self.endpoints, options, config.timeout, None)
        self.out_of_restarts = ""
        self._config, self._prompter, self._drafts = config, prompter, drafts
        self._sampling = {"temperature": 0.0} | config.given_sampling()
        self._num_open = 0
        self.left_out = Counter[str]()

    async def ask(
        self,
        questions: Sequence[Question],
        title: str | None,
        *,
        concurrency: int | None = None,
        max_tokens: int | None = None,
    ) -> list[ServedReply]:
        """Return the replies in order, under a progress bar if there is a `title`.

        With `concurrency`, the questions repeat to keep that many in flight until the last reply.
        """
        self._concurrency, self._max_tokens = concurrency, max_tokens or self._config.max_tokens
        self._num_wanted = self._num_open = len(questions)
        self._replies: dict[int, ServedReply] = {}
        self._progress = Progress(
            len(questions), desc=title, unit="reply", leave=False, disable=None if title else True
        )
        work = enumerate(itertools.cycle(questions) if concurrency else questions)
        scraping = [] if concurrency else [asyncio.create_task(self._scrape())]
        try:
            if await self.drive(work):
                raise HsdumpError("scoring was stopped before it had all its replies")
        finally:
            self._progress.close()
            await cancel_all(scraping)
        if not self._replies:
            raise HsdumpError(f"no prompt got a reply: {self._last_fault}")
        return [self._replies[number] for number in sorted(self._replies)]

    @property
    def is_open(self) -> bool:
        return not self.is_overdue

    @property
    def is_overdue(self) -> bool:
        return self._stop.requested or not self._num_open

    async def start(self, server: Endpoint) -> None:
        await server.start()
        await self._prompter.check(server)
        self._started.append(server)

    async def restart(self, server: Endpoint) -> None:
        if self._concurrency:
            raise EngineDownError("the server died while its speed was measured")
        await server.server.restart(min(self._config.timeout, COMEBACK_SECONDS))

    def has_room(self, server: Endpoint, num_in_flight: int) -> bool:
        limit = self._concurrency or self._config.max_inflight or server.window.limit
        return num_in_flight < limit

    async def attempt(self, item: WorkItem[Numbered], state: ServerState[Endpoint]) -> bool:
        (number, question), endpoint, config = item.work, state.server, self._config
        self._progress.start()
        room = endpoint.context - len(question.ids)
        if room < 2:
            return self._leave_out(number, "too_long", "it fills the server's --max-model-len")
        fields = config.dealt(self._sampling, question.number)
        fields |= {"max_tokens": min(self._max_tokens, room), "seed": config.seed_for(0, number)}
        started = time.perf_counter()
        try:
            choice = await endpoint.complete(question.ids, **fields)
        except (RefusedError, WrongReplyError) as error:
            return self._leave_out(number, "refused", str(error))
        seconds = time.perf_counter() - started
        endpoint.window.finished(1)
        state.succeeded()
        if number < self._num_wanted:
            rounds = self._rounds(choice, endpoint)
            self._replies[number] = ServedReply(question, choice["token_ids"], seconds, *rounds)
            self._count(number)
        return True

    async def blame(self, work: Numbered, error: EngineDownError) -> bool:
        return self._leave_out(work[0], "crash", f"the server died of it alone: {error}")

    def _rounds(
        self, choice: dict[str, Any], endpoint: Endpoint
    ) -> tuple[int, np.ndarray, np.ndarray]:
        metrics = (choice["metrics"] or {}).get("speculative_decoding") or {}
        accepted = metrics.get("per_step_accepted") or []
        is_missing = not metrics and len(choice["token_ids"]) > 1
        if self._drafts and (is_missing or len(accepted) != metrics.get("num_spec_steps", 0)):
            raise UsageError(
                f"{endpoint.client.name} does not report its rounds of drafting: start it with "
                f"--speculative-config and {' '.join(ROUND_METRICS)}"
            )
        # From vLLM 0.36 on, a round may verify only some of its drafts.
        drafted = metrics.get("per_step_verified") or metrics.get("per_step_drafted") or []
        return metrics.get("num_spec_tokens", 0), np.array(accepted, int), np.array(drafted, int)

    def _leave_out(self, number: int, reason: str, detail: str) -> bool:
        if not self._concurrency:
            if not self.left_out[reason]:
                log(f"A prompt is left out ({reason}): {detail}")
            self.left_out[reason] += 1
        self._last_fault = detail
        self._count(number)
        return True

    def _count(self, number: int) -> None:
        if number < self._num_wanted:
            self._num_open -= 1
            self._progress.advance(1)

    async def _scrape(self) -> None:
        while True:
            await asyncio.sleep(SCRAPE_SECONDS)
            await run_all(endpoint.window.scrape() for endpoint in self._started)
