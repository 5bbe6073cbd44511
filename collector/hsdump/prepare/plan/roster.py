"""Matching the input's rows with the conversations that are planned, and naming the new ones.

A row has a planned conversation if its own id and its tokens are the same. Otherwise it is new. It
then takes over its id from its own earlier form, or gets a prefix if another input has that id.
"""

import functools
import itertools
import re
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from hsdump.prepare.plan.inputs import EarlierInputs
from hsdump.prepare.plan.scanner import Scanned
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.ids import Holder, Ids
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import ABSENT, REMOVED, SUPERSEDED

# What is known of a planned conversation: nothing yet, that a row with other tokens has its id,
# that the input still has its tokens, or that it has a line in the new ledger.
_UNSEEN, _REPLACED, _PRESENT, _SEEN = range(4)
_COPY_NUMBER = re.compile(r"-\d+$")
_CHANGED_DETAIL = (
    "the dump has this id with other tokens or another mask, and keeps that version; give the row "
    "a new id, or drop --keep-removed"
)


class Seat(NamedTuple):
    """A row's place in the plan."""

    name: str | None = None  # its conversation's id
    planned_index: int | None = None  # None if it is new
    error: RowError | None = None


class Roster:
    def __init__(
        self,
        connection: sqlite3.Connection,
        plan: Plan,
        inputs: EarlierInputs,
        files: Sequence[str],
        prefixes: Sequence[str],
        *,
        keep_removed: bool,
    ) -> None:
        """`files` and `prefixes` have an entry for each source of this run."""
        self._run, self._inputs, self._keep_removed = connection.execute, inputs, keep_removed
        self._files, self._prefixes, self._was_removed = files, prefixes, plan.removed
        self._state = np.full(plan.num_conversations, _UNSEEN, np.uint8)
        self._input_of = np.zeros(plan.num_conversations, np.int32)  # a position in _identities
        self._identities: list[str] = []
        self._sources: list[int] = []  # for each identity: see EarlierInputs.source_of
        self._run(
            "CREATE TABLE planned (key, source, removed, planned_index, name, stem, "
            "PRIMARY KEY (key, source, removed, planned_index)) WITHOUT ROWID"
        )
        connection.executemany("INSERT INTO planned VALUES (?, ?, ?, ?, ?, ?)", self._read(plan))
        names = self._run("SELECT name, planned_index, NULL FROM planned WHERE NOT removed")
        self._ids = Ids(connection, names)

    def seat(self, source: int, scanned: Scanned) -> Seat:
        """Find or make a place for the next row of the input."""
        for index, name in self._planned_as(source, scanned):
            if self._state[index] != _REPLACED and not self._take(name, source, scanned.row, index):
                self._state[index] = _SEEN
                return Seat(name, index)
        own = scanned.conversation_id
        names: Iterator[str]
        if own is not None:
            names = itertools.chain([own], self._ids.numbered(f"{self._prefixes[source]}:{own}"))
        elif scanned.default_id and not scanned.result.reason:
            names = self._ids.numbered(scanned.default_id)
        else:
            return Seat()
        while True:
            name = next(names)
            holder = self._take(name, source, scanned.row)
            if not holder:
                return Seat(name)
            if own is not None and holder.source == source:
                return Seat(error=duplicate_id(self._files, holder))
            if self._is_earlier_form(holder, source):  # which --keep-removed has kept in place
                self._state[holder.planned_index] = _REPLACED
                self._ids.take(name, source, scanned.row)
                return Seat(error=RowError("changed", _CHANGED_DETAIL))

    def stands_in(self, index: int) -> bool:
        """Keep a planned conversation for a duplicate of it. Return False if it is replaced."""
        if self._state[index] == _UNSEEN:
            self._state[index] = _PRESENT
        return bool(self._state[index] != _REPLACED or self._keep_removed)

    def missing_stems(self) -> set[str]:
        """Return the `stem_of` each conversation that would be removed unless `vouch` finds it."""
        is_missing = (self._state == _UNSEEN) & self._is_input_read() & ~self._was_removed
        if self._keep_removed or not is_missing.any():
            return set()
        rows = self._run("SELECT planned_index, stem FROM planned")
        return {stem for index, stem in rows if is_missing[index]}

    def vouch(self, scanned: Scanned) -> None:
        """Keep the conversation of a row that the input has, but that this run does not take."""
        if key := _key_of(scanned):
            for (index,) in self._run("SELECT planned_index FROM planned WHERE key=?", [key]):
                self.stands_in(index)

    def without_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each conversation's status, which is empty if a row has it, and its input."""
        statuses = np.full(len(self._state), ABSENT, object)
        statuses[self._was_removed] = REMOVED
        statuses[self._state == _REPLACED] = SUPERSEDED if self._keep_removed else REMOVED
        if self._keep_removed:
            statuses[self._take_back()] = ABSENT
        else:
            statuses[(self._state == _UNSEEN) & self._is_input_read()] = REMOVED
        statuses[self._state == _SEEN] = ""
        return statuses, np.array(self._identities, object)[self._input_of]

    def _read(self, plan: Plan) -> Iterator[tuple]:
        """Yield the rows of the `planned` table, and note each conversation's input."""

        @functools.cache
        def input_number(file: str, status: str, detail: str | None) -> int:
            return number_of(self._inputs.identity_of(file, status, detail))

        @functools.cache
        def number_of(identity: str) -> int:
            self._identities.append(identity)
            self._sources.append(self._inputs.source_of(identity))
            return len(self._sources) - 1

        columns = ["index", "id", "conversation_id", "token_hash", "file", "status", "detail"]
        for table in plan.ledger(columns):
            lines = zip(*table.to_pydict().values(), strict=True)
            for index, own_id, name, token_hash, *place in lines:
                if index is not None:
                    self._input_of[index] = number = input_number(*place)
                    stem = _COPY_NUMBER.sub("", name) if own_id is None else own_id
                    order = self._sources[number], bool(self._was_removed[index]), index
                    yield _key(stem, token_hash), *order, name, stem

    def _planned_as(self, source: int, scanned: Scanned) -> Iterator[tuple[int, str]]:
        """Yield the unmatched conversations with a row's id and tokens, its own input's first."""
        key = _key_of(scanned) if len(self._state) else None
        select = "SELECT source, removed, planned_index, name FROM planned WHERE key=? {} LIMIT 1"
        delete = "DELETE FROM planned WHERE key=? AND source=? AND removed=? AND planned_index=?"
        for condition in (f"AND source={source}", "") if key else ():
            while found := self._run(select.format(condition), [key]).fetchone():
                self._run(delete, [key, *found[:3]])
                yield found[2:]

    def _take(self, name: str, source: int, row: int, index: int | None = None) -> Holder | None:
        """Give a row this id, or return its holder. `index` is the row's planned conversation."""
        holder = self._ids.holder(name) if len(self._state) else None
        if holder and holder.row is None and holder.planned_index != index:
            if self._keep_removed or not self._is_earlier_form(holder, source):
                return holder
            self._state[holder.planned_index] = _REPLACED
        holder = self._ids.take(name, source, row)
        return holder if holder and holder.row is not None else None

    def _is_earlier_form(self, holder: Holder, source: int) -> bool:
        """Whether what has a row's id is a conversation from the same input, with other tokens."""
        index = holder.planned_index
        if holder.row is not None or self._state[index] != _UNSEEN:
            return False
        return bool(self._sources[self._input_of[index]] == source)

    def _take_back(self) -> list[int]:
        """List the removed conversations whose ids are still free, the latest form of each."""
        select = "SELECT planned_index, name FROM planned WHERE removed ORDER BY 1 DESC"
        return [i for i, name in self._run(select).fetchall() if not self._ids.take(name, 0, 0)]

    def _is_input_read(self) -> np.ndarray:
        """Mark the conversations whose input this run reads."""
        count, inputs = len(self._sources), self._input_of[~self._was_removed]
        found = np.bincount(inputs, self._state[~self._was_removed] >= _PRESENT, count)
        is_mostly_found = 2 * found > np.bincount(inputs, None, count)
        is_read = [
            self._inputs.is_read(identity, is_mostly_found=is_found)
            for identity, is_found in zip(self._identities, is_mostly_found, strict=True)
        ]
        return np.asarray(np.array(is_read, bool)[self._input_of])


def stem_of(scanned: Scanned) -> str | None:
    """Return the id that a row gives, or else the one that is made from its content."""
    return scanned.default_id if scanned.id is None else scanned.id


def duplicate_id(files: Sequence[str], holder: Holder) -> RowError:
    return RowError("duplicate_id", f"{place_of(files, holder)} has the same id; rename one")


def place_of(files: Sequence[str], holder: Holder) -> str:
    return "the dump" if holder.source is None else f"{files[holder.source]} row {holder.row}"


def _key_of(scanned: Scanned) -> bytes | None:
    stem, token_hash = stem_of(scanned), scanned.result.token_hash
    return _key(stem, token_hash) if stem is not None and token_hash else None


def _key(stem: str, token_hash: bytes) -> bytes:
    return xxhash.xxh3_128_digest(token_hash + stem.encode())
