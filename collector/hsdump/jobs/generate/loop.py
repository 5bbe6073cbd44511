"""Answering rows on the server pool, and saving them as they finish or in input order."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from hsdump.common.errors import EngineDownError
from hsdump.common.options import DeadlineOptions
from hsdump.engines.vllm.client import RefusedError
from hsdump.jobs.generate.endpoint import Endpoint, WrongReplyError
from hsdump.jobs.generate.journal import KILLED_THE_SERVER
from hsdump.jobs.generate.rows import Outcome, Row
from hsdump.jobs.pool import ServerPool, ServerState, WorkItem, Workload
from hsdump.prepare.rows.conversation import RowError

MAX_RESTARTS = 3
COMEBACK_SECONDS: float = 600  # for a server that somebody else runs
# In input order, finished rows wait behind a slow one, up to both of these limits.
WAITING_PER_ROW = 16  # times the rows that may be in flight
WAITING_BYTES = 256 * 2**20

Result = Outcome | RowError | RefusedError | WrongReplyError | EngineDownError


class RowLoop(Workload[Endpoint, Row]):
    """Calls `answer` for each row, with at most `max_inflight` per server, then `save`."""

    max_restarts = MAX_RESTARTS

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        answer: Callable[[Row, Endpoint], Awaitable[Outcome]],
        save: Callable[[Row, Result], None],
        *,
        max_inflight: int,
        ordered: bool,
        deadline: DeadlineOptions,
        is_killer: Callable[[Row], bool],
    ) -> None:
        """`is_killer` tells the rows that killed a server in an earlier run."""
        self.pool = ServerPool(endpoints, self)
        self._answer, self._save, self._is_killer = answer, save, is_killer
        self._max_inflight, self._ordered, self._deadline = max_inflight, ordered, deadline
        self._most_waiting = WAITING_PER_ROW * max_inflight * len(endpoints)
        self._unsaved: deque[int] = deque()  # rows' indexes, in input order
        self._waiting: dict[int, tuple[Row, Result]] = {}
        self._waiting_bytes = 0

    async def run(self, rows: Iterable[Row]) -> None:
        """Return when no row is left or the deadline has drained; raise if no server is left."""
        rows = self._killers_last(rows)
        try:
            await self.pool.run(map(self._note, rows) if self._ordered else rows)
        except EngineDownError as error:
            message = f"{error}. Finished rows are kept: the same command resumes"
            raise EngineDownError(message) from None

    @property
    def is_open(self) -> bool:
        return not self._deadline.past_deadline

    @property
    def takes_new_work(self) -> bool:
        return len(self._waiting) < self._most_waiting and self._waiting_bytes < WAITING_BYTES

    def is_known_crash(self, work: Row, error: EngineDownError) -> bool:
        return self._is_killer(work)

    def starts_alone(self, work: Row) -> bool:
        return self._is_killer(work)

    async def restart(self, server: Endpoint) -> None:
        await server.server.restart(min(server.client.timeout, COMEBACK_SECONDS))

    def has_room(self, server: Endpoint, num_in_flight: int) -> bool:
        return num_in_flight < self._max_inflight

    async def attempt(self, item: WorkItem[Row], state: ServerState[Endpoint]) -> bool:
        result: Result
        try:
            result = await self._answer(item.work, state.server)
            state.succeeded()
        except (RowError, RefusedError, WrongReplyError) as error:
            result = error.with_traceback(None)
        self._finish(item.work, result)
        return True

    async def blame(self, work: Row, error: EngineDownError) -> bool:
        self._finish(work, EngineDownError(f"{KILLED_THE_SERVER}: {error}"))
        return True

    def _killers_last(self, rows: Iterable[Row]) -> Iterator[Row]:
        last = []
        for row in rows:
            if self._is_killer(row):
                last.append(row)
            else:
                yield row
        yield from last

    def _note(self, row: Row) -> Row:
        self._unsaved.append(row.index)
        return row

    def _finish(self, row: Row, result: Result) -> None:
        if not self._ordered:
            self._save(row, result)
            return
        self._waiting[row.index] = row, result
        self._waiting_bytes += _size(result)
        while self._unsaved and self._unsaved[0] in self._waiting:
            row, result = self._waiting.pop(self._unsaved.popleft())
            self._waiting_bytes -= _size(result)
            self._save(row, result)


def _size(result: Result) -> int:
    return len(result.data) if isinstance(result, Outcome) else 0
