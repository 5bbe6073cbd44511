"""Making a plan part's table of origins, which holds each conversation's group.

A group is decided once. A later part's conversation joins the group of an earlier one that has the
same deciding opening. Parts of 0.1 have no such table, so theirs is derived from their tokens.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from tqdm import tqdm

from hsdump.common.commit import commit_bytes
from hsdump.common.errors import DamagedError, StorageError
from hsdump.store.dump import plan_part as layout
from hsdump.store.dump.names import DERIVED_GROUPS
from hsdump.store.dump.openings import Openings, token_openings
from hsdump.store.dump.plan import Plan, part_folder, read_table
from hsdump.store.states.conversation import Conversation

_BATCH_ROWS = 16384
_MIN_KEPT = 2000  # conversations; the groups of fewer are derived again in a moment
# What --per-turn and `generate` add to a row's id, with the number of a copy that has no id.
_SAMPLE_AND_TURN = r"(:[st]\d+)+(-\d+)?$"
_DECIDED = "group", "token_group"
_UNDECIDED_SCHEMA = pa.schema(f for f in layout.ORIGINS_SCHEMA if f.name not in _DECIDED)


class Origin(NamedTuple):
    """What an input row says about where its conversations belong. See ORIGINS_SCHEMA."""

    source: str | None = None
    source_id: str | None = None
    turn_openings: bytes = b""


class OriginTable:
    """Collects a part's conversations in the order of their indexes, then decides their groups."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan  # the one that the part extends
        self._tables = [_UNDECIDED_SCHEMA.empty_table()]
        self._rows: list[tuple] = []

    def add(self, conversation: Conversation, origin: Origin) -> None:
        self._rows.append((*origin, token_openings(conversation.keys, conversation.loss_mask)))
        if len(self._rows) >= _BATCH_ROWS:
            self._flush()

    def decide(self, units: Iterable[list[Conversation]]) -> pa.Table:
        """Return the table. The part's `units` are read only if some conversation has no turns."""
        self._flush()
        earlier = read_origins(self._plan, layout.ORIGINS_SCHEMA.names)
        new = pa.concat_tables(self._tables)
        return _decide(earlier, new, self._plan, units)

    def _flush(self) -> None:
        if self._rows:
            self._tables.append(pa.table(list(zip(*self._rows, strict=True)), _UNDECIDED_SCHEMA))
        self._rows = []


def read_origins(plan: Plan, columns: Sequence[str]) -> pa.Table:
    """Return a table whose row i is about conversation i, for a plan of any release."""
    if all(part.has_origins for part in plan.parts):
        return plan.stored_origins(columns)
    table = layout.ORIGINS_SCHEMA.empty_table()
    for number, part in enumerate(plan.parts):
        if part.has_origins:
            path = part_folder(plan.root, number) / layout.ORIGINS
            table = pa.concat_tables([table, read_table(path, layout.ORIGINS_SCHEMA)])
        elif part.num_conversations:
            table = pa.concat_tables([table, _older_origins(plan, number, table)])
    return table.select(list(columns))


def write_origins(table: pa.Table, folder: Path) -> None:
    (folder / layout.ORIGINS).write_bytes(_as_parquet(table))


def without_sample_and_turn(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Turn the ids of samples and turns, such as `17:s0:t1`, into that of their row."""
    return pc.replace_substring_regex(ids, _SAMPLE_AND_TURN, "")


def _decide(
    earlier: pa.Table,
    new: pa.Table,
    plan: Plan,
    units: Iterable[list[Conversation]],
    rows: np.ndarray | None = None,
) -> pa.Table:
    """Add the groups to `new`. `earlier` is about `plan`. Equal `rows` share a group."""
    every = pa.concat_tables([earlier.select(new.column_names), new])
    by_turns, by_tokens = (Openings.of(every[name]) for name in ("turn_openings", "token_openings"))
    has_turns = by_turns.counts > 0
    if len(new) and not has_turns.all():
        by_tokens = by_tokens.with_those_of_others(_without_turns(plan, units, has_turns))
    token_keys = by_tokens.deciding() if rows is None else by_tokens.joined(rows).deciding()[rows]
    turn_keys = by_turns.deciding()
    # A row of tokens belongs to the first chat that gives the same prompt.
    adopted = _look_up(token_keys, token_keys[has_turns], turn_keys[has_turns])
    keys, count = np.where(has_turns, turn_keys, adopted), len(earlier)
    groups = _look_up(keys[count:], keys[:count], earlier["group"].to_numpy())
    return pa.table([groups, token_keys[count:], *new.columns], layout.ORIGINS_SCHEMA)


def _without_turns(
    plan: Plan, new_units: Iterable[list[Conversation]], has_turns: np.ndarray
) -> Iterator[Conversation]:
    count = plan.num_conversations
    earlier = np.unique(plan.catalog(["unit"])[0].to_numpy()[~has_turns[:count]])
    for units in map(plan.read_unit, earlier.tolist()), new_units:
        for conversations in _with_progress(units):
            yield from (each for each in conversations if not has_turns[each.index])


def _look_up(keys: np.ndarray, known: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Replace each key that is `known` by the value at its first place there."""
    if not len(known):
        return keys
    ordered, firsts = np.unique(known, return_index=True)
    at = ordered.searchsorted(keys).clip(max=len(ordered) - 1)
    return np.where(ordered[at] == keys, values[firsts[at]], keys)


def _older_origins(plan: Plan, number: int, earlier: pa.Table) -> pa.Table:
    """Derive the table of a part of 0.1, or read it from where an earlier call has kept it."""
    digest = xxhash.xxh3_128()
    for folder in (part_folder(plan.root, each) for each in range(number + 1)):
        digest.update((folder / layout.PART).read_bytes() + (folder / layout.CATALOG).read_bytes())
    path = plan.root / DERIVED_GROUPS / f"{digest.hexdigest()}.parquet"
    with contextlib.suppress(DamagedError):
        return read_table(path, layout.ORIGINS_SCHEMA)
    table = _derive(plan, number, earlier)
    if len(table) >= _MIN_KEPT:
        with contextlib.suppress(StorageError):  # the dump may be read-only
            commit_bytes(plan.root, path, _as_parquet(table), replace=True)
    return table


def _derive(plan: Plan, number: int, earlier: pa.Table) -> pa.Table:
    """Group a part's conversations by their tokens, and by the rows that their ids name."""
    part = plan.parts[number]
    count, units = part.num_conversations, range(part.first_unit, part.first_unit + part.num_units)
    openings = [b""] * count
    for conversations in _with_progress(map(plan.read_unit, units)):
        for each in conversations:
            openings[each.index - part.first_index] = token_openings(each.keys, each.loss_mask)
    new = pa.table([[None] * count, [None] * count, [b""] * count, openings], _UNDECIDED_SCHEMA)
    names = without_sample_and_turn(plan.catalog(["id"])["id"][: part.first_index + count])
    rows = names.combine_chunks().dictionary_encode().indices.to_numpy()
    return _decide(earlier, new, Plan(plan.root, number), map(plan.read_unit, units), rows)


def _with_progress(units: Iterable[list[Conversation]]) -> Iterable[list[Conversation]]:
    return tqdm(units, "Grouping", unit="unit", disable=None, leave=False)


def _as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": ["source"], "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, sink, compression="zstd", **options)
    return bytes(sink.getvalue())
