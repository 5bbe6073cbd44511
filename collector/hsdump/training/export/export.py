"""Rewriting a dump or a view for a trainer. The export is a dump, with the source's units."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

import numpy as np
import torch
from tqdm import tqdm

from hsdump.common.errors import DamagedError, StorageError, UsageError
from hsdump.dataset.states import StateReader
from hsdump.store.dump.audit import audit, audit_unit
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump, Failure
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.space import check_space
from hsdump.store.dump.view import members_of
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Fault, Order
from hsdump.store.writer.writer import UnitWriter
from hsdump.training.export.card import finish_dump
from hsdump.training.export.options import ExportConfig
from hsdump.training.export.setup import create_export
from hsdump.training.export.view_plan import ExportSource, survey_sources

Slots = dict[str, torch.Tensor]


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
    sources = survey_sources(members_of(config.dump))
    if not any(source.survey.committed for source in sources):
        empty = sources[0].member.dump.root
        raise UsageError(f"{empty} holds no states yet: fill it with `hsdump run`")
    target = create_export(config, sources)
    units = np.concatenate([source.new_units() for source in sources])
    share, count = list(filter(config.takes, range(units.max() + 1))), len(units)
    audit(target, share)
    in_target, in_share = target.survey(), np.isin(units, share)
    before, offered = in_target.dumped[:count], np.concatenate(list(map(_committed, sources)))
    wanted = np.zeros(len(in_target.dumped), bool)  # a run may have added to the export's plan
    wanted[:count] = in_share & ~before & offered
    if not config.ignore_free_space:
        check_space(target, in_target.plan, wanted)
    for source in sources:
        for old, failure in source.survey.failures.items():
            if (new := source.new_index(old)) is not None and in_share[new] and not before[new]:
                target.record_failure(new, replace(failure, unit=int(units[new])))

    copier = _Copier(sources, target, in_target.plan)
    damaged = _copy_units(copier, np.unique(in_target.units[wanted]).tolist(), config.workers)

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


def _committed(source: ExportSource) -> np.ndarray:
    """With the lost ones, which copying reports as damaged."""
    return np.asarray((source.survey.dumped | source.survey.lost)[source.indexes])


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
    def __init__(self, sources: Sequence[ExportSource], target: Dump, plan: Plan) -> None:
        self.plan, self.stop, self._target = plan, threading.Event(), target
        record = EngineRecord.load(target.root)
        assert record
        self._record = record
        self._readers = {source: StateReader(source.member.dump) for source in sources}
        self._origins = [(source, unit) for source in sources for unit in source.units.tolist()]

    def copy(self, unit: int) -> None:
        """Add one pass to a unit, with those conversations that only the source has."""
        target, format, passes = self._target, self._target.format, self._target.format.passes(unit)
        source, old_unit = self._origins[unit]
        dump, commits = source.member.dump, source.survey.committed[old_unit]
        olds = {c.index: c for c in source.survey.plan.read_unit(old_unit)}
        if faults := audit_unit(dump, old_unit, commits, olds, source.record).faults:
            raise DamagedError(faults[0])
        news, held = source.renamed(list(olds.values())), dump.format.indexes_in(commits)
        done = format.dumped(unit, passes, {c.index: c for c in news.values()})
        originals = {c.index: olds[i] for i, c in news.items() if i in held and c.index not in done}
        todo = [c for c in news.values() if c.index in originals]
        _check_bytes(dump, old_unit, list(originals.values()))

        def read(conversation: Conversation) -> Slots:
            return self._readers[source].slots(old_unit, originals[conversation.index])

        norm, settings_hash = self._record.norm, target.settings.hash_for_stamps(self._record)
        shares = bool(self.plan.units.shared_prefixes[unit])
        while order := Order.for_pass(format, unit, len(passes), todo, norm, shares, settings_hash):
            failed = self._write(order, read)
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

    def _write(self, order: Order, read: Callable[[Conversation], Slots]) -> dict[int, Fault]:
        """Return the conversations that cannot be stored, by index."""
        writer = UnitWriter(order)
        try:
            for position, conversation in enumerate(order.conversations):
                if self.stop.is_set():
                    raise CancelledError
                if not writer.receipt.done():  # it is done early when the disk has failed
                    writer.add(position, read(conversation))
        finally:
            writer.close()
        receipt = writer.receipt.result()
        if receipt.error:
            raise StorageError(receipt.error.detail)
        return {
            order.conversations[position].index: fault for position, fault in receipt.faults.items()
        }


def _check_bytes(source: Dump, unit: int, conversations: Sequence[Conversation]) -> None:
    """First, since a copy of damaged states would get checksums that hold."""
    for path in source.format.files_of(unit, conversations):
        try:
            source.format.check_bytes(path)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing") from None
