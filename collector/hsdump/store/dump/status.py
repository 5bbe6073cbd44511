"""The status of every input row, from the plan's ledger and a survey of the dump."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hsdump.common.terminal import format_bytes, printable
from hsdump.store.dump.folder import Dump, Survey
from hsdump.store.dump.notes import meaning, remedy
from hsdump.store.dump.plan import Plan, ledger_lines
from hsdump.store.dump.plan_part import ABSENT, PLANNED, REMOVED, SUPERSEDED, Share, Tally
from hsdump.store.dump.space import bytes_needed, tokens_by_unit
from hsdump.store.formats.base import Place
from hsdump.store.replies.folder import ReplyFolder
from hsdump.store.replies.records import ReplyCounts, add_reasons
from hsdump.store.replies.status import (
    UNANSWERED,
    count_all,
    describe_replies,
    regeneration_of,
    unplanned_rows,
)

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
    stored_rows: int  # the planned tokens, each shared prefix counted once, within any window
    absent: int  # rows that were planned from an earlier input, and are not in the latest
    reasons: dict[str, dict[str, Tally]]  # by status, then by reason
    notes: dict[str, Tally]  # what is not used or was left out, and truncations
    lost: int = 0  # pending rows that were dumped, but whose files are gone or damaged
    removed: int = 0  # conversations whose rows were removed or edited; they are not among `rows`
    shares: list[Share] = field(default_factory=list)  # of a sample or a token budget
    # With --regenerate, the first stage. The numbers of rows above include those that it has left.
    regenerated: ReplyCounts | None = None
    window: int | None = None

    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("rows", *STATUSES, "tokens", "bytes")}


def status(root: str | os.PathLike[str]) -> Status:
    """Count a dump's rows. Safe while it is being written."""
    dump = Dump(Path(root))
    return status_of(dump, dump.survey())


def status_of(dump: Dump, survey: Survey) -> Status:
    """Count a survey. The size of the files that it has not read is worked out from the plan."""
    plan = survey.plan
    presumed = survey.dumped & ~survey.is_read
    size = survey.bytes + (bytes_needed(dump.settings, plan, presumed) if presumed.any() else 0)
    last = plan.parts[-1] if plan.parts else None
    counts, reasons = (last.counts, dict(last.reasons)) if last else ({}, {})
    dumped = int(survey.dumped.sum())
    lengths, trained = (c.to_numpy() for c in plan.catalog(["num_tokens", "num_trained"]))
    planned_tokens = tokens_by_unit(plan, ~plan.removed)
    if counts.get(SUPERSEDED):  # their rows are counted as `changed`
        for table in plan.ledger(["status", "index"]):
            hidden = table.filter(pc.equal(table["status"], SUPERSEDED))
            dumped -= int(survey.dumped[hidden["index"].to_numpy()].sum())
    if failures := _failure_tallies(plan, survey):
        reasons["failed"] = failures
    failed = sum(tally.count for tally in failures.values())
    planned = counts.get(PLANNED, 0) + counts.get(ABSENT, 0)
    skipped, invalid = counts.get("skipped", 0), counts.get("invalid", 0)
    counted = Status(
        rows=planned + skipped + invalid,
        dumped=dumped,
        pending=planned - dumped - failed,
        skipped=skipped,
        invalid=invalid,
        failed=failed,
        tokens=int(lengths[survey.dumped].sum(dtype="int64")),
        bytes=size,
        planned_tokens=int(planned_tokens.sum()),
        trained_tokens=int(trained[~plan.removed].sum(dtype="int64")),
        stored_rows=int(np.minimum(plan.units.num_stored_rows, planned_tokens).sum()),
        absent=counts.get(ABSENT, 0),
        reasons=reasons,
        notes=last.notes if last else {},
        lost=int(survey.lost.sum()),
        removed=counts.get(REMOVED, 0),
        shares=last.shares if last else [],
        window=last.window if last else None,
    )
    replies = regeneration_of(plan.root)
    return _through_both_stages(counted, replies) if replies else counted


