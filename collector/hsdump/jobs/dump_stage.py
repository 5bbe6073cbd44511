"""The stage that dumps: its engines and driver, and the summary of a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import UsageError
from hsdump.common.options import given_values, split
from hsdump.common.outages import is_folder
from hsdump.common.terminal import format_bytes, log
from hsdump.common.weights import recall_hashes, same_weights, weights_revision
from hsdump.engines.base import Engine
from hsdump.engines.options import EngineSettings
from hsdump.engines.selection import make_engines, own_servers, uses_vllm
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.length import Lengths
from hsdump.engines.vllm.nodes import Node
from hsdump.engines.vllm.owned import OwnedServer, open_servers
from hsdump.jobs.activity import DumpProgress, StageCost
from hsdump.jobs.driver import Driver
from hsdump.jobs.options import DriverOptions
from hsdump.jobs.stage import Drive, Stage, portable_values
from hsdump.jobs.stopping import Stop
from hsdump.jobs.work import Backlog
from hsdump.store.dump.audit import audit
from hsdump.store.dump.engine_record import EngineRecord, admit_engine
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.names import LOGS
from hsdump.store.dump.options import OutputOptions
from hsdump.store.dump.ownership import has_states, require_vouched
from hsdump.store.dump.plan import plan_identity
from hsdump.store.dump.status import Status, describe, status_of
from hsdump.store.replies.records import FAILED
from hsdump.training.export.card import finish_dump


@dataclass(frozen=True)
class WorkerSettings:
    """A dumping worker's settings. They name no input file, because it reads the dump's plan."""

    output: OutputOptions
    engines: EngineSettings
    driver: DriverOptions


@dataclass(frozen=True)
class RunResult:
    """What `run` did, and the `status` of the whole dump afterwards."""

    status: Status  # a worker counts the other workers' shares from listings alone
    complete: bool  # every conversation of this process's share is dumped, and no reply failed
    conversations: int  # these four count what this run committed
    tokens: int
    computed_tokens: int
    bytes: int
    seconds: float  # from the first request to the last commit
    advice: str  # how to read the dump, or the trainer's flags for it
    costs: dict[str, StageCost]  # of each stage in which this run did anything


class DumpStage(Stage):
    progress: DumpProgress

    def __init__(self, settings: WorkerSettings, backlog: Backlog) -> None:
        self._settings, self.backlog, self.root = settings, backlog, backlog.dump.root
        self.units = backlog.pending()
        self.progress = DumpProgress(backlog.num_tokens(self.units))
        self.servers, self.driver = settings.engines.servers, settings.driver
        self.num_engines = settings.engines.choice.num_engines

    def portable(self) -> dict[str, Any]:
        values = portable_values(given_values(self._settings), self.backlog.dump.settings.revision)
        return {"settings": values, "only": self.backlog.only, "plan": self.backlog.identity}

    @classmethod
    def received(cls, document: Mapping[str, Any], share: Sequence[int]) -> Self:
        settings = split(WorkerSettings, document["settings"])
        dump = Dump(settings.output.output_dir)
        require_planned_weights(settings.engines, dump)
        _require_same_plan(dump.root, document["plan"])
        audit(dump, share, units_only=True)
        return cls(settings, Backlog(dump, share, document["only"]))

    def own_servers(self, node: Node | None) -> list[OwnedServer]:
        engines = replace(self._settings.engines, servers=self.servers)
        return _own_servers(engines, self.backlog.dump, node)

    async def open_driver(self, servers: Sequence[Server], stop: Stop) -> Drive:
        remove_dead_temps(self.root)
        engines = _engines(self._settings.engines, self.backlog.dump, servers)
        self.progress.num_gpus = self.progress.num_gpus or len(engines)
        driver = Driver(
            engines, self.driver, self.servers.timeout, self.progress, self._accept, stop
        )
        return lambda units: driver.drive(self.backlog.as_work(units))

    def salvage(self) -> None:
        if self.backlog.dump.format.commits():
            finish_dump(self.root, self.backlog.survey_again)

    def finish(self) -> RunResult:
        """Clean up after the workers, make the dump usable by its trainer, and count the result."""
        return self.patience.call(self._finish)

    def _finish(self) -> RunResult:
        backlog, progress = self.backlog, self.progress
        remove_dead_temps(self.root)  # left by the servers that have just stopped
        survey = backlog.survey_again()
        # Check the earlier runs' conversations too: files can vanish during a long run.
        asked = backlog.conversations(self.units) | (backlog.survey.dumped & backlog.survey.is_read)
        advice = finish_dump(self.root, backlog.survey_again) if survey.committed else ""
        counts = status_of(backlog.dump, survey)
        is_dumped = bool(survey.dumped[np.flatnonzero(asked)].all())
        return RunResult(
            status=counts,
            complete=is_dumped and not (counts.regenerated and counts.regenerated.statuses[FAILED]),
            conversations=progress.conversations,
            tokens=progress.tokens,
            computed_tokens=progress.computed_tokens,
            bytes=progress.bytes,
            seconds=progress.seconds,
            advice=advice,
            costs=progress.costs(),
        )

    def report(self) -> int:
        return report(self.finish())

    def _accept(self, record: EngineRecord) -> EngineRecord:
        settings = self.backlog.dump.settings
        _require_same_plan(self.root, self.backlog.identity)
        lacks_norm = settings.trainer_applies_norm and not record.norm
        if lacks_norm and not self._settings.engines.proofs.skip_proofs:
            raise UsageError(
                f"{settings.format} applies a plain norm to the last state, but none gives "
                "what this model's head sees: use another --format"
            )
        return admit_engine(self.root, record)


async def restore_engine_record(settings: EngineSettings, dump: Dump) -> None:
    """Start an engine to write engine.json again, if the dump has lost it."""
    if has_states(dump.root) and not EngineRecord.load(dump.root):
        async with open_servers(settings.servers, lambda: _own_servers(settings, dump)) as servers:
            record = await _engines(settings, dump, servers)[0].start()
        require_vouched(dump.root, record.file_name, dump.settings, record)
        record.claim(dump.root)


def require_planned_weights(engines: EngineSettings, dump: Dump) -> None:
    """Refuse a node that lacks the local weights that the dump was planned with."""
    recall_hashes(dump.root)
    recorded = [
        (engines.model.model, dump.settings.revision),
        (engines.servers.lora_path, dump.settings.lora),
    ]
    for folder, revision in recorded:
        if folder and os.path.isabs(folder):
            if not is_folder(folder):
                raise UsageError(f"{folder} is missing on this node: put it on shared storage")
            if revision and not same_weights(weights_revision(folder), revision):
                raise UsageError(
                    f"the weights in {folder} are not those that {dump.root} was planned with: "
                    "restore them, or use another --output-dir"
                )


def _own_servers(
    settings: EngineSettings, dump: Dump, node: Node | None = None
) -> list[OwnedServer]:
    if not uses_vllm(settings):
        return []
    logs, images = dump.root / LOGS, dump.plan().images
    return own_servers(settings, logs, images=images, node=node, lengths=Lengths.of(dump))


def _engines(settings: EngineSettings, dump: Dump, servers: Sequence[Server]) -> list[Engine]:
    return make_engines(settings, dump.settings, dump.plan().images, servers)


def _require_same_plan(root: Path, identity: str) -> None:
    if plan_identity(root) != identity:
        raise UsageError(
            f"{root} was planned anew, with other settings, after this job began: run or submit "
            "it again"
        )


def report(result: RunResult, *, strict: bool = False) -> int:
    """Print the summary and return the exit status."""
    counts = result.status
    print(describe(counts))
    if result.conversations:
        seconds = result.seconds
        print(
            f"This run dumped {result.conversations:,} conversations in {seconds:.1f} s: "
            f"{result.tokens:,} tokens ({result.computed_tokens:,} computed), "
            f"{result.tokens / seconds:,.0f} tokens/s, {format_bytes(result.bytes / seconds)}/s."
        )
    if result.advice:
        print(result.advice)
    if not counts.dumped + counts.pending + counts.failed:
        log("error: no row could be dumped; the summary gives the reasons")
    elif not result.complete:
        log("Rows remain or failed. The same command takes them up again.")
    elif strict and counts.invalid:
        log(f"error: {counts.invalid:,} rows are invalid, and --strict is set")
    else:
        return 0
    return 1
