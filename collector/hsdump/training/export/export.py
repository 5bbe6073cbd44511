"""`hsdump export`: rewrite a dump or a view in a trainer's format.

The export is itself a dump, with the same units as its source.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from hsdump.common.errors import DamagedError, UsageError
from hsdump.common.outages import DEFAULT_TIMEOUT, Patience, confirm_absent
from hsdump.dataset.states import StateReader
from hsdump.store.dump.audit import audit, audit_unit
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump, Failure, Survey
from hsdump.store.dump.passes import WrittenFiles, next_order
from hsdump.store.dump.space import check_space
from hsdump.store.dump.view import members_of
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.windows import kept_positions
from hsdump.store.writer.order import Fault, Order
from hsdump.store.writer.writer import UnitWriter
from hsdump.training.export.card import finish_dump
from hsdump.training.export.options import ExportConfig
from hsdump.training.export.setup import create_export
from hsdump.training.export.view_plan import ExportSource, copies_plan, survey_sources

ReadStates = Callable[[Conversation, np.ndarray | None], dict[str, torch.Tensor]]  # by slot


@dataclass(frozen=True)
class ExportResult:
    """The outcome of an export. It counts the conversations of this process's share of units."""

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
    members = members_of(config.dump)
    whole = copies_plan(config.dump, config.output_dir, config.window)
    sources = survey_sources(members, whole=whole)
    if not any(source.survey.committed for source in sources):
        empty = sources[0].member.dump.root
        raise UsageError(f"{empty} holds no states yet: fill it with `hsdump run`")
    if not any(len(source.indexes) for source in sources):
        raise UsageError(f"every conversation of {config.dump} has been removed from its input")
    target = create_export(config, sources, whole=whole)
    units = np.concatenate([source.new_units() for source in sources])  # of each conversation
    share = list(filter(config.takes, range(units.max() + 1)))
    audit(target, share)
    survey, count = target.survey(), len(units)
    in_share, before = np.isin(units, share) & ~survey.plan.removed[:count], survey.dumped[:count]
    available = np.concatenate([_committed(source) for source in sources])
    wanted = np.zeros(len(survey.dumped), bool)  # a run may have added to the export's plan
    wanted[:count] = in_share & available & ~before
    if not config.ignore_free_space:
        check_space(target, survey.plan, wanted)
    for source in sources:
        for old, failure in source.survey.failures.items():
            new = source.new_index(old)
            if new is not None and in_share[new] and not before[new]:
                target.record_failure(new, replace(failure, unit=int(units[new])))

    copier = _Copier(sources, target, survey)
    damaged = _copy_units(copier, np.unique(survey.units[wanted]).tolist(), config.workers)

    after, own_units = target.survey(), set(share)
    exported = int(after.dumped[:count][in_share].sum())
    return ExportResult(
        planned=int(in_share.sum()),
        exported=exported,
        added=exported - int(before[in_share].sum()),
        failures={index: f for index, f in after.failures.items() if f.unit in own_units},
        damaged=damaged,
        advice=finish_dump(target.root),
    )


def _committed(source: ExportSource) -> np.ndarray:
    """A mask of the committed conversations. Lost ones count, so that copying reports them."""
    return np.asarray((source.survey.dumped | source.survey.lost)[source.indexes])


def _copy_units(copier: "_Copier", units: list[int], workers: int) -> list[str]:
    """Copy the units in parallel, and return a message for each damaged one."""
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
    """Copies units from the sources into the export. Several threads may call `copy` at once."""

    def __init__(self, sources: Sequence[ExportSource], target: Dump, survey: Survey) -> None:
        self.plan, self.stop, self._target = survey.plan, threading.Event(), target
        record = EngineRecord.load(target.root)
        assert record
        self._record = record
        self._readers = {source: StateReader(source.member.dump) for source in sources}
        self._origins = [(source, unit) for source in sources for unit in source.units.tolist()]
        self._failed_before: dict[int, set[int]] = defaultdict(set)  # by unit
        for index, failure in survey.failures.items():
            self._failed_before[failure.unit].add(index)

    def copy(self, unit: int) -> None:
        """Write the conversations of a unit that the source has and the export lacks."""
        patience = Patience(DEFAULT_TIMEOUT, self.stop.is_set)
        patience.call(partial(self._copy, unit, WrittenFiles()))

    def _copy(self, unit: int, written: WrittenFiles) -> None:
        source, old_unit = self._origins[unit]
        dump, commits = source.member.dump, source.survey.committed[old_unit]
        planned = {c.index: c for c in source.survey.plan.read_unit(old_unit)}
        findings = audit_unit(dump, old_unit, commits, planned, source.record)
        if findings.faults:
            confirm_absent(findings.missing)
            raise DamagedError(findings.faults[0])
        committed = dump.format.indexes_in(commits)
        kept = {index for index in committed if not source.survey.plan.removed[index]}
        renamed = source.renamed([c for c in planned.values() if c.index in kept])
        wanted = {new.index: new for new in renamed.values()}
        originals = {new.index: planned[old_index] for old_index, new in renamed.items()}
        given_up: set[int] = set()
        make_order = partial(
            next_order,
            self._target,
            self.plan,
            unit,
            self._record,
            wanted,
            failed_before=self._failed_before[unit],
            given_up=given_up,
        )
        while order := written.next_order(make_order):
            to_read = [originals[c.index] for c in order.conversations]
            _check_bytes(dump, old_unit, to_read)
            read = partial(self._readers[source].slots, old_unit)
            faults = self._write(order, to_read, read)
            if not faults:
                written.add(order)
            for position, fault in faults.items():
                index = order.conversations[position].index
                self._target.record_failure(index, Failure(unit, fault.reason, fault.detail))
                given_up.add(index)

    def _write(
        self, order: Order, originals: Sequence[Conversation], read: ReadStates
    ) -> dict[int, Fault]:
        """Write an order. Return the conversations that cannot be stored, by position."""
        writer = UnitWriter(order)
        try:
            for position, conversation in enumerate(originals):
                if self.stop.is_set():
                    raise CancelledError
                if not writer.receipt.done():  # it is done early when the disk has failed
                    window = order.window
                    kept = kept_positions(conversation.loss_mask, window) if window else None
                    writer.add(position, read(conversation, kept), kept)
        finally:
            writer.close()
        receipt = writer.receipt.result()
        if receipt.error:
            raise receipt.error.as_error()
        return receipt.faults


def _check_bytes(source: Dump, unit: int, conversations: Sequence[Conversation]) -> None:
    """Verify the source's checksums. A copy of damaged states would get new, valid ones."""
    for path in source.format.files_of(unit, conversations):
        try:
            source.format.check_bytes(path)
        except FileNotFoundError:
            confirm_absent([path])
            raise DamagedError(f"{path} is missing") from None
