"""Rewriting a dump for a trainer. The export is a dump itself, with the same plan and units."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from hsdump.capture.order import Order
from hsdump.capture.receipt import Fault
from hsdump.capture.writer import UnitWriter
from hsdump.core.errors import DamagedError, StorageError, UsageError
from hsdump.dump.audit import audit, audit_unit, require_engine_record
from hsdump.dump.engine_record import EngineRecord
from hsdump.dump.folder import Dump, Failure, Survey
from hsdump.dump.space import check_space
from hsdump.exporting.finish import finish_dump
from hsdump.exporting.options import ExportConfig
from hsdump.exporting.setup import create_export
from hsdump.reading.states import StateReader
from hsdump.states.conversation import Conversation


@dataclass(frozen=True)
class ExportResult:
    """Counts are of conversations, in this process's share of the units."""

    planned: int
    exported: int  # by this call or an earlier one
    added: int  # by this call
    failures: dict[int, Failure]  # by conversation index
    damaged: list[str]  # a message for each unit of the source that was left out
    advice: str  # the trainer's flags

    @property
    def complete(self) -> bool:
        return self.planned == self.exported


def export(config: ExportConfig) -> ExportResult:
    """Write what the source has and the output lacks. A damaged unit is left out and reported."""
    source = Dump(config.dump)
    in_source = source.survey()
    if not in_source.committed:
        raise UsageError(f"{source.root} holds no states yet: fill it with `hsdump run`")
    require_engine_record(source.root)
    plan, record = in_source.plan, EngineRecord.load(source.root)
    assert record
    target = create_export(config, source, plan, record)
    share = list(filter(config.takes, range(len(plan.units))))
    audit(target, share)
    in_share, count = np.isin(in_source.units, share), plan.num_conversations
    before = target.survey().dumped[:count]
    wanted = in_share & ~before & (in_source.dumped | in_source.lost)
    if not config.ignore_free_space:
        check_space(target, plan, wanted)
    for index, failure in in_source.failures.items():
        if in_share[index] and not before[index]:
            target.record_failure(index, failure)

    copier = _Copier(source, in_source, target, record)
    damaged = _copy_units(copier, np.unique(in_source.units[wanted]).tolist(), config.workers)

    after, ours = target.survey(), set(share)
    had, has = (int(dumped[in_share].sum()) for dumped in (before, after.dumped[:count]))
    return ExportResult(
        planned=int(in_share.sum()),
        exported=has,
        added=has - had,
        failures={index: f for index, f in after.failures.items() if f.unit in ours},
        damaged=damaged,
        advice=finish_dump(target.root),
    )


def _copy_units(copier: "_Copier", units: list[int], workers: int) -> list[str]:
    tokens, damaged = copier.plan.units.num_tokens, []
    total = int(tokens[units].sum())
    pool = ThreadPoolExecutor(workers)  # reading, checksums, packing and writing release the GIL
    try:
        futures = {pool.submit(copier.copy, unit): unit for unit in units}
        with tqdm(desc="Exporting", total=total, unit="tok", unit_scale=True, disable=None) as bar:
            for future in as_completed(futures):
                try:
                    future.result()
                except DamagedError as error:
                    damaged.append(str(error))
                bar.update(int(tokens[futures[future]]))
    finally:
        copier.stop.set()
        pool.shutdown(cancel_futures=True)
    return sorted(damaged)


class _Copier:
    def __init__(self, source: Dump, in_source: Survey, target: Dump, record: EngineRecord) -> None:
        self.plan, self.stop = in_source.plan, threading.Event()
        self._source, self._in_source, self._target = source, in_source, target
        self._record, self._reader = record, StateReader(source)

    def copy(self, unit: int) -> None:
        """Add one pass to a unit, with those conversations that only the source has."""
        target, format, passes = self._target, self._target.format, self._target.format.passes(unit)
        planned = {c.index: c for c in self.plan.read_unit(unit)}
        commits = self._in_source.committed[unit]
        if faults := audit_unit(self._source, unit, commits, planned, self._record).faults:
            raise DamagedError(faults[0])
        done = format.dumped(unit, passes, planned)
        new = self._source.format.indexes_in(commits) - done
        todo = [c for c in planned.values() if c.index in new]
        self._check_source(unit, todo)
        norm, recipe = self._record.norm, target.settings.recipe(self._record)
        shares = bool(self.plan.units.shared_prefixes[unit])
        while order := Order.for_pass(format, unit, len(passes), todo, norm, shares, recipe):
            failed = self._write(unit, order)
            for index, fault in failed.items():
                target.record_failure(index, Failure(unit, fault.reason, fault.detail))
            todo = [c for c in todo if c.index not in failed]
            if not failed:
                break
        listed = format.indexes_in(passes)  # a lost file that is written again needs no new pass
        if unlisted := [c for c in todo if c.index not in listed]:
            format.finish_pass(unit, len(passes), unlisted)
        for index in format.indexes_in(format.passes(unit)) - done:  # another pass may have won
            target.forget_failure(unit, index)

    def _check_source(self, unit: int, conversations: Sequence[Conversation]) -> None:
        """First, since a copy of damaged states would get checksums that hold."""
        for path in self._source.format.files_of(unit, conversations):
            try:
                self._source.format.check_bytes(path)
            except FileNotFoundError:
                raise DamagedError(f"{path} is missing") from None

    def _write(self, unit: int, order: Order) -> dict[int, Fault]:
        """Return the conversations that cannot be stored, by index."""
        writer = UnitWriter(order)
        try:
            for position, conversation in enumerate(order.conversations):
                if self.stop.is_set():
                    raise CancelledError
                if not writer.receipt.done():  # it is done early when the disk has failed
                    writer.add(position, self._reader.slots(unit, conversation))
        finally:
            writer.close()
        receipt = writer.receipt.result()
        if receipt.error:
            raise StorageError(receipt.error.detail)
        return {
            order.conversations[position].index: fault for position, fault in receipt.faults.items()
        }
