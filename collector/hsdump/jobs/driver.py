"""The driver: it sends each unit's orders to the engines, and retries or records what fails."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from hsdump.common.errors import EngineDownError, HsdumpError
from hsdump.common.outages import Patience
from hsdump.common.terminal import log
from hsdump.engines.base import CrashedOnError, Engine
from hsdump.jobs.activity import DumpProgress
from hsdump.jobs.options import DriverOptions
from hsdump.jobs.pool import S, ServerPool, ServerState, W, WorkItem, Workload
from hsdump.jobs.stopping import Stop
from hsdump.jobs.work import Work
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import OUTAGE, STORAGE, Fault, Order, Receipt

MAX_FAILED_ATTEMPTS = 3
LOGGED_FAILURES = 5


class PoolDriver(Workload[S, W]):
    """Sends work to a pool of servers, until a signal stops it."""

    def __init__(
        self, servers: Sequence[S], options: DriverOptions, timeout: float, stop: Stop | None
    ) -> None:
        """An outage of the files is waited out for `timeout` seconds."""
        self.max_restarts = options.max_restarts
        self.out_of_restarts = (
            f". --max-restarts ({options.max_restarts}) is used up: check the server's log, then "
            "run the same command again"
        )
        self._pool = ServerPool(servers, self)
        self._stop = stop or Stop(options.grace)
        self._patience = Patience(timeout, lambda: self._stop.overdue)

    async def drive(self, works: Iterable[W]) -> bool:
        """Do the work, as far as the deadline allows. Return whether a signal stopped that."""
        with self._stop.on_signals():
            await self._pool.run(works)
        return self._stop.requested

    @property
    def is_overdue(self) -> bool:
        return self._stop.overdue


class Driver(PoolDriver[Engine, Work]):
    max_failure_streak: float = 1000

    def __init__(
        self,
        engines: Sequence[Engine],
        options: DriverOptions,
        timeout: float,
        progress: DumpProgress,
        accept: Callable[[EngineRecord], EngineRecord] = lambda record: record,
        stop: Stop | None = None,
    ) -> None:
        """`accept` checks a started engine against the dump, and returns the dump's record."""
        super().__init__(engines, options, timeout, stop)
        self._deadline, self._progress, self._accept = options.deadline, progress, accept
        self._records: dict[Engine, EngineRecord] = {}
        self._num_preparing: Counter[Engine] = Counter()  # orders not yet sent to each engine
        self._failure_streak = 0
        self._durations: deque[float] = deque(maxlen=8)  # of the latest attempts

    def wake(self) -> None:
        """Tell the pool that new work has arrived."""
        self._pool.wake()

    @property
    def is_open(self) -> bool:
        next_unit_ends_at = time.time() + max(self._durations, default=0)
        return not self._stop.requested and next_unit_ends_at < (self._deadline or math.inf)

    async def start(self, server: Engine) -> None:
        await self._admit(server, await self._patience.wait_for(server.start))

    async def restart(self, server: Engine) -> None:
        await self._admit(server, await self._patience.wait_for(server.restart))

    def has_room(self, server: Engine, num_in_flight: int) -> bool:
        return not num_in_flight or (not self._num_preparing[server] and server.wants_more())

    async def attempt(self, item: WorkItem[Work], state: ServerState[Engine]) -> bool:
        return await self._patience.wait_for(partial(self._attempt, item, state))

    async def _attempt(self, item: WorkItem[Work], state: ServerState[Engine]) -> bool:
        work = item.work
        while order := await self._next_order(work, state.server):
            if work.crashed_before(order.conversations) and not item.is_isolated:
                item.limit = 1  # send it again, alone
                item.deaths += 1
                return False
            receipt = await self._dump(state.server, order, item.is_isolated)
            if receipt.error and work.work_around(receipt.error):
                continue
            if receipt.error:
                await self._note_failed_attempt(work, order, receipt.error)
                item.limit = 1
                return False
            for position, fault in receipt.faults.items():
                await self._give_up(work, order.conversations[position], fault)
            if not receipt.faults:
                work.written.add(order)
                self._progress.committed(order, receipt)
                self._failure_streak = 0
                state.succeeded()
        return True

    def is_known_crash(self, work: Work, error: EngineDownError) -> bool:
        return isinstance(error, CrashedOnError) and work.crashed_before([error.conversation])

    async def blame(self, work: Work, error: EngineDownError) -> bool:
        if isinstance(error, CrashedOnError):
            fault = Fault(reason="crash", detail=str(error))
            await self._patience.wait_for(partial(self._give_up, work, error.conversation, fault))
        return False

    async def _admit(self, engine: Engine, record: EngineRecord) -> None:
        self._records[engine] = await self._patience.wait_for(
            partial(asyncio.to_thread, self._accept, record)
        )
        self._progress.start()

    async def _next_order(self, work: Work, engine: Engine) -> Order | None:
        self._num_preparing[engine] += 1
        try:
            make = partial(work.next_order, self._records[engine])
            return await asyncio.to_thread(work.written.next_order, make)
        finally:
            self._num_preparing[engine] -= 1
            self._pool.wake()

    async def _dump(self, engine: Engine, order: Order, isolated: bool) -> Receipt:
        shown = kept = 0
        started = time.monotonic()

        def advance(tokens: int) -> None:
            nonlocal shown
            shown += tokens
            self._progress.advance(tokens)

        try:
            receipt = await engine.dump(order, advance, isolated)
            kept = 0 if receipt.error or receipt.faults else order.num_tokens
            self._durations.append(time.monotonic() - started)
            return receipt
        finally:
            self._progress.advance(kept - shown)  # a failed attempt moves the bar back

    async def _note_failed_attempt(self, work: Work, order: Order, fault: Fault) -> None:
        if fault.reason in (STORAGE, OUTAGE):
            raise fault.as_error()
        work.num_failed_attempts += 1
        log(f"An attempt at a unit failed: {fault.detail}")
        if work.num_failed_attempts >= MAX_FAILED_ATTEMPTS:
            for conversation in order.conversations:
                await self._give_up(work, conversation, fault)

    async def _give_up(self, work: Work, conversation: Conversation, fault: Fault) -> None:
        await asyncio.to_thread(work.give_up, conversation, fault)
        self._progress.failed += 1
        self._progress.advance(len(conversation))
        if self._progress.failed <= LOGGED_FAILURES:
            log(f"Conversation {conversation.id[:80]!r} failed ({fault.reason}): {fault.detail}")
        if conversation.index not in work.failed_before:
            self._failure_streak += 1
        if self._failure_streak >= self.max_failure_streak:
            raise HsdumpError(
                f"{self._failure_streak} conversations failed in a row: {fault.detail}"
            )
