"""The base of `generate`, `batch` and `readout`: resume, then answer or account for each row."""

import asyncio
import contextlib
import os
import resource
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hsdump.common.commit import storage_errors
from hsdump.common.errors import UsageError
from hsdump.common.tasks import cancel_all, interruptible, run_all
from hsdump.common.terminal import Progress, log
from hsdump.engines.vllm.base import Server
from hsdump.jobs.generate.config import JobOptions
from hsdump.jobs.generate.endpoint import Endpoint
from hsdump.jobs.generate.journal import (
    ErrorsFile,
    Journal,
    errors_path,
    progress_path,
    require_own_lines,
)
from hsdump.jobs.generate.loop import Result, RowLoop
from hsdump.jobs.generate.progress import GenerationSummary, ReplyStats, keep_log
from hsdump.jobs.generate.rows import Outcome, Row, read_rows
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.sources import Source

ERRORS_SHOWN = 10
SPARE_DESCRIPTORS = 128


def is_own_output(source: Source, output: Path) -> bool:
    """Whether the source is one of the files that a job with this output writes."""
    paths = (output, errors_path(output), progress_path(output))
    return os.path.isfile(source.name) and any(
        p.exists() and p.samefile(source.name) for p in paths
    )


class GenerationJob(ABC):
    """A command says how one row is answered, and `run` does the rest."""

    default_inflight: int  # rows per server
    line_keys: ClassVar[tuple[str, ...]]  # every output line has these, and begins with the first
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
            if is_own_output(source, output):
                raise UsageError(
                    f"{source.name} would be both input and output: choose another --output-file"
                )

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return `command` and every setting that decides the output. A resume must match them."""

    @abstractmethod
    async def answer(self, row: Row, endpoint: Endpoint) -> Outcome:
        """Answer one row. A RowError, RefusedError or WrongReplyError fails only this row."""

    def model_hashes(self) -> dict[str, str | None]:
        """Return hashes of the model's tokenizer and template. A resume must match them."""
        return {}

    def rows(self) -> Generator[Row, None, None]:
        return read_rows(self.sources, self.limit)

    def first_pass(self) -> Iterator[Row]:
        """Yield the rows for the pass that counts them, before anything is written."""
        return read_rows(self.sources, self.limit)

    def prepare(self) -> None:  # noqa: B027
        """Load what `answer` needs. This runs before the servers start, so errors show at once."""

    async def check(self, endpoint: Endpoint) -> None:  # noqa: B027
        """Refuse a started server that does not fit."""

    def saved(self, row: Row, outcome: Outcome) -> None:  # noqa: B027
        """Called once the row is in the output."""

    async def run(self, servers: Sequence[Server], model: str) -> GenerationSummary:
        options, summary = self.options, self.summary
        settings = self.settings() | options.model_dump(include={"revision", "lora"})
        settings["model"] = model
        with Journal(self.output, self.line_keys) as self._journal:
            with interruptible():
                self._resume(settings)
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

    def _resume(self, settings: dict[str, Any]) -> None:
        self._errors, crashing_rows = ErrorsFile(self.output), list[Row]()
        if self.keeps_progress_log:
            require_own_lines(progress_path(self.output), "time", "elapsed_min")

        def noting_crashes() -> Iterator[Row]:
            for row in self.first_pass():
                if self._errors.is_killer(row) and row.index not in self._journal:
                    crashing_rows.append(row)
                yield row

        self.summary.rows = self._journal.resume(
            settings, self.model_hashes(), noting_crashes(), overwrite=self.options.overwrite
        )
        self._errors.start_run(crashing_rows)
        if self.keeps_progress_log and not self._journal.num_done:
            with storage_errors(self.output):
                progress_path(self.output).unlink(missing_ok=True)

    async def _work(self) -> None:
        summary = self.summary
        summary.t0 = time.time()
        loop = RowLoop(
            self.endpoints,
            self.answer,
            self._save,
            max_inflight=self._within_file_limit(
                self.options.max_inflight or self.default_inflight
            ),
            ordered=self.ordered,
            deadline=self.options,
            is_killer=self._errors.is_killer,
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
        self._errors.forget(row)
        if isinstance(result, Outcome):
            self._journal.save(row, result)
            summary.done += 1
            self._stats.add(result)
            self.saved(row, result)
        else:
            status = result.status if isinstance(result, RowError) else "failed"
            self._errors.add(row, status, str(result))
            setattr(summary, status, getattr(summary, status) + 1)
            if summary.skipped + summary.invalid + summary.failed <= ERRORS_SHOWN:
                log(f"{row.place}: {status}: {result}")
        summary.pending -= 1
        self._progress.advance(1)

    def _within_file_limit(self, num_rows: int) -> int:
        """Lower `num_rows` to fit the open-file limit, since each request holds a socket."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = (limit - SPARE_DESCRIPTORS) // (self.requests_per_row * len(self.endpoints))
        return num_rows if limit == resource.RLIM_INFINITY else max(1, min(num_rows, room))
