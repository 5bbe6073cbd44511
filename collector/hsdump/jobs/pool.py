"""The server pool: it sends work to servers, restarts them, and finds the work that kills them.

When a server dies, its work goes back into the queue, since one death may be a pre-empted node. If
a server dies twice on the same work, that work is sent in groups 16 times smaller each time, until
one piece is alone on its server. If that server dies too, the piece is recorded as the cause.
"""

import asyncio
import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hsdump.common.errors import EngineDownError
from hsdump.common.tasks import cancel_all
from hsdump.common.terminal import log

S = TypeVar("S")  # a server, as a command sees it
W = TypeVar("W")  # a piece of work: a dump's unit, or a row to answer

TICK_SECONDS = 0.01  # how often the pool checks deadlines and the servers' loads
ISOLATION_FACTOR = 16  # a restart takes minutes, so a few large steps beat halving


@dataclass(order=True)
class WorkItem(Generic[W]):
    """A piece of work, and what the pool knows about its earlier attempts."""

    number: int  # retries are sent in this order
    work: W = field(compare=False)
    deaths: int = 0  # servers that died with this item in flight
    limit: int | None = None  # the most items in flight on the server that runs this one

    @property
    def is_isolated(self) -> bool:
        return self.limit == 1


@dataclass(eq=False)
class ServerState(Generic[S]):
    """A server, and what it has in flight."""

    server: S
    is_up: bool = False
    has_started: bool = False
    is_given_up: bool = False
    deaths: int = 0  # in a row; a death that narrowed the search for its cause is not counted
    in_flight: dict[asyncio.Task[Any], WorkItem[Any]] = field(default_factory=dict)
    limits: dict[asyncio.Task[Any], int] = field(default_factory=dict)  # by attempt, if limited

    def succeeded(self) -> None:
        self.deaths = 0


class WorkQueue(deque[W]):
    """A queue as an iterator, which can yield again after it was exhausted."""

    def __init__(self) -> None:
        super().__init__()
        self._last_taken = asyncio.Event()

    async def wait_until_empty(self) -> None:
        while self:
            self._last_taken.clear()
            await self._last_taken.wait()

    def __iter__(self) -> Iterator[W]:
        return self

    def __next__(self) -> W:
        if not self:
            raise StopIteration
        if len(self) == 1:
            self._last_taken.set()
        return self.popleft()


class Workload(ABC, Generic[S, W]):
    """A command's side of the pool. A method raises EngineDownError to report a dead server."""

    max_restarts: int  # of one server, in a row
    out_of_restarts = ""  # appended to the error once `max_restarts` is used up

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """False once no more work may start. The pool still waits for the work in flight."""

    @property
    def is_overdue(self) -> bool:
        """True once the pool must cancel the work in flight."""
        return False

    @property
    def expects_more(self) -> bool:
        """True if the iterator of work may yield again after it was exhausted."""
        return False

    def is_known_crash(self, work: W, error: EngineDownError) -> bool:
        """Whether an earlier run saw this crash too, which exempts it from `max_restarts`."""
        return False

    def starts_alone(self, work: W) -> bool:
        """Whether the work has killed a server before, and so gets one to itself at once."""
        return False

    async def start(self, server: S) -> None:
        """Start the server if it is not running. The other servers keep working meanwhile."""

    @abstractmethod
    async def restart(self, server: S) -> None: ...

    @abstractmethod
    def has_room(self, server: S, num_in_flight: int) -> bool: ...

    @abstractmethod
    async def attempt(self, item: WorkItem[W], state: ServerState[S]) -> bool:
        """Do the work, and save its outcome. Return False to have it sent again."""

    @abstractmethod
    async def blame(self, work: W, error: EngineDownError) -> bool:
        """Record that this work killed a server by itself. Return False to retry the rest."""


