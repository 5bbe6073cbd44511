"""Writing the ledger, which gives every input row a status and every new conversation an index."""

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
_MAX_NOTE_KINDS = 32
# Whether this input has a conversation of an earlier part: not so far, with other tokens, or yes.
_UNSEEN, _CHANGED, _SEEN = range(3)
_CHANGED_DETAIL = (
    "the dump has this id with other tokens or another mask, and keeps that version; give the row "
    "a new id, or use another --output-dir"
)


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
    """Takes scanned rows in input order, settles clashes between them, and writes their lines."""

    def __init__(
        self,
        writer: Any,
        plan: Plan,
        files: Sequence[str],
        dismissed: Sequence[str],
        ids: Ids,
        token_hashes: Ids | None,
    ) -> None:
        """Start a ledger that follows `plan`. With `token_hashes`, duplicates are dropped."""
        self._writer, self._plan, self._files, self._dismissed = writer, plan, files, dismissed
        self._ids, self._token_hashes = ids, token_hashes
        self._lines: list[tuple] = []
        self._seen = np.full(plan.num_conversations, _UNSEEN, np.uint8)  # by index
        self.next_index = plan.num_conversations
        self.counts: Counter[str] = Counter()
        self.reasons: dict[str, dict[str, Tally]] = {}
        self.notes: dict[str, Tally] = {}

    def add(self, source: int, scanned: Scanned) -> tuple[int, str] | None:
        """Write a row's line. If the row is a new conversation, return its index and id."""
        name, row, result = scanned.conversation_id, scanned.row, scanned.result
        holder = None
        if name is not None:
            holder = self._ids.take(name, source, row)
        elif scanned.default_id and not result.reason:
            name, holder = self._ids.take_numbered(scanned.default_id, source, row)

        index, error = None, None
        if holder:
            error = self._check_taken_id(holder, result.token_hash)
            if not error:
                index = holder.planned_index
        elif result.reason:
            error = RowError(result.reason, result.detail or "")

        if self._token_hashes and result.token_hash:
            original = self._token_hashes.holder(result.token_hash.hex())
            is_in_plan = index is not None or (error and error.reason == "changed")
            if original and not is_in_plan:
                error = duplicate(self._files, original)
            elif not error:
                self._token_hashes.take(result.token_hash.hex(), source, row)

        if not holder and not error:
            index = self.next_index
            self.next_index += 1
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
        if holder or index is None or name is None:
            return None
        return index, name

    def finish(self) -> None:
        """Add the planned conversations that this input lacks, each with its last known place."""
        if (self._seen != _SEEN).any():
            for table in self._plan.ledger():
                planned = table.filter(pc.is_valid(table["index"]))
                seen = self._seen[planned["index"].to_numpy()]
                missing = planned.filter(seen != _SEEN).to_pydict()
                for state, *values in zip(seen[seen != _SEEN], *missing.values(), strict=True):
                    status = SUPERSEDED if state == _CHANGED else ABSENT
                    self._write(LedgerLine(*values)._replace(status=status))
        self._flush()

    def _check_taken_id(self, holder: Holder, token_hash: bytes | None) -> RowError | None:
        """Return the error of a row whose id is taken, or None if the plan has this very row."""
        index = holder.planned_index
        if index is not None and self._seen[index] != _SEEN:
            if token_hash == holder.digest:  # also when another row with its id now precedes it
                self._seen[index] = _SEEN
                return None
            if self._seen[index] == _UNSEEN:
                self._seen[index] = _CHANGED
                return RowError("changed", _CHANGED_DETAIL)
        return duplicate_id(self._files, holder)

    def _write(self, line: LedgerLine) -> None:
        self.counts[line.status] += 1
        if line.reason:
            _tally(self.reasons.setdefault(line.status, {}), line.reason, line)
        elif line.notes:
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


def duplicate_id(files: Sequence[str], holder: Holder) -> RowError:
    remedy = "give each row its own, or use --ids-per-source if each file's are unique"
    return RowError("duplicate_id", f"{_place(files, holder)} has the same id; {remedy}")


def duplicate(files: Sequence[str], holder: Holder) -> RowError:
    return RowError("duplicate", f"{_place(files, holder)} has the same tokens and mask")


def _place(files: Sequence[str], holder: Holder) -> str:
    return "the dump" if holder.source is None else f"{files[holder.source]} row {holder.row}"


def _tally(tallies: dict[str, Tally], key: str, line: LedgerLine) -> None:
    if key in tallies:
        tallies[key].count += 1
    else:
        tallies[key] = Tally(count=1, file=line.file, row=line.row, detail=line.detail)
