"""The status of every input row, from the plan's ledger and a survey of the dump."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hsdump.common.terminal import format_bytes, printable
from hsdump.store.dump.folder import Dump, Survey
from hsdump.store.dump.notes import meaning, remedy
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import ABSENT, PLANNED, SUPERSEDED, Share, Tally

STATUSES = ("dumped", "pending", "skipped", "invalid", "failed")


@dataclass(frozen=True)
class Status:
    """The counts of `hsdump status`."""

    rows: int  # the sum of the next five
    dumped: int
    pending: int
    skipped: int
    invalid: int
    failed: int
    tokens: int  # dumped
    bytes: int  # on disk
    planned_tokens: int
    trained_tokens: int  # of those planned
    stored_rows: int  # the planned tokens, each shared prefix counted once
    absent: int  # rows that were planned from an earlier input, and are not in the latest
    reasons: dict[str, dict[str, Tally]]  # by status, then by reason
    notes: dict[str, Tally]  # what is not used or was left out, and truncations
    lost: int = 0  # pending rows that were dumped, but whose files are gone or damaged
    shares: list[Share] = field(default_factory=list)  # of a sample or a token budget

    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("rows", *STATUSES, "tokens", "bytes")}


def status(root: str | os.PathLike[str]) -> Status:
    """Count a dump's rows. Safe while it is being written."""
    survey = Dump(Path(root)).survey()
    plan = survey.plan
    last = plan.parts[-1] if plan.parts else None
    counts, reasons = (last.counts, dict(last.reasons)) if last else ({}, {})
    dumped = int(survey.dumped.sum())
    tokens = int(plan.catalog(["num_tokens"])[0].to_numpy()[survey.dumped].sum(dtype="int64"))
    if counts.get(SUPERSEDED):  # their rows are counted as `changed`
        for table in plan.ledger(["status", "index"]):
            hidden = table.filter(pc.equal(table["status"], SUPERSEDED))
            dumped -= int(survey.dumped[hidden["index"].to_numpy()].sum())
    if failures := _failure_tallies(plan, survey):
        reasons["failed"] = failures
    failed = sum(tally.count for tally in failures.values())
    planned = counts.get(PLANNED, 0) + counts.get(ABSENT, 0)
    skipped, invalid = counts.get("skipped", 0), counts.get("invalid", 0)
    return Status(
        rows=planned + skipped + invalid,
        dumped=dumped,
        pending=planned - dumped - failed,
        skipped=skipped,
        invalid=invalid,
        failed=failed,
        tokens=tokens,
        bytes=survey.bytes,
        planned_tokens=int(plan.units.num_tokens.sum()),
        trained_tokens=int(plan.units.num_trained.sum()),
        stored_rows=int(plan.units.num_stored_rows.sum()),
        absent=counts.get(ABSENT, 0),
        reasons=reasons,
        notes=last.notes if last else {},
        lost=int(survey.lost.sum()),
        shares=last.shares if last else [],
    )


def row_statuses(root: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of `hsdump status --rows`."""
    survey = Dump(root).survey()
    plan, is_dumped = survey.plan, survey.dumped
    columns = ["file", "row", "id", "status", "reason", "conversation_id", "detail", "index"]
    for table in plan.ledger(columns):
        for line in table.filter(pc.not_equal(table["status"], SUPERSEDED)).to_pylist():
            index = line.pop("index")
            if line["status"] == ABSENT:
                line["detail"] = "planned from an earlier input, and not in the latest"
            if failure := survey.failures.get(index):
                line.update(status="failed", reason=failure.reason, detail=failure.detail)
            elif index is not None:
                line["status"] = "dumped" if is_dumped[index] else "pending"
            yield line


def describe(status: Status) -> str:
    """Write the summary that `hsdump status` prints. It accounts for every row."""
    lines = [f"{_rows(status.rows)}: " + ", ".join(f"{getattr(status, s):,} {s}" for s in STATUSES)]
    for name in STATUSES:
        for reason, tally in status.reasons.get(name, {}).items():
            lines.append(f"  {tally.count:,} {name}, {reason}. {_example(tally)}: {tally.detail}")
    lines += describe_notes(status.notes)
    lines += map(describe_share, status.shares)
    if status.lost:
        lines.append(f"  Pending again, as their files are gone or damaged: {_rows(status.lost)}")
    if status.absent:
        lines.append(f"  Kept from an earlier input, and not in the latest: {_rows(status.absent)}")
    lines.append(
        f"{status.planned_tokens:,} tokens planned, {status.trained_tokens:,} of them trained; "
        f"{status.tokens:,} dumped, in {format_bytes(status.bytes)}"
    )
    if saved := status.planned_tokens - status.stored_rows:
        lines.append(
            f"Shared prefixes save {saved / status.planned_tokens:.1%}: the states of "
            f"{status.stored_rows:,} tokens are stored"
        )
    return "\n".join(map(printable, lines))


def describe_note(note: str, num_rows: int) -> str:
    return f"  In {_rows(num_rows)}: {meaning(note)}."


def describe_notes(notes: dict[str, Tally]) -> list[str]:
    lines = []
    for note, tally in notes.items():
        line, advice = f"{describe_note(note, tally.count)} {_example(tally)}", remedy(note)
        lines.append(f"{line}. {advice}" if advice else line)
    return lines


def describe_share(share: Share) -> str:
    name = share.input or "the input"
    if share.is_short:
        return (
            f"  Too small for its share: {name} has only {share.taken:,} of {share.wanted:,} "
            f"{share.unit}, in {_rows(share.rows)}"
        )
    return f"  Drawn from the {_rows(share.rows)} of {name}: {share.taken:,} {share.unit}"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _example(tally: Tally) -> str:
    return f"First at {tally.file} row {tally.row}"


def _failure_tallies(plan: Plan, survey: Survey) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    if not survey.failures:
        return tallies
    failed = pa.array(survey.failures.keys(), pa.int64())
    for table in plan.ledger(["file", "row", "status", "index"]):
        for line in table.filter(pc.is_in(table["index"], failed)).to_pylist():
            if line["status"] != SUPERSEDED:
                failure = survey.failures[line["index"]]
                first = Tally(count=0, file=line["file"], row=line["row"], detail=failure.detail)
                tallies.setdefault(failure.reason, first).count += 1
    return tallies
