"""Sends a stage's rows to the server pool one by one, and saves their outcomes unit by unit."""

import asyncio
import contextlib
import gc
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from hsdump.common.errors import EngineDownError
from hsdump.common.tasks import cancel_all, raise_open_file_limit, run_all
from hsdump.common.terminal import log
from hsdump.engines.vllm.client import RefusedError
from hsdump.jobs.driver import PoolDriver
from hsdump.jobs.generate.answerer import Answerer
from hsdump.jobs.generate.endpoint import Endpoint, WrongReplyError
from hsdump.jobs.generate.output import OutputFile, progress_path
from hsdump.jobs.generate.plan import CRASH
from hsdump.jobs.generate.progress import ReplyProgress
from hsdump.jobs.generate.rows import Row, json_line
from hsdump.jobs.pool import ServerState, WorkItem, WorkQueue
from hsdump.jobs.stopping import Stop
from hsdump.prepare.rows.conversation import RowError
from hsdump.store.replies.folder import ReplyFolder
from hsdump.store.replies.records import FAILED, Outcome

COMEBACK_SECONDS: float = 600  # for a server that somebody else runs
LOG_SECONDS: float = 60
SCRAPE_SECONDS = 0.5
SAVE_SECONDS = 0.1, 2.0  # the pause between saves is ten times the last one, within these limits
INFLIGHT_UNDER_DEADLINE = 256  # few, since every row in flight is still finished after it
# At Python's default, searching the rows in flight for garbage takes a quarter of the client's CPU.
OBJECTS_PER_COLLECTION = 20_000
ERRORS_SHOWN, SPARE_DESCRIPTORS = 10, 256


@dataclass
class _UnitInFlight:
    num_left: int
    outcomes: list[Outcome] = field(default_factory=list)
    num_logged: int = 0


UnitRow = tuple[_UnitInFlight, Row]


