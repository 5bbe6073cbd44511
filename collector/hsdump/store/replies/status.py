"""What `status` says of a dump's first stage, in which its rows are regenerated."""

import json
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from hsdump.store.dump.names import REGENERATED
from hsdump.store.replies.folder import ReplyFolder, folder_of
from hsdump.store.replies.records import (
    ANSWERED,
    FAILED,
    STOP_TOKENS,
    Outcome,
    ReplyCounts,
    ReplyRecord,
)

UNANSWERED = "skipped", "invalid", FAILED
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", "thinking", "reasoning_effort", "max_tokens", "n", "seed"),
    "drop_unfinished",
)


def regeneration_of(root: Path) -> ReplyFolder | None:
    folder = ReplyFolder(root / REGENERATED)
    return folder if folder.num_plans else None


def sampling_of(root: Path) -> dict[str, Any] | None:
    """Return how a dump's replies were sampled. A list was dealt to the rows."""
    record = ReplyRecord.load(folder_of(root / REGENERATED))
    if not record:
        return None
    values = {name: record.settings.get(name) for name in _SAMPLING}
    values["thinking"] = {True: "on", False: "off", None: "as in the template"}[values["thinking"]]
    values["stop_tokens"] = record.facts.get(STOP_TOKENS)
    return {name: value for name, value in values.items() if value is not None}


def count_all(folder: ReplyFolder) -> ReplyCounts:
    return folder.counts_if_written() or folder.count(folder.units, with_settled=True)


def by_status(counts: ReplyCounts) -> dict[str, int]:
    first = {ANSWERED: counts.statuses[ANSWERED], "pending": counts.pending}
    return first | {status: counts.statuses[status] for status in UNANSWERED}


def describe_replies(counts: ReplyCounts) -> str:
    text = f"Replies to {counts.rows:,} rows: "
    text += ", ".join(f"{count:,} {status}" for status, count in by_status(counts).items())
    if counts.totals["cut"]:
        text += f". Cut at their limit: {counts.totals['cut']:,}"
    if counts.totals["looping"]:
        text += f". Left out, as they loop: {counts.totals['looping']:,}"
    return text


def unplanned_rows(folder: ReplyFolder, planned: Container[str] | None) -> Iterator[dict[str, Any]]:
    """Yield the lines of `status --rows` for all that the dump's plan does not know of.

    `planned` has the ids of the replies in that plan, or is None if it has all.
    """

    def line(outcome: Outcome, status: str, **more: Any) -> dict[str, Any]:
        place = {"file": outcome.file, "row": outcome.row, "id": outcome.id, "status": status}
        why = {"reason": outcome.reason or None, "detail": outcome.detail or None}
        return place | why | {"conversation_id": None} | more

    yield from (line(outcome, outcome.status) for outcome in folder.unanswered())
    for unit in folder.units:
        if folder.count([unit]).pending:
            known = folder.outcomes(unit)
            for row in (row for row in folder.rows(unit) if row["index"] not in known):
                yield line(Outcome(0, 0, row["file"], row["row"], row["id"]), "pending")
    if planned is None:
        return
    for outcome in folder.read(folder.committed_files()):
        for name in (json.loads(text)["id"] for text in outcome.text.split("\n")[:-1]):
            if name not in planned:
                yield line(outcome, "pending", conversation_id=name)
