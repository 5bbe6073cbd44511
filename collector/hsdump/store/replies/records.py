"""What a folder of replies records: its settings, its plan, and what became of each row."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from hsdump.common.errors import UsageError
from hsdump.common.options import flag
from hsdump.common.weights import same_weights
from hsdump.store.dump.plan_part import Loss, Share, Tally
from hsdump.store.dump.record import DumpRecord

VERSION = 2  # version 1 was a journal beside the output
ANSWERED, FAILED = "answered", "failed"  # a row's statuses, with RowError's two
AFRESH = "or use another --output-file, or --overwrite to discard it"
WEIGHTS, ADAPTER, DATE = "weights", "adapter", "template date"  # among a record's `facts`
STOP_TOKENS = "stop tokens"


class ReplyRecord(DumpRecord):
    """All that decides the replies. A resume must match it."""

    file_name = "settings.json"
    if_damaged = f"restore it from a copy, {AFRESH}"

    version: int = VERSION
    settings: dict[str, Any]  # by flag, with the defaults filled in
    facts: dict[str, str | None] = {}  # about the model; one that is unknown conflicts with nothing
    flags: dict[str, Any] = {}  # the sampling flags as they were given
    begun_by_0_1: bool = False  # such a job keeps that release's defaults

    @classmethod
    def parse(cls, data: bytes, root: Path) -> Self:
        if json.loads(data)["version"] > VERSION:
            raise UsageError(f"{root} was written by a later release: upgrade hsdump")
        return super().parse(data, root)

    def conflict(self, wanted: Self, root: Path) -> str | None:
        if self.settings.get("command") != wanted.settings["command"]:
            return f"{root} was made by another command. Run that, {AFRESH}"
        is_same_model = same_weights(self.facts.get(WEIGHTS), wanted.facts.get(WEIGHTS))
        ignored = ("model", "revision") if is_same_model else ()
        lines = [
            f"  {flag(name)}: {json.dumps(self.settings.get(name))} then, {json.dumps(value)} now"
            for name, value in wanted.settings.items()
            if self.settings.get(name) != value and name not in ignored
        ] or [
            f"  the model's {name} changed: {self.facts[name]} then, {value} now"
            for name, value in wanted.facts.items()
            if value and self.facts.get(name) and not same_weights(self.facts[name], value)
        ]
        heading = f"{root} was made with other settings. Keep to its own, {AFRESH}:"
        return "\n".join([heading, *lines]) if lines else None


@dataclass
class Outcome:
    """What became of one input row."""

    index: int  # the row's position in the whole input
    digest: int  # of the row's content and index
    file: str = ""
    row: int = 0
    id: str | None = None
    status: str = ANSWERED
    reason: str = ""  # why it has no answer
    detail: str = ""
    text: str = ""  # its lines of the output
    totals: dict[str, int] = field(default_factory=dict)  # its tokens, and its command's own counts
    is_final: bool = True  # else the next run tries the row again


class ReplyCounts(BaseModel):
    """A count of rows and their outcomes. Rows without an outcome are pending."""

    rows: int = 0
    final: int = 0
    lines: int = 0
    statuses: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    reasons: dict[str, dict[str, Tally]] = {}  # by status, then by reason

    @property
    def pending(self) -> int:
        return self.rows - self.statuses.total()

    def add(self, outcome: Outcome) -> None:
        self.final += outcome.is_final
        self.lines += outcome.text.count("\n")
        self.statuses[outcome.status] += 1
        self.totals.update(outcome.totals)
        if outcome.reason:
            tally = Tally(count=1, file=outcome.file, row=outcome.row, detail=outcome.detail)
            add_reasons(self.reasons, {outcome.status: {outcome.reason: tally}})

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        self.final += other.final
        self.lines += other.lines
        self.statuses.update(other.statuses)
        self.totals.update(other.totals)
        add_reasons(self.reasons, other.reasons)


def add_reasons(reasons: dict[str, dict[str, Tally]], more: dict[str, dict[str, Tally]]) -> None:
    """Add `more` to `reasons`. Each reason keeps its first example."""
    for status, tallies in more.items():
        for reason, tally in tallies.items():
            first = reasons.setdefault(status, {}).get(reason)
            count = tally.count + (first.count if first else 0)
            reasons[status][reason] = (first or tally).model_copy(update={"count": count})


class ReplyPlan(BaseModel):
    """The units of the rows that had no answer when the input last changed."""

    identity: str = ""  # random, so that a worker of a discarded plan cannot add to this one
    input: dict[str, Any] = {}  # while this stays the same, a rerun reads no input
    units: list[tuple[int, int, int]] = []  # each one's offset and size in the file, and its rows
    earlier: list[str] = []  # the files of outcomes of the plans before, relative to the folder
    settled: ReplyCounts = ReplyCounts()  # the rows in no unit: answered earlier, or unusable
    rows_by_file: Counter[str] = Counter()
    shares: list[Share] = []  # of a sample or a token budget
    losses: list[Loss] = []
    has_images: bool = False