class ReplyDriver(PoolDriver[Endpoint, UnitRow]):
    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        answerer: Answerer,
        folder: ReplyFolder,
        output: OutputFile | None,
        progress: ReplyProgress,
        stop: Stop,
    ) -> None:
        """With `output`, this is the job's only process. It adds to that, and keeps the log."""
        super().__init__(endpoints, answerer.options, answerer.options.timeout, stop)
        self._answerer, self._options, self._progress = answerer, answerer.options, progress
        self._folder, self._output = folder, output
        self._started: list[Endpoint] = []
        self._num_errors = 0
        sockets = raise_open_file_limit() - SPARE_DESCRIPTORS
        self._max_rows = max(1, sockets // (answerer.requests_per_row * len(endpoints)))

    async def drive_units(self, units: Sequence[int]) -> bool:
        self._open: dict[int, _UnitInFlight] = {}
        self._patience.call(lambda: self._take_up(units))
        self._ended = asyncio.Event()
        self._saving = asyncio.create_task(self._keep_saving())
        self._queue = WorkQueue[UnitRow]()
        self._reading = asyncio.create_task(self._queue_rows(units))
        watching = [asyncio.create_task(work) for work in (self._scrape(), self._keep_log())]
        thresholds = gc.get_threshold()
        gc.set_threshold(OBJECTS_PER_COLLECTION)
        try:
            was_stopped = await self.drive(self._queue)
            if self._reading.done():
                self._reading.result()
            return was_stopped
        finally:
            gc.set_threshold(*thresholds)
            self._ended.set()
            await cancel_all([*watching, self._reading])
            await self._saving

    def _take_up(self, units: Sequence[int]) -> None:
        self._folder.refresh()  # on Ray, these may be the units of an actor that has died
        for unit in self._folder.logs.keys() & units:
            self._folder.commit(unit)

    @property
    def is_open(self) -> bool:
        return not (self._stop.requested or self._options.past_deadline)

    @property
    def expects_more(self) -> bool:
        return self.is_open and not self._reading.done()

    @property
    def is_overdue(self) -> bool:
        return super().is_overdue or self._saving.done()

    def is_known_crash(self, work: UnitRow, error: EngineDownError) -> bool:
        return work[1].has_crashed

    def starts_alone(self, work: UnitRow) -> bool:
        return work[1].has_crashed

    async def start(self, server: Endpoint) -> None:
        await self._patience.wait_for(server.start)
        await self._answerer.check(server)
        self._started.append(server)
        self._progress.start()

    async def restart(self, server: Endpoint) -> None:
        seconds = min(self._options.timeout, COMEBACK_SECONDS)
        await self._patience.wait_for(partial(server.server.restart, seconds))

    def has_room(self, server: Endpoint, num_in_flight: int) -> bool:
        limit = self._options.max_inflight
        if not limit:
            limit = max(1, server.window.limit // self._answerer.requests_per_row)
            if self._options.deadline:
                limit = min(limit, INFLIGHT_UNDER_DEADLINE)
        return num_in_flight < min(limit, self._max_rows)

    async def attempt(self, item: WorkItem[UnitRow], state: ServerState[Endpoint]) -> bool:
        row = item.work[1]
        self._progress.submitted += item.deaths == row.has_crashed
        try:
            answer = await self._patience.wait_for(
                partial(self._answerer.answer, row, state.server)
            )
            outcome = answer.outcome(row)
            self._progress.add(answer)
            state.server.window.finished(self._answerer.requests_per_row)
            state.succeeded()
        except RowError as error:
            outcome = row.unanswered(error.status, error.reason, error.detail, is_final=False)
        except (RefusedError, WrongReplyError) as error:
            outcome = row.unanswered(FAILED, "refused", str(error), is_final=False)
        self._finish(item.work, outcome)
        return True

    async def blame(self, work: UnitRow, error: EngineDownError) -> bool:
        detail = f"the server died of this row alone: {error}"
        self._finish(work, work[1].unanswered(FAILED, CRASH, detail, is_final=False))
        return True

    async def _queue_rows(self, units: Sequence[int]) -> None:
        """Queue the rows without a final outcome. Those that have killed a server come last.

        Units are read in a thread, so that a stalled mount holds up neither replies nor signals.
        """
        last = []
        for number in units:
            read = partial(asyncio.to_thread, self._rows_left, number)
            rows = await self._patience.wait_for(read)
            unit = self._open[number] = _UnitInFlight(len(rows))
            await self._queue.wait_until_empty()
            self._queue.extend((unit, row) for row in rows if not row.has_crashed)
            last += [(unit, row) for row in rows if row.has_crashed]
            self._pool.wake()
        self._queue.extend(last)
        self._pool.wake()

    def _rows_left(self, unit: int) -> list[Row]:
        known = self._folder.outcomes(unit)
        rows = [Row(**fields) for fields in self._folder.rows(unit)]
        for row in rows:
            row.has_crashed |= row.index in known and known[row.index].reason == CRASH
        return [row for row in rows if not (row.index in known and known[row.index].is_final)]

    def _finish(self, work: UnitRow, outcome: Outcome) -> None:
        unit, row = work
        unit.outcomes.append(outcome)
        unit.num_left -= 1
        self._progress.advance(1)
        self._progress.seconds = self._progress.elapsed
        self._num_errors += bool(outcome.reason)
        if outcome.reason and self._num_errors <= ERRORS_SHOWN:
            log(f"{row.place}: {outcome.status}: {outcome.reason}: {outcome.detail}")

    async def _keep_saving(self) -> None:
        """Commit each unit that is done, and log the others' outcomes. At the end, commit all."""
        is_last, pause = False, 0.0
        while not is_last:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), pause)
            is_last, started = self._ended.is_set(), time.monotonic()
            done = [number for number, unit in self._open.items() if is_last or not unit.num_left]
            commits = {number: self._open.pop(number).outcomes for number in done}
            logs = {n: u.outcomes[u.num_logged :] for n, u in self._open.items()}
            for unit in self._open.values():
                unit.num_logged = len(unit.outcomes)
            await self._patience.wait_for(partial(asyncio.to_thread, self._save, commits, logs))
            pause = min(max(10 * (time.monotonic() - started), SAVE_SECONDS[0]), SAVE_SECONDS[1])

    def _save(self, commits: dict[int, list[Outcome]], logs: dict[int, list[Outcome]]) -> None:
        for number, outcomes in logs.items():
            if outcomes:
                self._folder.log(number, outcomes)
        for number, outcomes in commits.items():
            self._folder.commit(number, outcomes)
        if self._output and commits:
            self._output.add(list(commits))

    async def _scrape(self) -> None:
        while True:
            await asyncio.sleep(SCRAPE_SECONDS)
            await run_all(endpoint.window.scrape() for endpoint in self._started)

    async def _keep_log(self) -> None:
        while self._answerer.keeps_progress_log:
            await asyncio.sleep(LOG_SECONDS)
            if not self._started:
                continue
            line = self._progress.line(self._pool.num_in_flight, self._options.deadline)
            log(f"progress {json.dumps(line)}")
            for endpoint in filter(lambda each: each.window.gauges, self._started):
                log(f"{endpoint.client.name}: {json.dumps(endpoint.window.gauges)}")
            if self._output:  # saving the replies will report a full disk
                path = progress_path(self._folder.output)
                with contextlib.suppress(OSError), path.open("ab") as file:
                    file.write(json_line(line))
