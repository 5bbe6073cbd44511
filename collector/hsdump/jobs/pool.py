"""The one server pool: it deals work to servers, restarts them, and finds work that kills them.

When a server dies, its work goes back into the queue. One death is chance, on pre-emptible nodes.
Work that sees a second is sent with less company each time, until it is alone on its server. If
that server dies too, the work is to blame.
"""

import asyncio
import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hsdump.common.errors import EngineDownError
from hsdump.common.tasks import cancel_all
from hsdump.common.terminal import log

S = TypeVar("S")  # a server, as a command sees it
W = TypeVar("W")  # a piece of work: a dump's unit, or a row to answer

TICK_SECONDS = 0.01  # how often deadlines and the servers' loads are looked at
NARROWING = 16  # a restart takes minutes, so a few large steps beat halving


@dataclass(order=True)
class Ticket(Generic[W]):
    number: int  # work that comes back is sent again in this order
    work: W = field(compare=False)
    deaths: int = 0  # of servers that had it
    limit: int | None = None  # the most work in flight on a server that has this

    @property
    def is_isolated(self) -> bool:
        return self.limit == 1


@dataclass(eq=False)
class Lane(Generic[S]):
    """A server, and what it has in flight."""

    server: S
    is_up: bool = False
    has_started: bool = False
    is_given_up: bool = False
    deaths: int = 0  # in a row, leaving out those that narrowed a search
    tickets: dict[asyncio.Task[Any], Ticket[Any]] = field(default_factory=dict)
    limits: dict[asyncio.Task[Any], int] = field(default_factory=dict)  # of those that have one

    def succeeded(self) -> None:
        self.deaths = 0


class Workload(ABC, Generic[S, W]):
    """What a command tells the pool. An EngineDownError from any of these means a dead server."""

    max_restarts: int  # of one server, in a row
    out_of_restarts = ""  # is added to the last death's message

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """False once nothing more may start. What is in flight is still awaited."""

    @property
    def is_overdue(self) -> bool:
        """True once what is in flight is to be cancelled."""
        return False

    @property
    def expects_more(self) -> bool:
        """True if the work's iterator may give more after it has run dry."""
        return False

    @property
    def takes_new_work(self) -> bool:
        """False while only work that has come back may start."""
        return True

    def is_known_killer(self, work: W, error: EngineDownError) -> bool:
        """Whether this death is one that an earlier run saw too. It costs no restart."""
        return False

    def starts_alone(self, work: W) -> bool:
        """Whether the work has killed a server before, and so gets one to itself at once."""
        return False

    async def start(self, server: S) -> None:
        """Get the server ready, unless it is. The others go on meanwhile."""

    @abstractmethod
    async def restart(self, server: S) -> None: ...

    @abstractmethod
    def has_room(self, server: S, num_in_flight: int) -> bool: ...

    @abstractmethod
    async def attempt(self, ticket: Ticket[W], lane: Lane[S]) -> bool:
        """Do the work, and save its outcome. Return False to have it sent again."""

    @abstractmethod
    async def blame(self, work: W, error: EngineDownError) -> bool:
        """Record that this work killed a server by itself. Return False if some of it is left."""


