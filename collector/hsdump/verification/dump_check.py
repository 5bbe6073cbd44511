"""Checking a whole dump: its plan, every committed unit, and that nothing is left to do."""

from pathlib import Path

from hsdump.core.errors import DamagedError
from hsdump.dump.engine_record import EngineRecord
from hsdump.dump.folder import Dump
from hsdump.dump.plan import Plan
from hsdump.formats.base import Planned
from hsdump.states.findings import Findings
from hsdump.states.norm import FinalNorm
from hsdump.verification.options import VerifyOptions
from hsdump.verification.parallel import check_all
from hsdump.verification.plan_check import CheckedPlan
from hsdump.verification.repair import set_aside
from hsdump.verification.result import VerifyResult


def check_dump(dump: Dump, options: VerifyOptions, result: VerifyResult) -> None:
    """Raises DamagedError for a record without which nothing else can be checked."""
    commits = dump.format.commits()  # before the plan, which a running job may extend
    plan = CheckedPlan(dump.root)
    if (last := max(commits, default=-1)) >= plan.num_units:
        raise DamagedError(f"{commits[last][0]} is not in the plan: restore plan/ from a copy")
    dump.format.check_records()
    if commits and not (path := dump.root / EngineRecord.file_name).exists():
        result.faults.append(f"{path} is missing: restore it from a copy")
    if not options.sample_only:
        _check_units(dump, plan, commits, options, result)
        _check_folder(dump, options.repair, result)
    result.faults += _incompleteness(dump, plan.plan)


def _check_units(
    dump: Dump,
    plan: CheckedPlan,
    commits: dict[int, list[Path]],
    options: VerifyOptions,
    result: VerifyResult,
) -> None:
    record = EngineRecord.load(dump.root)
    norm = record.norm if record else None

    def check(unit: int) -> Findings:
        try:
            conversations = plan.read_unit(unit)
        except DamagedError as error:
            return Findings([str(error)])
        if unit not in commits:
            return Findings()
        return _check_unit(
            dump, unit, len(commits[unit]), {c.index: c for c in conversations}, norm
        )

    faulty: dict[int, Findings] = {}
    for unit, findings in enumerate(
        check_all(check, range(plan.num_units), options.workers, "unit")
    ):
        result.num_conversations += findings.num_conversations
        result.num_bytes += findings.num_bytes
        result.faults += findings.faults
        if findings.damaged or findings.mismatched:
            faulty[unit] = findings
    # One wrong digit in dump.json must not make a repair throw a whole dump away.
    records_suspect = bool(faulty) and all(u in faulty and faulty[u].mismatched for u in commits)
    if records_suspect:
        result.faults.append(
            f"no unit agrees with dump.json and engine.json in {dump.root}, so one of those two "
            "may be what is wrong; --repair leaves the units alone"
        )
    result.repairable = bool(faulty) and not records_suspect
    if result.repairable and options.repair:
        for unit, findings in faulty.items():
            files = [p for p in findings.damaged + findings.mismatched if p not in commits[unit]]
            result.set_aside += set_aside(dump.root, [*files, *commits[unit]])


def _check_unit(
    dump: Dump, unit: int, num_passes: int, planned: Planned, norm: FinalNorm | None
) -> Findings:
    format, findings = dump.format, Findings()
    present: set[int] = set()
    for number in range(num_passes):
        with findings.checking(commit := format.commit_path(unit, number)):
            present |= format.check_commit(commit, planned, norm, findings)
    lost = (
        []
        if findings.faults
        else [i for i in planned.keys() - present if not dump.failure(unit, i)]
    )
    if lost and len(format.passes(unit)) <= num_passes:  # else a run has just added them
        first = format.commit_path(unit)
        fault = f"{first} lacks {len(lost)} of its unit's conversations"
        findings.blame(first, f"{fault}, and they are not recorded as failed")
    format.check_conversations(unit, planned, present, norm, findings)
    findings.num_conversations = len(present)
    return findings


def _check_folder(dump: Dump, repair: bool, result: VerifyResult) -> None:
    dump.format.check_folder(dump.plan, findings := Findings())
    result.faults += findings.faults
    result.repairable |= bool(findings.damaged)
    if repair and findings.damaged:
        result.set_aside += set_aside(dump.root, findings.damaged)
        dump.format.publish(dump.plan)


def _incompleteness(dump: Dump, plan: Plan) -> list[str]:
    try:
        survey = dump.survey()
    except DamagedError as error:
        return [str(error)]
    if not plan.num_conversations:
        return [f"{dump.root} is incomplete: it has no planned conversation"]
    counts = plan.units.num_conversations
    pending = [unit for unit in range(len(counts)) if unit not in survey.committed]
    faults = []
    if pending:
        more = f", like {len(pending) - 1:,} more" if pending[1:] else ""
        faults.append(
            f"incomplete: {counts[pending].sum():,} of {plan.num_conversations:,} conversations "
            f"are not dumped; {dump.format.commit_path(pending[0])} is missing{more}. "
            "Run the same `hsdump run` line again"
        )
    if survey.failures:
        first = next(iter(survey.failures.values()))
        faults.append(
            f"incomplete: {len(survey.failures):,} conversations failed, the first with "
            f"{first.reason} ({first.detail}). See `hsdump status --rows`"
        )
    return faults
