"""Deciding each input row's fate, in input order, and writing it down."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from hsdump.prepare.plan.part_files import table_of
from hsdump.prepare.plan.scanner import Scanned
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.ids import Holder, Ids
from hsdump.store.dump.notes import NOTES, OTHER_FIELDS, is_dismissed
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import ABSENT, LEDGER_SCHEMA, PLANNED, SUPERSEDED, Tally

ROWS_PER_GROUP = 16384
_MOST_NOTES = 32
_UNSEEN, _CHANGED, _SEEN = range(3)
_CHANGED_DETAIL = (
    "the dump has this id with other tokens or another mask, and keeps that version; give the row "
    "a new id, or use another --output-dir"
)


class Line(NamedTuple):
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
    def __init__(
        self,
        writer: Any,
        plan: Plan,
        files: Sequence[str],
        dismissed: Sequence[str],
        ids: Ids,
        twins: Ids | None,
    ) -> None:
        """`twins` takes token hashes as `ids` takes ids, if duplicates are to be dropped."""
        self._writer, self._plan, self._files, self._dismissed = writer, plan, files, dismissed
        self._ids, self._twins = ids, twins
        self._lines: list[tuple] = []
        self._fates = np.full(plan.num_conversations, _UNSEEN, np.uint8)  # of earlier parts
        self.next_index = plan.num_conversations
        self.counts: Counter[str] = Counter()
        self.reasons: dict[str, dict[str, Tally]] = {}
        self.notes: dict[str, Tally] = {}

    def add(self, source: int, scanned: Scanned) -> tuple[int, str] | None:
        """Return the index and the id, if the row is a new conversation."""
        name, row, outcome, holder = scanned.name, scanned.row, scanned.outcome, None
        if name is not None:
            holder = self._ids.take(name, source, row)
        elif scanned.content_id and not outcome.reason:
            name, holder = self._ids.take_numbered(scanned.content_id, source, row)
        index, error = None, None
        if holder:
            error = self._conflict(holder, outcome.token_hash)
            index = None if error else holder.planned_index
        elif outcome.reason:
            error = RowError(outcome.reason, outcome.detail or "")
        if self._twins and outcome.token_hash:
            twin = self._twins.holder(outcome.token_hash.hex())
            if twin and index is None and not (error and error.reason == "changed"):
                error = duplicate(self._files, twin)
            elif not error:
                self._twins.take(outcome.token_hash.hex(), source, row)
        if not holder and not error:
            index, self.next_index = self.next_index, self.next_index + 1
        self._write(
            Line(
                self._files[source],
                row,
                scanned.id,
                error.status if error else PLANNED,
                error.reason if error else None,
                error.detail if error else None,
                None if error else name,
                index,
                outcome.num_tokens,
                outcome.num_trained,
                outcome.notes,
                scanned.row_hash,
                outcome.token_hash,
            )
        )
        return None if holder or index is None or name is None else (index, name)

    def finish(self) -> None:
        """List the planned conversations that this input lacks, where they last were."""
        if (self._fates != _SEEN).any():
            for table in self._plan.ledger():
                planned = table.filter(pc.is_valid(table["index"]))
                fates = self._fates[planned["index"].to_numpy()]
                missing = planned.filter(fates != _SEEN).to_pydict()
                for fate, *values in zip(fates[fates != _SEEN], *missing.values(), strict=True):
                    status = SUPERSEDED if fate == _CHANGED else ABSENT
                    self._write(Line(*values)._replace(status=status))
        self._flush()

    def _conflict(self, holder: Holder, token_hash: bytes | None) -> RowError | None:
        """A row's id is taken. That is fine only if the row is that planned conversation."""
        index = holder.planned_index
        if index is not None and self._fates[index] != _SEEN:
            if token_hash == holder.digest:  # also when another row with its id now precedes it
                self._fates[index] = _SEEN
                return None
            if self._fates[index] == _UNSEEN:
                self._fates[index] = _CHANGED
                return RowError("changed", _CHANGED_DETAIL)
        return duplicate_id(self._files, holder)

    def _write(self, line: Line) -> None:
        self.counts[line.status] += 1
        if line.reason:
            _tally(self.reasons.setdefault(line.status, {}), line.reason, line)
        elif line.notes:
            for note in line.notes.split(","):
                if not is_dismissed(note, self._dismissed):
                    has_room = note in self.notes or note in NOTES or len(self.notes) < _MOST_NOTES
                    _tally(self.notes, note if has_room else OTHER_FIELDS, line)
        self._lines.append(line)
        if len(self._lines) >= ROWS_PER_GROUP:
            self._flush()

    def _flush(self) -> None:
        self._writer.write_table(table_of(self._lines, LEDGER_SCHEMA))
        self._lines = []


def duplicate_id(files: Sequence[str], holder: Holder) -> RowError:
    remedy = "give each row its own, or use --ids-per-source if each file's are unique"
    return RowError("duplicate_id", f"{_place(files, holder)} has the same id; {remedy}")


def duplicate(files: Sequence[str], holder: Holder) -> RowError:
    return RowError("duplicate", f"{_place(files, holder)} has the same tokens and mask")


def _place(files: Sequence[str], holder: Holder) -> str:
    return "the dump" if holder.source is None else f"{files[holder.source]} row {holder.row}"


def _tally(tallies: dict[str, Tally], key: str, line: Line) -> None:
    if key in tallies:
        tallies[key].count += 1
    else:
        tallies[key] = Tally(count=1, file=line.file, row=line.row, detail=line.detail)