class ServerPool(Generic[S, W]):
    def __init__(self, servers: Iterable[S], workload: Workload[S, W]) -> None:
        self.num_taken = 0  # pieces of work, each counted once
        self._lanes = [Lane(server) for server in servers]
        self._workload = workload
        self._again: list[Ticket[W]] = []  # a heap
        self._running: dict[asyncio.Task[Any], Lane[S]] = {}  # attempts, starts and restarts
        self._ended: deque[asyncio.Task[Any]] = deque()
        self._changed = asyncio.Event()

    @property
    def num_in_flight(self) -> int:
        return sum(len(lane.tickets) for lane in self._lanes)

    async def run(self, works: Iterable[W]) -> None:
        """Return when all is done or the workload has closed. Raise if no server is left.

        Servers stay up from one call to the next.
        """
        self._works, self._next = iter(works), list[W]()
        try:
            for lane in self._lanes:
                if not lane.is_up and not lane.is_given_up:
                    self._spawn(self._bring_up(lane), lane)
            while not self._workload.is_overdue and self._goes_on():
                if self._ended:
                    await self._collect(self._ended.popleft())
                elif self._start_one():
                    await asyncio.sleep(0)  # its request leaves while the next is prepared
                else:
                    await self._wait()
        finally:
            await cancel_all(self._running)
            for lane in self._lanes:
                lane.tickets, lane.limits = {}, {}
            self._running, self._again, self._ended = {}, [], deque()

    def wake(self) -> None:
        """Look for a server with room now, and not at the next tick."""
        self._changed.set()

    async def _wait(self) -> None:
        tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self.wake)
        await self._changed.wait()
        self._changed.clear()
        tick.cancel()

    def _goes_on(self) -> bool:
        return bool(self.num_in_flight) or self._has_work() or self._workload.expects_more

    def _has_work(self) -> bool:
        if not self._workload.is_open:
            return False
        if not self._again and not self._next:
            self._next = list(itertools.islice(self._works, 1))
        return bool(self._again or self._next)

    def _start_one(self) -> bool:
        if not self._has_work() or not (self._again or self._workload.takes_new_work):
            return False
        if not self._again and self._workload.starts_alone(self._next[0]):
            self._again.append(Ticket(self.num_taken, self._next.pop(), deaths=1, limit=1))
            self.num_taken += 1
        if not (lanes := self._lanes_with_room(self._again[0].limit if self._again else None)):
            return False
        if self._again:
            ticket = heapq.heappop(self._again)
        else:
            ticket = Ticket(self.num_taken, self._next.pop())
            self.num_taken += 1
        lane = min(lanes, key=lambda lane: len(lane.tickets))
        task = self._spawn(self._workload.attempt(ticket, lane), lane)
        lane.tickets[task] = ticket
        if ticket.limit:
            lane.limits[task] = ticket.limit
        return True

    def _lanes_with_room(self, limit: int | None) -> list[Lane[S]]:
        lanes = [lane for lane in self._lanes if lane.is_up]
        if limit:  # a server that dies of everything must not get sound work blamed
            fewest = min((lane.deaths for lane in lanes), default=0)
            lanes = [lane for lane in lanes if lane.deaths == fewest]
        return [
            lane
            for lane in lanes
            if len(lane.tickets) < min([limit or math.inf, *lane.limits.values()])
            and self._workload.has_room(lane.server, len(lane.tickets))
        ]

    def _spawn(self, work: Coroutine[Any, Any, Any], lane: Lane[S]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._note_end)
        self._running[task] = lane
        return task

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        if task in self._running:
            self._ended.append(task)
            self.wake()

    async def _bring_up(self, lane: Lane[S]) -> None:
        await asyncio.gather(*lane.tickets, return_exceptions=True)  # cancelled at its death
        await (self._workload.restart if lane.has_started else self._workload.start)(lane.server)
        lane.has_started = True

    async def _collect(self, task: asyncio.Task[Any]) -> None:
        lane = self._running.pop(task)
        ticket = lane.tickets.pop(task, None)
        lane.limits.pop(task, None)
        error = None if task.cancelled() else task.exception()
        if not isinstance(error, EngineDownError | None):
            raise error
        if ticket is None and error:
            self._give_up(lane, error)
        elif ticket is None:
            lane.is_up = True
        elif error and lane.is_up:
            await self._lose(lane, ticket, error)
        elif error or task.cancelled() or not task.result():
            heapq.heappush(self._again, ticket)

    async def _lose(self, lane: Lane[S], ticket: Ticket[W], error: EngineDownError) -> None:
        lane.is_up = False
        for task in lane.tickets:
            task.cancel()
        is_blamed = ticket.is_isolated and ticket.deaths > 0
        if not (is_blamed and await self._workload.blame(ticket.work, error)):
            heapq.heappush(self._again, ticket)
        was_expected = is_blamed and self._workload.is_known_killer(ticket.work, error)
        if not _narrow([ticket, *lane.tickets.values()]) and not was_expected:
            lane.deaths += 1
        if lane.deaths > self._workload.max_restarts:
            self._give_up(lane, EngineDownError(f"{error}{self._workload.out_of_restarts}"))
        else:
            log(f"{error}. Its work goes back into the queue.")
            self._spawn(self._bring_up(lane), lane)

    def _give_up(self, lane: Lane[S], error: EngineDownError) -> None:
        if all(other.is_given_up for other in self._lanes if other is not lane):
            raise error
        log(f"Going on without one server: {error}")
        lane.is_given_up = True


def _narrow(tickets: Sequence[Ticket[Any]]) -> bool:
    """Note a death with this work in flight, and say whether that narrowed the search."""
    limit, narrowed = max(1, len(tickets) // NARROWING), False
    for ticket in tickets:
        if ticket.deaths and ticket.limit != limit:
            ticket.limit, narrowed = limit, True
        ticket.deaths += 1
    return narrowed
