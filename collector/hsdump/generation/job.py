"""What the three commands share: resume, start the servers, answer each row, account for all."""

import asyncio
import contextlib
import os
import resource
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hsdump.core.errors import UsageError
from hsdump.core.tasks import cancel_all, interruptible, run_all
from hsdump.core.terminal import log
from hsdump.generation.config import JobOptions
from hsdump.generation.endpoint import Endpoint
from hsdump.generation.journal import Journal, errors_path, progress_path
from hsdump.generation.loop import Result, WorkLoop
from hsdump.generation.progress import GenerationSummary, Progress, keep_log
from hsdump.generation.rows import Outcome, Row, read_rows
from hsdump.inputs.conversation import RowError
from hsdump.inputs.sources import Source
from hsdump.servers.owned import RunningServer

ERRORS_SHOWN = 10
SPARE_DESCRIPTORS = 128


def is_written(source: Source, output: Path) -> bool:
    """Whether the source is one of the files that a job with this output writes."""
    paths = (output, errors_path(output), progress_path(output))
    return os.path.isfile(source.name) and any(
        p.exists() and p.samefile(source.name) for p in paths
    )


class Job(ABC):
    """A command says how one row is answered, and `run` does the rest."""

    slots: int  # rows in flight per server, unless --max-inflight is given
    requests_per_row = 1
    ordered = False
    keeps_progress_log = True
    limit: int | None = None

    def __init__(self, options: JobOptions, sources: Sequence[Source], output: Path) -> None:
        self.options, self.sources, self.output = options, sources, output
        self.summary = GenerationSummary()
        self.endpoints: list[Endpoint] = []
        self._progress = Progress(self.summary, options.deadline)
        for source in sources:
            if is_written(source, output):
                raise UsageError(
                    f"{source.name} would be both input and output: choose another --output-file"
                )

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """`command`, and all else that decides the output. A resume must have the same."""

    @abstractmethod
    async def answer(self, row: Row, endpoint: Endpoint) -> Outcome:
        """A RowError, RefusedError or WrongReplyError costs only this row."""

    def rows(self) -> Iterator[Row]:
        return read_rows(self.sources, self.limit)

    def prepare(self) -> None:  # noqa: B027
        """Load what `answer` needs. It comes before the servers start, so faults show at once."""

    async def check(self, endpoint: Endpoint) -> None:  # noqa: B027
        """Refuse a started server that does not fit."""

    def saved(self, row: Row, outcome: Outcome) -> None:  # noqa: B027
        """Called once the row is in the output."""

    def bar(self) -> tqdm:
        return tqdm(total=self.summary.rows, initial=self.summary.done, unit="row", disable=None)

    async def run(self, servers: Sequence[RunningServer], model: str) -> GenerationSummary:
        options, summary = self.options, self.summary
        settings = self.settings() | options.model_dump(include={"revision", "lora"})
        settings["model"] = model
        with Journal(self.output) as self._journal:
            with interruptible():
                rows = read_rows(self.sources, self.limit)
                summary.rows = self._journal.resume(settings, rows, overwrite=options.overwrite)
            summary.done = self._journal.num_done
            summary.pending = summary.rows - summary.done
            if summary.done:
                log(f"{self.output} already answers {summary.done:,} of {summary.rows:,} rows.")
            if summary.pending and not options.past_deadline:
                self.prepare()
                self.endpoints = await run_all(map(Endpoint.start, servers))
                await run_all(map(self.check, self.endpoints))
                await self._work()
        if unanswered := summary.skipped + summary.invalid + summary.failed:
            log(f"{unanswered:,} row(s) got no answer; {errors_path(self.output)} says why.")
        if summary.pending:
            log(f"The deadline left {summary.pending:,} row(s). Run again with a later one.")
        return summary

    async def _work(self) -> None:
        summary = self.summary
        summary.t0 = time.time()
        loop = WorkLoop(
            (row for row in self.rows() if row.index not in self._journal),
            self.answer,
            self._save,
            slots=self._affordable(self.options.max_inflight or self.slots),
            ordered=self.ordered,
            deadline=self.options.deadline,
        )

        def line() -> dict[str, Any]:
            return self._progress.line(loop.submitted, loop.in_flight)

        logs = []
        if self.keeps_progress_log:
            logs = [asyncio.create_task(keep_log(progress_path(self.output), line, self.endpoints))]
        try:
            with self.bar() as self._bar:
                await loop.run(self.endpoints)
        finally:
            await cancel_all(logs)
        summary.submitted = loop.submitted
        summary.seconds = time.time() - summary.t0
        summary.tok_per_s = summary.gen_tokens / max(summary.seconds, 1e-9)

    def _save(self, row: Row, result: Result) -> None:
        summary = self.summary
        if isinstance(result, Outcome):
            self._journal.save(row, result)
            summary.done += 1
            self._progress.add(result)
            self.saved(row, result)
        else:
            status = result.status if isinstance(result, RowError) else "failed"
            self._journal.save_error(row, status, str(result))
            setattr(summary, status, getattr(summary, status) + 1)
            if summary.skipped + summary.invalid + summary.failed <= ERRORS_SHOWN:
                log(f"{row.place}: {status}: {result}")
        summary.pending -= 1
        self._bar.update()

    def _affordable(self, slots: int) -> int:
        """Each request holds a socket, and shells often allow only 1,024 open files."""
        per_slot = self.requests_per_row * len(self.endpoints)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = slots * per_slot + SPARE_DESCRIPTORS
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                raised = wanted if hard < 0 else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
                soft = raised
            return max(1, min(slots, (soft - SPARE_DESCRIPTORS) // per_slot))
        return slots
