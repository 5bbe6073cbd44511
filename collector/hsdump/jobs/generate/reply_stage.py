"""The stage that answers rows, for `generate`, `batch` and `readout`."""

import time
from collections.abc import Sequence
from pathlib import Path

from hsdump.common.terminal import log
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.nodes import Node
from hsdump.engines.vllm.owned import OwnedServer
from hsdump.engines.vllm.stock import stock_servers
from hsdump.jobs.generate.answerer import Answerer
from hsdump.jobs.generate.endpoint import Endpoint
from hsdump.jobs.generate.output import OutputFile, errors_path, write_output
from hsdump.jobs.generate.progress import GenerationSummary, ReplyProgress
from hsdump.jobs.generate.reply_driver import ReplyDriver
from hsdump.jobs.stage import Drive, Stage
from hsdump.jobs.stopping import Stop
from hsdump.store.dump.names import LOGS
from hsdump.store.replies.folder import ReplyFolder
from hsdump.store.replies.records import ANSWERED, FAILED, ReplyCounts
from hsdump.store.replies.status import describe_replies


class ReplyStage(Stage):
    progress: ReplyProgress

    def __init__(
        self,
        answerer: Answerer,
        folder: ReplyFolder,
        share: Sequence[int],
        root: Path | None = None,
        *,
        is_alone: bool = True,
        is_first: bool = True,
    ) -> None:
        """The output grows while a process runs that `is_alone`. Else the last to end writes it.

        The share that `is_first` also counts the rows that are in no unit.
        """
        self.answerer, self.folder, self.root = answerer, folder, root or folder.root
        self.servers = self.driver = answerer.options
        self.num_engines, self.endpoints = answerer.options.num_engines, list[Endpoint]()
        self._share, self._is_first = share, is_first
        for unit in folder.logs.keys() & share:  # what a killed worker has left
            folder.commit(unit)
        self.before, self.units = folder.count((), with_settled=is_first), []
        for unit in share:
            counts = folder.count([unit])
            self.before.merge(counts)
            self.units += [unit] * (counts.final < counts.rows)
        self.progress = ReplyProgress(self.before.rows, self.before.final, **answerer.bar_style)
        self._output = OutputFile(folder, is_ordered=answerer.is_ordered) if is_alone else None
        if self.units and self.before.statuses[ANSWERED]:
            log(f"{self.before.statuses[ANSWERED]:,} of {self.before.rows:,} rows have an answer.")

    def own_servers(self, node: Node | None) -> list[OwnedServer]:
        return stock_servers(
            self.answerer.model,
            self.servers,
            self.root / LOGS,
            num_engines=self.num_engines,
            default_args=self.answerer.server_flags(self.folder.plan),
            may_share_gpus=self.answerer.may_share_gpus,
            node=node,
        )

    async def open_driver(self, servers: Sequence[Server], stop: Stop) -> Drive:
        self.answerer.prepare()
        if self._output:
            self._output.open()
        self.endpoints = list(map(Endpoint, servers))
        parts = self.answerer, self.folder, self._output, self.progress
        return ReplyDriver(self.endpoints, *parts, stop).drive_units

    def salvage(self) -> None:
        write_output(self.folder.output, self._output, is_ordered=self.answerer.is_ordered)

    def finish(self) -> GenerationSummary:
        """Write the output if it is due, and count this process's share."""
        return self.patience.call(self._finish)

    def _finish(self) -> GenerationSummary:
        self.salvage()
        self.folder.refresh()
        counts = self.folder.count(self._share, with_settled=self._is_first)
        log(describe_replies(counts))
        if counts.reasons and errors_path(self.folder.output).exists():
            log(f"{errors_path(self.folder.output)} lists the rows without an answer.")
        if counts.pending:
            log("The same command carries on from here.")
        elif not self._output and not self.folder.counts_if_written():
            log(f"{self.folder.output} is written when the last share ends.")
        return self._summary(counts)

    def report(self) -> int:
        return int(self.finish().pending > 0)  # a failed row holds up no other

    def _summary(self, counts: ReplyCounts) -> GenerationSummary:
        progress, statuses = self.progress, counts.statuses
        added = {name: count - self.before.totals[name] for name, count in counts.totals.items()}
        return GenerationSummary(
            rows=counts.rows,
            done=statuses[ANSWERED],
            skipped=statuses["skipped"],
            invalid=statuses["invalid"],
            failed=statuses[FAILED],
            pending=counts.pending,
            submitted=progress.submitted,
            finished=progress.finished,
            gen_tokens=progress.tokens,
            t0=time.time() - (progress.elapsed if progress.started else 0),
            seconds=progress.seconds,
            tok_per_s=progress.tokens / (progress.seconds or 1),
            counts={name: count for name, count in added.items() if name != "tokens"},
        )
