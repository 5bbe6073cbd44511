"""What the three commands share: resume, start the servers, answer each row, account for all."""

import asyncio
import contextlib
import os
import resource
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hsdump.core.errors import UsageError
from hsdump.core.progress import Progress
from hsdump.core.tasks import cancel_all, interruptible, run_all
from hsdump.core.terminal import log
from hsdump.generation.config import JobOptions
from hsdump.generation.endpoint import Endpoint
from hsdump.generation.journal import Journal, errors_path, progress_path
from hsdump.generation.loop import Result, RowLoop
from hsdump.generation.progress import GenerationSummary, ReplyStats, keep_log
from hsdump.generation.rows import Outcome, Row, read_rows
from hsdump.inputs.conversation import RowError
from hsdump.inputs.sources import Source
from hsdump.servers.base import Server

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

    default_inflight: int  # rows per server
    bar_style: ClassVar[dict[str, Any]] = {"unit": "row", "disable": None}
    requests_per_row = 1
    ordered = False
    keeps_progress_log = True
    limit: int | None = None

    def __init__(self, options: JobOptions, sources: Sequence[Source], output: Path) -> None:
        self.options, self.sources, self.output = options, sources, output
        self.summary = GenerationSummary()
        self.endpoints: list[Endpoint] = []
        self._stats = ReplyStats(self.summary, options.deadline)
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

    def rows(self) -> Generator[Row, None, None]:
        return read_rows(self.sources, self.limit)

    def prepare(self) -> None:  # noqa: B027
        """Load what `answer` needs. It comes before the servers start, so faults show at once."""

    async def check(self, endpoint: Endpoint) -> None:  # noqa: B027
        """Refuse a started server that does not fit."""

    def saved(self, row: Row, outcome: Outcome) -> None:  # noqa: B027
        """Called once the row is in the output."""

    async def run(self, servers: Sequence[Server], model: str) -> GenerationSummary:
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
                self.endpoints = await run_all(Endpoint.start(s, options.timeout) for s in servers)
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
        loop = RowLoop(
            self.endpoints,
            self.answer,
            self._save,
            max_inflight=self._affordable(self.options.max_inflight or self.default_inflight),
            ordered=self.ordered,
            deadline=self.options,
        )

        def line() -> dict[str, Any]:
            return self._stats.line(loop.pool.num_taken, loop.pool.num_in_flight)

        logs = []
        if self.keeps_progress_log:
            logs = [asyncio.create_task(keep_log(progress_path(self.output), line, self.endpoints))]
        self._progress = Progress(summary.rows, initial=summary.done, **self.bar_style)
        self._progress.start()
        try:
            with contextlib.closing(self.rows()) as rows:
                await loop.run(row for row in rows if row.index not in self._journal)
        finally:
            self._progress.close()
            await cancel_all(logs)
        summary.submitted = loop.pool.num_taken
        summary.seconds = time.time() - summary.t0
        summary.tok_per_s = summary.gen_tokens / max(summary.seconds, 1e-9)

    def _save(self, row: Row, result: Result) -> None:
        summary = self.summary
        if isinstance(result, Outcome):
            self._journal.save(row, result)
            summary.done += 1
            self._stats.add(result)
            self.saved(row, result)
        else:
            status = result.status if isinstance(result, RowError) else "failed"
            self._journal.save_error(row, status, str(result))
            setattr(summary, status, getattr(summary, status) + 1)
            if summary.skipped + summary.invalid + summary.failed <= ERRORS_SHOWN:
                log(f"{row.place}: {status}: {result}")
        summary.pending -= 1
        self._progress.advance(1)

    def _affordable(self, num_rows: int) -> int:
        """Each request holds a socket, and a process may have only so many open files."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = (limit - SPARE_DESCRIPTORS) // (self.requests_per_row * len(self.endpoints))
        return num_rows if limit == resource.RLIM_INFINITY else max(1, min(num_rows, room))
