"""The bounded work loop: rows go to servers, and move on to others when a server dies."""

import asyncio
import heapq
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hsdump.core.errors import EngineDownError
from hsdump.core.tasks import cancel_all
from hsdump.core.terminal import log
from hsdump.generation.endpoint import Endpoint, WrongReplyError
from hsdump.generation.rows import Outcome, Row
from hsdump.generation.suspects import Suspects
from hsdump.inputs.conversation import RowError
from hsdump.servers.client import RefusedError
from hsdump.servers.owned import OwnedServer

MAX_RESTARTS = 3  # in a row, with no answer in between and no step in the search for a culprit
COMEBACK_SECONDS = 600  # for a server that somebody else runs
# In input order, finished rows wait behind a slow one: up to this many per slot, and these bytes.
HELD_PER_SLOT = 16
HELD_BYTES = 256 * 2**20

Result = Outcome | RowError | RefusedError | WrongReplyError | EngineDownError


@dataclass
class _Lane:
    endpoint: Endpoint
    tasks: dict[asyncio.Task[Any], Row] = field(default_factory=dict)
    limits: dict[asyncio.Task[Any], int] = field(default_factory=dict)  # of its suspects
    is_up: bool = True
    deaths: int = 0


class WorkLoop:
    """Calls `answer` for each row, with at most `slots` in flight per server, then `save`."""

    def __init__(
        self,
        rows: Iterator[Row],
        answer: Callable[[Row, Endpoint], Coroutine[Any, Any, Outcome]],
        save: Callable[[Row, Result], None],
        *,
        slots: int,
        ordered: bool,
        deadline: float | None,
    ) -> None:
        self.submitted = 0
        self._rows, self._answer, self._save = rows, answer, save
        self._slots, self._ordered, self._deadline = slots, ordered, deadline
        self._next = next(rows, None)
        self._again: list[tuple[int, Row]] = []  # a heap of rows whose server died
        self._suspects = Suspects()
        self._running: dict[asyncio.Task[Any], tuple[_Lane, Row | None]] = {}  # None: a restart
        self._ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        self._order: deque[int] = deque()
        self._held: dict[int, tuple[Row, Result]] = {}
        self._held_bytes = 0

    @property
    def in_flight(self) -> int:
        return sum(row is not None for _, row in self._running.values())

    async def run(self, endpoints: Sequence[Endpoint]) -> None:
        """Return when no row is left or the deadline has drained; raise if no server is left."""
        self._lanes = [_Lane(endpoint) for endpoint in endpoints]
        try:
            while self._has_work() or any(lane.tasks for lane in self._lanes):
                if self._ended.empty() and self._start_one():
                    await asyncio.sleep(0)  # its request leaves while the next is prepared
                elif self._running:
                    self._collect(await self._ended.get())
        finally:
            await cancel_all(self._running)

    def _has_work(self) -> bool:
        expired = self._deadline is not None and time.time() >= self._deadline
        return bool(self._again or self._next) and not expired

    def _start_one(self) -> bool:
        limit = self._suspects.limit(self._again[0][0]) if self._again else None
        free = self._free_lanes(limit)
        if not free or not self._has_work():
            return False
        window = HELD_PER_SLOT * self._slots * len(self._lanes)
        if self._again:
            row = heapq.heappop(self._again)[1]
        elif self._next and len(self._held) < window and self._held_bytes < HELD_BYTES:
            row, self._next = self._next, next(self._rows, None)
            self.submitted += 1
            if self._ordered:
                self._order.append(row.index)
        else:
            return False
        lane = min(free, key=lambda lane: len(lane.tasks))
        task = self._spawn(self._answer(row, lane.endpoint), lane, row)
        lane.tasks[task] = row
        if limit:
            lane.limits[task] = limit
        return True

    def _free_lanes(self, limit: int | None) -> list[_Lane]:
        lanes = [lane for lane in self._lanes if lane.is_up]
        if limit:  # a server that dies of everything must not get the row blamed
            fewest = min((lane.deaths for lane in lanes), default=0)
            lanes = [lane for lane in lanes if lane.deaths == fewest]
        most = limit or self._slots
        return [lane for lane in lanes if len(lane.tasks) < min([most, *lane.limits.values()])]

    def _spawn(
        self, work: Coroutine[Any, Any, Any], lane: _Lane, row: Row | None
    ) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._ended.put_nowait)
        self._running[task] = lane, row
        return task

    def _collect(self, task: asyncio.Task[Any]) -> None:
        lane, row = self._running.pop(task)
        lane.tasks.pop(task, None)
        limit = lane.limits.pop(task, None)
        error = None if task.cancelled() else task.exception()
        if row is None:
            if isinstance(error, EngineDownError):
                self._give_up(lane, error)
            else:
                task.result()
                lane.is_up = True
        elif isinstance(error, EngineDownError) and lane.is_up:
            if limit == 1:
                self._finish(row, EngineDownError(f"the server died of this row alone: {error}"))
                self._lose(lane, error, [])
            else:
                heapq.heappush(self._again, (row.index, row))
                self._lose(lane, error, [row, *lane.tasks.values()])
        elif task.cancelled() or isinstance(error, EngineDownError):
            heapq.heappush(self._again, (row.index, row))
        elif isinstance(error, RowError | RefusedError | WrongReplyError):
            self._finish(row, error.with_traceback(None))
        else:
            lane.deaths = 0
            self._finish(row, task.result())

    def _finish(self, row: Row, result: Result) -> None:
        self._suspects.clear(row.index)
        if not self._ordered:
            self._save(row, result)
            return
        self._held[row.index] = row, result
        self._held_bytes += _size(result)
        while self._order and self._order[0] in self._held:
            row, result = self._held.pop(self._order.popleft())
            self._held_bytes -= _size(result)
            self._save(row, result)

    def _lose(self, lane: _Lane, error: EngineDownError, rows: list[Row]) -> None:
        lane.is_up = False
        if not self._suspects.narrow([row.index for row in rows]):
            lane.deaths += 1
        for task in lane.tasks:
            task.cancel()
        if lane.deaths > MAX_RESTARTS:
            self._give_up(lane, error)
        else:
            log(f"{error}. Its rows will be sent again." if rows else f"{error}.")
            self._spawn(_revive(lane.endpoint), lane, None)

    def _give_up(self, lane: _Lane, error: EngineDownError) -> None:
        if len(self._lanes) == 1:
            raise EngineDownError(f"{error}. Finished rows are kept: the same command resumes")
        log(f"{error}. Going on with the other servers.")
        self._lanes.remove(lane)


async def _revive(endpoint: Endpoint) -> None:
    server = endpoint.server
    try:
        async with asyncio.timeout(None if isinstance(server, OwnedServer) else COMEBACK_SECONDS):
            await server.restart()
    except TimeoutError:
        name = server.client.name
        raise EngineDownError(f"{name} did not come back in {COMEBACK_SECONDS} s") from None


def _size(result: Result) -> int:
    return len(result.data) if isinstance(result, Outcome) else 0
