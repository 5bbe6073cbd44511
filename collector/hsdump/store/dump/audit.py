"""Holding a dump's files against its records, before a run counts on them. No state is read."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from hsdump.common.errors import DamagedError
from hsdump.common.parallel import check_all
from hsdump.store.containers.stamps import Stamp
from hsdump.store.dump.checked_plan import CheckedPlan
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump, require_planned
from hsdump.store.dump.ownership import has_states
from hsdump.store.formats.base import Planned
from hsdump.store.states.conversation import contents_hash
from hsdump.store.states.findings import Findings
from hsdump.store.states.stored import MismatchError

SHOWN_FAULTS = 10


def audit(dump: Dump, units: Sequence[int], *, units_only: bool = False) -> None:
    """Raise unless all that belongs to these units, or to none, is explained. Files may be gone."""
    commits = dump.format.commits()  # before the plan, which a running job may extend
    plan = CheckedPlan(dump.root)
    require_planned(commits, plan.num_units)
    dump.format.check_records()
    plan.check_token_files(units)

    def check(unit: int) -> Findings:
        return audit_unit(dump, unit, commits.get(unit, []), plan.list_unit(unit), record)

    record, findings = EngineRecord.load(dump.root), Findings()
    for found in check_all(check, units, unit="unit"):
        findings.add(found)
    if not units_only:
        dump.format.check_folder(dump.plan, findings)
    if findings.contradicts_records and len(units) < plan.num_units:
        audit(dump, range(plan.num_units))  # only all the files together can speak against them
    if findings.faults:
        raise _refusal(dump.root, findings)
    if findings.num_agreeing:
        require_engine_record(dump.root)


def audit_unit(
    dump: Dump, unit: int, commits: Sequence[Path], planned: Planned, record: EngineRecord | None
) -> Findings:
    findings, recipe = Findings(), dump.settings.recipe(record) if record else None
    for path, conversations in dump.format.found_files(unit, commits, planned, findings):
        with findings.checking(path):
            try:
                if not (stamp := Stamp.read(path)):
                    dump.format.check_tables(path, conversations, record.norm if record else None)
                elif recipe and stamp.recipe != recipe:
                    raise MismatchError(f"{path} was made with other settings or another model")
                elif stamp.contents != contents_hash(conversations):
                    raise MismatchError(f"{path} holds other tokens than the plan has for it")
            except FileNotFoundError:
                if path.is_symlink():
                    raise
                continue  # another worker has just published it
            findings.num_agreeing += 1
    return findings


def require_engine_record(root: Path) -> None:
    if has_states(root) and not (path := root / EngineRecord.file_name).exists():
        raise DamagedError(
            f"{path} is missing: restore it from a copy, or have `hsdump run --output-dir "
            f"{shlex.quote(str(root))}` write it again, on a machine that can start the model"
        )


def suspect_records(root: Path) -> str:
    return (
        f"no file agrees with dump.json, engine.json and plan/ in {root}, so one of those may be "
        "what is wrong. Restore them from a copy, or start again in another --output-dir"
    )


def _refusal(root: Path, findings: Findings) -> DamagedError:
    lines = [f"{root} holds files that its records do not explain, so nothing was dumped:"]
    lines += [f"  {fault}" for fault in findings.faults[:SHOWN_FAULTS]]
    if more := len(findings.faults[SHOWN_FAULTS:]):
        lines.append(f"  and {more:,} more, which `hsdump verify` lists")
    if findings.contradicts_records:
        lines.append(f"In fact {suspect_records(root)}")
    elif findings.damaged or findings.mismatched:
        repair = f"hsdump verify --repair {shlex.quote(str(root))}"
        lines.append(f"Run `{repair}` to set them aside, then the same command to redo them")
    return DamagedError("\n".join(lines))
