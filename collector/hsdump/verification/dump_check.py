"""Checking a whole dump: its plan, every committed unit, and that nothing is left to do."""

import os
import re
from collections import defaultdict
from pathlib import Path

from hsdump.core.errors import DamagedError
from hsdump.dump.engine_record import FILE_NAME as ENGINE_FILE
from hsdump.dump.folder import Dump
from hsdump.dump.plan import Plan
from hsdump.formats import speculators
from hsdump.formats.speculators_rows import INCOMING
from hsdump.states.layout import SUFFIXES
from hsdump.verification.findings import Findings, check_all
from hsdump.verification.options import VerifyOptions
from hsdump.verification.plan_check import CheckedPlan
from hsdump.verification.repair import set_aside
from hsdump.verification.result import VerifyResult
from hsdump.verification.units import UnitChecker


def check_dump(dump: Dump, options: VerifyOptions, result: VerifyResult) -> None:
    """Raises DamagedError for a record without which nothing else can be checked."""
    commits = _list_commits(dump)  # before the plan, which a running job may extend
    plan = CheckedPlan(dump.root)
    if (last := max(commits, default=-1)) >= plan.num_units:
        raise DamagedError(f"{commits[last][0]} is not in the plan: restore plan/ from a copy")
    if dump.settings.format == "speculators":
        dump.row_numbers.refresh()  # if these are damaged, no conversation's file is to blame
    if commits and not (dump.root / ENGINE_FILE).exists():
        result.faults.append(f"{dump.root / ENGINE_FILE} is missing: restore it from a copy")
    if not options.sample_only:
        _check_units(dump, plan, commits, options, result)
        if dump.settings.format == "speculators":
            _check_arrow_files(dump, plan.plan, options.repair, result)
        elif dump.settings.format != "shards":
            result.faults += _strays(dump, plan)
    result.faults += _incompleteness(dump, plan.plan)


def _list_commits(dump: Dump) -> dict[int, list[Path]]:
    """Dump.survey opens some of these files, and stops at one that is damaged."""
    commits, first = defaultdict(list), dump.commit_path(0)
    for path in sorted(first.parent.glob(f"unit-*{first.suffix}")):
        if match := re.fullmatch(r"unit-(\d+)(\.\d+)?", path.stem):
            commits[int(match[1])].append(path)
    return dict(commits)


def _check_units(
    dump: Dump,
    plan: CheckedPlan,
    commits: dict[int, list[Path]],
    options: VerifyOptions,
    result: VerifyResult,
) -> None:
    checker = UnitChecker(dump)

    def check(unit: int) -> Findings:
        try:
            conversations = plan.read_unit(unit)
        except DamagedError as error:
            return Findings([str(error)])
        return checker.check(unit, commits[unit], conversations) if unit in commits else Findings()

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


def _check_arrow_files(dump: Dump, plan: Plan, repair: bool, result: VerifyResult) -> None:
    stale = speculators.stale_arrow_files(dump)
    result.faults += [f"{path} is missing, or differs from the plan" for path in stale]
    waiting = list((dump.root / INCOMING).glob("*" + SUFFIXES["speculators"]))
    if waiting:
        result.faults.append(
            f"{len(waiting)} files in {waiting[0].parent} are not in speculators' dataset yet: "
            "run the same `hsdump run` line again"
        )
    result.repairable |= bool(stale)
    if repair and stale:
        result.set_aside += set_aside(dump.root, stale)
        speculators.publish(dump, plan)


def _strays(dump: Dump, plan: CheckedPlan) -> list[str]:
    """Files that the trainer would take for conversations."""
    suffix, faults = SUFFIXES[dump.settings.format], []
    planned = {dump.conversation_file(*place) for place in plan.places()}
    for folder, _, names in os.walk(dump.root):
        for path in (Path(folder, name) for name in sorted(names) if name.endswith(suffix)):
            if str(path.relative_to(dump.root)) not in planned:
                faults.append(f"{path} is not in the plan, yet the trainer would load it: move it")
    return faults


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
            f"are not dumped; {dump.commit_path(pending[0])} is missing{more}. "
            "Run the same `hsdump run` line again"
        )
    if survey.failures:
        first = next(iter(survey.failures.values()))
        faults.append(
            f"incomplete: {len(survey.failures):,} conversations failed, the first with "
            f"{first.reason} ({first.detail}). See `hsdump status --rows`"
        )
    return faults
