"""Checking a dump, or a view's part of one: its plan, its units, and that nothing is left to do."""

from pathlib import Path

import numpy as np

from hsdump.common.errors import DamagedError, OutageError
from hsdump.common.outages import confirm_absent
from hsdump.common.tasks import check_all
from hsdump.dataset.verify.options import VerifyOptions
from hsdump.dataset.verify.repair import set_aside
from hsdump.dataset.verify.result import VerifyResult
from hsdump.store.dump.audit import (
    CheckedPlan,
    audit_unit,
    describe_suspect_records,
    require_engine_record,
)
from hsdump.store.dump.engine_record import EngineRecord, logged_engines
from hsdump.store.dump.folder import Dump, require_planned
from hsdump.store.dump.view import Member
from hsdump.store.formats.base import Planned
from hsdump.store.states.findings import Findings


def check_dump(member: Member, options: VerifyOptions, result: VerifyResult) -> None:
    """Add a dump's faults to `result`. Raise DamagedError if it cannot be checked at all."""
    dump = member.dump
    commits = dump.format.commits()  # before the plan, which a running job may extend
    plan = CheckedPlan(dump.root)
    require_planned(commits, plan.num_units)
    dump.format.check_records()
    dump.survey()  # its listings drop what this node has cached as missing
    for check_record in (require_engine_record, logged_engines):
        try:
            check_record(dump.root)
        except DamagedError as error:
            result.faults.append(str(error))
    faulty: dict[int, list[Path]] = {}
    if not options.sample_only:
        trusts_records, faulty = _check_units(member, plan, commits, options, result)
        _check_folder(dump, options.repair and trusts_records, result)
    result.faults += _incompleteness(member, named_units=[] if options.repair else list(faulty))


def _check_units(
    member: Member,
    plan: CheckedPlan,
    commits: dict[int, list[Path]],
    options: VerifyOptions,
    result: VerifyResult,
) -> tuple[bool, dict[int, list[Path]]]:
    """Return whether the records can be trusted over the files, and each unit's faulty files."""
    dump, chosen = member.dump, member.mask_in(plan.plan)
    record = EngineRecord.load(dump.root)
    # A run checks a unit even if all its conversations are removed, so a repair must reach it.
    units = list(range(plan.num_units)) if member.indexes is None else member.units_in(plan.plan)

    def check(unit: int) -> Findings:
        try:
            planned = {c.index: c for c in plan.read_unit(unit)}
            own = commits.get(unit, [])
            return _check_unit(dump, unit, own, planned, record, chosen, plan.plan.removed)
        except (DamagedError, OutageError) as error:  # it names no file, so a repair moves none
            return Findings([str(error)])

    total, faulty = Findings(), dict[int, list[Path]]()
    for unit, found in zip(units, check_all(check, units, options.workers, "unit"), strict=True):
        total.add(found)
        if files := found.damaged + found.mismatched:
            faulty[unit] = files
    confirm_absent(total.missing)
    result.num_conversations, result.num_bytes = total.num_conversations, total.num_bytes
    result.faults += total.faults
    # One wrong digit in dump.json must not make a repair throw a whole dump away.
    if total.contradicts_records:
        result.faults.append(
            f"{describe_suspect_records(dump.root)}; --repair leaves the units alone"
        )
        return False, faulty
    result.repairable = bool(faulty)
    if options.repair:
        for unit, files in faulty.items():
            own = commits.get(unit, [])
            result.set_aside += set_aside(dump.root, [*(p for p in files if p not in own), *own])
    return True, faulty


def _check_unit(
    dump: Dump,
    unit: int,
    commits: list[Path],
    planned: Planned,
    record: EngineRecord | None,
    chosen: np.ndarray,
    removed: np.ndarray,
) -> Findings:
    """Check a whole unit, since a repair redoes it all. Count only the chosen conversations."""
    findings, norm = Findings(), record.norm if record else None
    present = dump.format.check_unit(unit, commits, planned, norm, findings, removed)
    findings.num_conversations = int(chosen[list(present)].sum())
    audited = audit_unit(dump, unit, commits, planned, record)
    # If both checks fault a file, keep the full check's message, which says more.
    known = tuple(f"{path} " for path in findings.damaged + findings.mismatched)
    audited.faults = [fault for fault in audited.faults if not fault.startswith(known)]
    findings.add(audited)
    return findings


def _check_folder(dump: Dump, repair: bool, result: VerifyResult) -> None:
    findings = Findings()
    dump.format.check_folder(dump.plan, findings)
    result.faults += findings.faults
    result.faults += [
        f"{each}: run the same `hsdump run` line again" for each in findings.unfinished
    ]
    result.repairable |= bool(findings.damaged)
    if repair and (findings.damaged or findings.unfinished):
        result.set_aside += set_aside(dump.root, findings.damaged)
        dump.format.publish(dump.plan)


def _incompleteness(member: Member, named_units: list[int]) -> list[str]:
    """Report what is not dumped, except in `named_units`, whose faults are reported."""
    dump = member.dump
    try:
        survey = dump.survey()
    except DamagedError as error:
        return [str(error)]
    chosen = member.mask_in(survey.plan)
    total = int(chosen.sum())
    if not total:
        return [f"{dump.root} is incomplete: it has no planned conversation"]
    pending, faults = chosen & ~survey.dumped & ~np.isin(survey.units, named_units), []
    pending[list(survey.failures)] = False
    if units := np.unique(survey.units[pending]).tolist():
        more = f", like {len(units) - 1:,} more" if units[1:] else ""
        state = "lacks some" if units[0] in survey.committed else "is missing"
        faults.append(
            f"incomplete: {pending.sum():,} of {total:,} conversations "
            f"are not dumped; {dump.format.commit_path(units[0])} {state}{more}. "
            "Run the same `hsdump run` line again"
        )
    if failures := [failure for index, failure in survey.failures.items() if chosen[index]]:
        first = failures[0]
        faults.append(
            f"incomplete: {len(failures):,} conversations failed, the first with "
            f"{first.reason} ({first.detail}). See `hsdump status --rows`"
        )
    return faults
