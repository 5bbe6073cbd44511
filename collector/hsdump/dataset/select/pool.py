"""The candidates of a selection, as one table over all its dumps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hsdump.common.errors import UsageError
from hsdump.common.terminal import printable
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.groups import groups_of
from hsdump.store.dump.plan import Plan, ledger_lines
from hsdump.store.dump.view import Member, members_of, require_alike

_ORIGIN_COLUMNS = "source", "source_id"


@dataclass(frozen=True, eq=False)
class Pool:
    members: list[Member]  # as they were given, each dump once
    plans: list[Plan]
    lines: pa.Table  # a conversation's `member` and `index`, and columns of the ledger and origins

    @classmethod
    def of(cls, roots: Sequence[Path], columns: Sequence[str]) -> Self:
        """Merge these dumps and views, and read the named columns of their ledgers and origins."""
        members = _each_dump_once([member for root in roots for member in members_of(root)])
        require_alike([member.dump for member in members])
        plans = [member.dump.plan() for member in members]
        if empty := [plan.root for plan in plans if plan.removed.all()]:
            raise UsageError(f"{empty[0]} has no planned conversation: see `hsdump status`")
        if len(members) > 1 and _ids_collide(members, plans):
            prefixes = _prefixes([member.dump for member in members])
            members = [replace(m, id_prefix=p) for m, p in zip(members, prefixes, strict=True)]
        tables = []
        for number, (member, plan) in enumerate(zip(members, plans, strict=True)):
            table = _read_lines(plan, columns, member.indexes_in(plan))
            tables.append(table.append_column("member", [np.full(len(table), number, np.int32)]))
        return cls(members, plans, pa.concat_tables(tables))

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, name: str) -> np.ndarray:
        values: np.ndarray = self.lines[name].to_numpy()
        return values

    def groups(self) -> np.ndarray:
        by_plan = groups_of(self.plans)
        starts = np.cumsum([0, *map(len, by_plan)])
        return np.asarray(
            np.concatenate(by_plan)[starts[self.column("member")] + self.column("index")]
        )

    def keep(self, mask: np.ndarray) -> Self:
        return replace(self, lines=self.lines.filter(mask))

    def chosen(self) -> Iterator[tuple[Member, Plan]]:
        """Yield each member that has conversations left, narrowed to those, with its plan."""
        numbers, indexes = self.column("member"), self.column("index")
        for number, (member, plan) in enumerate(zip(self.members, self.plans, strict=True)):
            own = indexes[numbers == number]
            if len(own):
                yield replace(member, indexes=own), plan


def _read_lines(plan: Plan, columns: Sequence[str], indexes: np.ndarray) -> pa.Table:
    in_ledger = [name for name in columns if name not in _ORIGIN_COLUMNS]
    table = ledger_lines(plan, ["index", *in_ledger], indexes)
    for name in (name for name in columns if name in _ORIGIN_COLUMNS):
        table = table.append_column(name, plan.stored_origins([name])[0].take(indexes))
    return table


def _each_dump_once(members: Sequence[Member]) -> list[Member]:
    """Unite the members that are of the same dump, so that nothing is listed twice."""
    found: dict[Path, Member] = {}
    for member in members:
        root = member.dump.root.resolve()
        first = found.setdefault(root, member)
        if first is not member and first.indexes is not None:
            union = None if member.indexes is None else np.union1d(first.indexes, member.indexes)
            found[root] = replace(first, indexes=union)
    return list(found.values())


def _ids_collide(members: Sequence[Member], plans: Sequence[Plan]) -> bool:
    chunks = []
    for member, plan in zip(members, plans, strict=True):
        ids = plan.catalog(["id"])["id"].take(member.indexes_in(plan))
        chunks += pc.binary_join_element_wise(member.id_prefix, ids, "").chunks
    every = pa.chunked_array(chunks, pa.string())
    return bool(pc.count_distinct(every).as_py() < len(every))


def _prefixes(dumps: Sequence[Dump]) -> list[str]:
    """Make an id prefix for each dump. None begins with another, so ids cannot collide."""
    names = [printable(dump.root.resolve().name) for dump in dumps]
    if len(set(names)) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return [f"{name}/" for name in names]