def _through_both_stages(dump: Status, folder: ReplyFolder) -> Status:
    """Add the rows that have no reply, and the replies that are not planned yet."""
    replies, reasons = count_all(folder), dict[str, dict[str, Tally]]()
    added = {name: replies.statuses[name] for name in UNANSWERED}
    added["pending"] = replies.pending + max(replies.lines - dump.rows, 0)
    added["rows"] = sum(added.values())
    for stage in replies.reasons, dump.reasons:
        add_reasons(reasons, stage)
    sums: dict[str, Any] = {name: getattr(dump, name) + count for name, count in added.items()}
    return replace(dump, **sums, reasons=reasons, shares=folder.plan.shares, regenerated=replies)


def row_statuses(root: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of `hsdump status --rows`."""
    survey = Dump(root).survey()
    plan, is_dumped = survey.plan, survey.dumped
    columns = ["file", "row", "id", "status", "reason", "conversation_id", "detail", "index"]
    for table in plan.ledger(columns):
        is_no_row = pc.is_in(table["status"], pa.array([SUPERSEDED, REMOVED]))
        for line in table.filter(pc.invert(is_no_row)).to_pylist():
            index = line.pop("index")
            if line["status"] == ABSENT:
                line["detail"] = "planned from an earlier input, and not in the latest"
            if failure := survey.failures.get(index):
                line.update(status="failed", reason=failure.reason, detail=failure.detail)
            elif index is not None:
                line["status"] = "dumped" if is_dumped[index] else "pending"
            yield line
    if replies := regeneration_of(plan.root):
        ids = pa.chunked_array([c for t in plan.ledger(["id"]) for c in t[0].chunks], pa.string())
        is_planned = len(ids) >= count_all(replies).lines
        yield from unplanned_rows(replies, None if is_planned else set(ids.to_pylist()))


def removed_rows(root: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of `hsdump status --removed`."""
    dump = Dump(root)
    plan = dump.plan()
    indexes, units = np.flatnonzero(plan.removed), plan.catalog(["unit"])[0].to_numpy()
    lines = ledger_lines(plan, ["file", "row", "id", "conversation_id"], indexes)
    for index, line in zip(indexes.tolist(), lines.to_pylist(), strict=True):
        files = dump.format.files_with(Place(int(units[index]), index, line["conversation_id"]))
        yield line | {"states": list(map(str, files))}


def describe_removed(count: int) -> str:
    return (
        f"  Removed from the input or edited there, and no longer used: {_rows(count)}. "
        "`hsdump status --removed` lists the files of their old states"
    )


def describe(status: Status) -> str:
    """Write the summary that `hsdump status` prints. It accounts for every row."""
    lines = [f"{_rows(status.rows)}: " + ", ".join(f"{getattr(status, s):,} {s}" for s in STATUSES)]
    if status.regenerated:
        lines.append(f"  {describe_replies(status.regenerated)}")
    for name in STATUSES:
        for reason, tally in status.reasons.get(name, {}).items():
            lines.append(f"  {tally.count:,} {name}, {reason}. {_example(tally)}: {tally.detail}")
    lines += describe_notes(status.notes)
    lines += map(describe_share, status.shares)
    if status.lost:
        lines.append(f"  Pending again, as their files are gone or damaged: {_rows(status.lost)}")
    if status.absent:
        lines.append(f"  Kept from an earlier input, and not in the latest: {_rows(status.absent)}")
    if status.removed:
        lines.append(describe_removed(status.removed))
    lines.append(
        f"{status.planned_tokens:,} tokens planned, {status.trained_tokens:,} of them trained; "
        f"{status.tokens:,} dumped, in {format_bytes(status.bytes)}"
    )
    if saved := status.planned_tokens - status.stored_rows:
        cause = f"Windows of {status.window:,} and shared" if status.window else "Shared"
        lines.append(
            f"{cause} prefixes save {saved / status.planned_tokens:.1%}: the states of "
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