class ServerPool(Generic[S, W]):
    def __init__(self, servers: Iterable[S], workload: Workload[S, W]) -> None:
        self.num_taken = 0  # pieces of work, each counted once
        self._states = [ServerState(server) for server in servers]
        self._workload = workload
        self._retries: list[WorkItem[W]] = []  # a heap
        self._running: dict[asyncio.Task[Any], ServerState[S]] = {}  # attempts, starts and restarts
        self._ended: deque[asyncio.Task[Any]] = deque()
        self._changed = asyncio.Event()

    @property
    def num_in_flight(self) -> int:
        return sum(len(state.in_flight) for state in self._states)

    async def run(self, works: Iterable[W]) -> None:
        """Return when all is done or the workload has closed. Raise if no server is left.

        Servers stay up from one call to the next.
        """
        self._works, self._upcoming = iter(works), list[W]()
        try:
            for state in self._states:
                if not state.is_up and not state.is_given_up:
                    self._spawn(self._bring_up(state), state)
            while not self._workload.is_overdue and self._should_continue():
                if self._ended:
                    await self._collect(self._ended.popleft())
                elif self._start_one():
                    await asyncio.sleep(0)  # let its request go out before the next one is prepared
                else:
                    await self._wait()
        finally:
            await cancel_all(self._running)
            for state in self._states:
                state.in_flight, state.limits = {}, {}
            self._running, self._retries, self._ended = {}, [], deque()

    def wake(self) -> None:
        """Look for a server with room now, and not at the next tick."""
        self._changed.set()

    async def _wait(self) -> None:
        tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self.wake)
        await self._changed.wait()
        self._changed.clear()
        tick.cancel()

    def _should_continue(self) -> bool:
        return bool(self.num_in_flight) or self._has_work() or self._workload.expects_more

    def _has_work(self) -> bool:
        if not self._workload.is_open:
            return False
        if not self._retries and not self._upcoming:
            self._upcoming = list(itertools.islice(self._works, 1))
        return bool(self._retries or self._upcoming)

    def _start_one(self) -> bool:
        if not self._has_work():
            return False
        if not self._retries and self._workload.starts_alone(self._upcoming[0]):
            self._retries.append(WorkItem(self.num_taken, self._upcoming.pop(), deaths=1, limit=1))
            self.num_taken += 1
        limit = self._retries[0].limit if self._retries else None
        states = self._servers_with_room(limit)
        if not states:
            return False
        if self._retries:
            item = heapq.heappop(self._retries)
        else:
            item = WorkItem(self.num_taken, self._upcoming.pop())
            self.num_taken += 1
        state = min(states, key=lambda state: len(state.in_flight))
        task = self._spawn(self._workload.attempt(item, state), state)
        state.in_flight[task] = item
        if item.limit:
            state.limits[task] = item.limit
        return True

    def _servers_with_room(self, limit: int | None) -> list[ServerState[S]]:
        states = [state for state in self._states if state.is_up]
        if limit:  # use the healthiest servers, or a broken one would get good work blamed
            fewest = min((state.deaths for state in states), default=0)
            states = [state for state in states if state.deaths == fewest]
        return [
            state
            for state in states
            if len(state.in_flight) < min([limit or math.inf, *state.limits.values()])
            and self._workload.has_room(state.server, len(state.in_flight))
        ]

    def _spawn(self, work: Coroutine[Any, Any, Any], state: ServerState[S]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._note_end)
        self._running[task] = state
        return task

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        if task in self._running:
            self._ended.append(task)
            self.wake()

    async def _bring_up(self, state: ServerState[S]) -> None:
        # Wait for the attempts that were cancelled when the server died.
        await asyncio.gather(*state.in_flight, return_exceptions=True)
        if state.has_started:
            await self._workload.restart(state.server)
        else:
            await self._workload.start(state.server)
        state.has_started = True

    async def _collect(self, task: asyncio.Task[Any]) -> None:
        """Handle a finished task: an attempt at an item, or else a server's start."""
        state = self._running.pop(task)
        item = state.in_flight.pop(task, None)
        state.limits.pop(task, None)
        error = None if task.cancelled() else task.exception()
        if not isinstance(error, EngineDownError | None):
            raise error
        if item is None and error:
            self._give_up(state, error)
        elif item is None:
            state.is_up = True
        elif error and state.is_up:
            await self._handle_death(state, item, error)
        elif error or task.cancelled() or not task.result():
            heapq.heappush(self._retries, item)

    async def _handle_death(
        self, state: ServerState[S], item: WorkItem[W], error: EngineDownError
    ) -> None:
        state.is_up = False
        for task in state.in_flight:
            task.cancel()
        is_blamed = item.is_isolated and item.deaths > 0
        if not (is_blamed and await self._workload.blame(item.work, error)):
            heapq.heappush(self._retries, item)
        was_expected = is_blamed and self._workload.is_known_crash(item.work, error)
        if not _narrow_search([item, *state.in_flight.values()]) and not was_expected:
            state.deaths += 1
        if state.deaths > self._workload.max_restarts:
            self._give_up(state, EngineDownError(f"{error}{self._workload.out_of_restarts}"))
        else:
            log(f"{error}. Its work goes back into the queue.")
            self._spawn(self._bring_up(state), state)

    def _give_up(self, state: ServerState[S], error: EngineDownError) -> None:
        if all(other.is_given_up for other in self._states if other is not state):
            raise error
        log(f"Going on without one server: {error}")
        state.is_given_up = True


def _narrow_search(items: Sequence[WorkItem[Any]]) -> bool:
    """Count a death against these items. Return whether any of them got a new `limit`."""
    limit = max(1, len(items) // ISOLATION_FACTOR)
    narrowed = False
    for item in items:
        if item.deaths and item.limit != limit:
            item.limit, narrowed = limit, True
        item.deaths += 1
    return narrowed
