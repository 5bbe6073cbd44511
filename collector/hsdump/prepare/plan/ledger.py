"""Writing the ledger, which gives every input row a status and every new conversation an index."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow.compute as pc

from hsdump.prepare.plan.losses import LossCounter
from hsdump.prepare.plan.part_files import table_of
from hsdump.prepare.plan.roster import Roster, place_of
from hsdump.prepare.plan.scanner import Scanned
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.ids import Holder, Ids
from hsdump.store.dump.notes import NOTES, OTHER_FIELDS, is_dismissed
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import LEDGER_SCHEMA, PLANNED, REMOVED, Tally

ROWS_PER_GROUP = 16384
_MAX_NOTE_KINDS = 32


class LedgerLine(NamedTuple):
    """A row of LEDGER_SCHEMA."""

    file: str
    row: int
    id: str | None
    status: str
    reason: str | None
    detail: str | None
    conversation_id: str | None
    planned_index: int | None
    num_tokens: int | None
    num_trained: int | None
    notes: str | None
    row_hash: bytes | None
    token_hash: bytes | None


class Ledger:
    """Takes scanned rows in input order, and writes their lines."""

    def __init__(
        self,
        writer: Any,
        plan: Plan,
        files: Sequence[str],
        dismissed: Sequence[str],
        roster: Roster,
        token_hashes: Ids | None,
        losses: LossCounter,
    ) -> None:
        """Start a ledger that follows `plan`. With `token_hashes`, duplicates are dropped."""
        self._writer, self._plan, self._files, self._dismissed = writer, plan, files, dismissed
        self._roster, self._token_hashes, self._losses = roster, token_hashes, losses
        self._lines: list[tuple] = []
        self.next_index = plan.num_conversations
        self.counts: Counter[str] = Counter()
        self.reasons: dict[str, dict[str, Tally]] = {}
        self.notes: dict[str, Tally] = {}

    def add(self, source: int, scanned: Scanned) -> tuple[int, str] | None:
        """Write a row's line. If the row is a new conversation, return its index and id."""
        row, result = scanned.row, scanned.result
        name, index, error = self._roster.seat(source, scanned)
        if result.reason and not error:
            error = RowError(result.reason, result.detail or "")

        if self._token_hashes and result.token_hash:
            original = self._token_hashes.holder(result.token_hash.hex())
            is_in_plan = index is not None or (error and error.reason == "changed")
            if original and not is_in_plan and self._stays(original):
                error = duplicate(self._files, original)
            elif not error:
                self._token_hashes.take(result.token_hash.hex(), source, row)

        is_new = index is None and not error
        if is_new:
            index = self.next_index
            self.next_index += 1
        self._losses.add(source, scanned, error)
        self._write(
            LedgerLine(
                self._files[source],
                row,
                scanned.id,
                error.status if error else PLANNED,
                error.reason if error else None,
                error.detail if error else None,
                None if error else name,
                index,
                result.num_tokens,
                result.num_trained,
                result.notes,
                scanned.row_hash,
                result.token_hash,
            )
        )
        return (index, name) if is_new and index is not None and name is not None else None

    def finish(self) -> None:
        """Add the planned conversations that this input lacks, each with its last known place."""
        statuses, inputs = self._roster.without_rows()
        for table in self._plan.ledger() if statuses.any() else ():
            planned = table.filter(pc.is_valid(table["index"]))
            missing = planned.filter(statuses[planned["index"].to_numpy()].astype(bool))
            for values in zip(*missing.to_pydict().values(), strict=True):
                line = LedgerLine(*values)
                status, detail = (str(each[line.planned_index]) for each in (statuses, inputs))
                self._write(line._replace(status=status, detail=detail))
        self._flush()

    def _stays(self, original: Holder) -> bool:
        """Whether the row or the conversation that has a duplicate's tokens is in the new plan."""
        index = original.planned_index
        return original.row is not None or (index is not None and self._roster.stands_in(index))

    def _write(self, line: LedgerLine) -> None:
        self.counts[line.status] += 1
        if line.reason:
            _tally(self.reasons.setdefault(line.status, {}), line.reason, line)
        elif line.notes and line.status != REMOVED:
            for note in line.notes.split(","):
                if not is_dismissed(note, self._dismissed):
                    is_listed = note in self.notes or note in NOTES
                    has_room = is_listed or len(self.notes) < _MAX_NOTE_KINDS

                    _tally(self.notes, note if has_room else OTHER_FIELDS, line)
        self._lines.append(line)
        if len(self._lines) >= ROWS_PER_GROUP:
            self._flush()

    def _flush(self) -> None:
        self._writer.write_table(table_of(self._lines, LEDGER_SCHEMA))
        self._lines = []


def duplicate(files: Sequence[str], holder: Holder) -> RowError:
    return RowError("duplicate", f"{place_of(files, holder)} has the same tokens and mask")


def _tally(tallies: dict[str, Tally], key: str, line: LedgerLine) -> None:
    if key in tallies:
        tallies[key].count += 1
    else:
        tallies[key] = Tally(count=1, file=line.file, row=line.row, detail=line.detail)
