"""The one driver: deals units to engines, and decides what each fault costs."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from hsdump.capture.order import Order
from hsdump.capture.receipt import Fault, Receipt
from hsdump.config import DriverOptions
from hsdump.core.errors import EngineDownError, HsdumpError, StorageError
from hsdump.core.tasks import cancel_all
from hsdump.core.terminal import log
from hsdump.dump.engine_record import EngineRecord
from hsdump.engines.base import CrashedOnError, Engine
from hsdump.running.progress import Progress
from hsdump.running.stopping import Stop
from hsdump.running.work import Work
from hsdump.states.conversation import Conversation
from hsdump.states.norm import FinalNorm

TICK_SECONDS = 0.01
MAX_SETBACKS = 3
MAX_FAILURE_STREAK = 1000
LOGGED_FAILURES = 5


@dataclass
class _Lane:
    engine: Engine
    norm: FinalNorm | None = None
    deaths: int = 0  # since its last commit
    running: dict[asyncio.Task[None], Work] = field(default_factory=dict)


class Driver:
    def __init__(
        self,
        engines: Sequence[Engine],
        options: DriverOptions,
        progress: Progress,
        accept: Callable[[EngineRecord], EngineRecord] = lambda record: record,
    ) -> None:
        """`accept` checks a started engine against the dump, and returns the dump's record."""
        self._lanes = [_Lane(engine) for engine in engines]
        self._options, self._progress, self._accept = options, progress, accept
        self.stop = Stop(options.grace)
        self._queue: deque[Work] = deque()
        self._held = 0  # units that lanes have taken
        self._streak = 0
        self._durations: deque[float] = deque(maxlen=8)  # of the latest attempts

    async def drive(self, units: Iterable[Work]) -> None:
        """Return when every unit is settled, or when a stop or the deadline has drained the run."""
        self._units = iter(units)
        lanes = {asyncio.create_task(self._keep_alive(lane)): lane for lane in self._lanes}
        try:
            with self.stop.on_signals():
                while not self.stop.overdue and (self._held or self._has_work()):
                    ended, _ = await asyncio.wait(lanes, timeout=TICK_SECONDS)
                    for task in ended:
                        del lanes[task]
                        if not lanes or not isinstance(task.exception(), EngineDownError):
                            task.result()
                        log(f"Going on without one engine: {task.exception()}")
        finally:
            await cancel_all(lanes)

    def _has_work(self) -> bool:
        finish = time.time() + max(self._durations, default=0)  # of a unit taken now
        if self.stop.requested or finish >= (self._options.deadline or math.inf):
            return False
        if not self._queue and (work := next(self._units, None)):
            self._queue.append(work)
        return bool(self._queue)

    async def _keep_alive(self, lane: _Lane) -> None:
        """Ends only by an error."""
        record = await lane.engine.start()
        while True:
            try:
                lane.norm = (await asyncio.to_thread(self._accept, record)).norm
                self._progress.start()
                await self._feed(lane)
            except EngineDownError as error:
                lane.deaths += 1
                if lane.deaths > self._options.max_restarts:
                    raise EngineDownError(
                        f"{error}. --max-restarts ({self._options.max_restarts}) is used up: "
                        "check the server's log, then run the same command again"
                    ) from None
                log(f"{error}. Its units go back into the queue.")
                record = await lane.engine.restart()

    async def _feed(self, lane: _Lane) -> None:
        try:
            while True:
                for task in [task for task in lane.running if task.done()]:
                    task.result()
                    self._release(lane, task)
                if self._may_take(lane):
                    await self._take(lane)
                else:
                    await asyncio.sleep(TICK_SECONDS)
        finally:
            await cancel_all(lane.running)
            for task, work in list(lane.running.items()):
                work.careful = True  # one of its conversations may be what the engine died of
                self._queue.appendleft(work)
                self._release(lane, task)

    def _may_take(self, lane: _Lane) -> bool:
        if not self._has_work():
            return False
        alone = self._queue[0].careful or any(work.careful for work in lane.running.values())
        return not lane.running or (not alone and lane.engine.wants_more())

    async def _take(self, lane: _Lane) -> None:
        work, sent = self._queue.popleft(), asyncio.Event()
        self._held += 1
        lane.running[task := asyncio.create_task(self._settle(lane, work, sent))] = work
        task.add_done_callback(lambda _: sent.set())
        await sent.wait()
        await asyncio.sleep(0)  # the engine now counts this order in its load

    def _release(self, lane: _Lane, task: asyncio.Task[None]) -> None:
        del lane.running[task]
        self._held -= 1

    async def _settle(self, lane: _Lane, work: Work, sent: asyncio.Event) -> None:
        while order := await asyncio.to_thread(work.next_order, lane.norm):
            if work.careful and len(lane.running) > 1:
                self._queue.appendleft(work)  # it has to wait until it can run alone
                return
            sent.set()
            try:
                receipt = await self._attempt(lane.engine, order, work.careful)
            except CrashedOnError as error:
                culprit = order.conversations[error.slot]
                # One death can be chance. A second on the same conversation is not.
                if culprit.index in work.suspects:
                    await self._give_up(work, culprit, Fault(reason="crash", detail=str(error)))
                work.suspects.add(culprit.index)
                raise
            if receipt.error:
                await self._set_back(work, order, receipt.error)
            elif receipt.faults:
                for slot, fault in receipt.faults.items():
                    await self._give_up(work, order.conversations[slot], fault)
            else:
                self._progress.committed(order, receipt)
                lane.deaths = self._streak = 0

    async def _attempt(self, engine: Engine, order: Order, careful: bool) -> Receipt:
        shown = kept = 0
        started = time.monotonic()

        def advance(tokens: int) -> None:
            nonlocal shown
            shown += tokens
            self._progress.advance(tokens)

        try:
            receipt = await engine.dump(order, advance, careful)
            kept = 0 if receipt.error or receipt.faults else order.num_tokens
            self._durations.append(time.monotonic() - started)
            return receipt
        finally:
            self._progress.advance(kept - shown)

    async def _set_back(self, work: Work, order: Order, fault: Fault) -> None:
        if fault.reason == "storage":
            raise StorageError(fault.detail)
        work.setbacks += 1
        work.careful = True
        log(f"An attempt at a unit failed: {fault.detail}")
        if work.setbacks >= MAX_SETBACKS:
            for conversation in order.conversations:
                await self._give_up(work, conversation, fault)

    async def _give_up(self, work: Work, conversation: Conversation, fault: Fault) -> None:
        await asyncio.to_thread(work.give_up, conversation, fault)
        self._progress.failed += 1
        self._progress.advance(len(conversation))
        if self._progress.failed <= LOGGED_FAILURES:
            log(f"Conversation {conversation.id[:80]!r} failed ({fault.reason}): {fault.detail}")
        self._streak += conversation.index not in work.failed_before
        if self._streak >= MAX_FAILURE_STREAK:
            raise HsdumpError(f"{self._streak} conversations failed in a row: {fault.detail}")
