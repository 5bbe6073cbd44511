"""What a view is, for `hsdump info`: its dumps' descriptions, side by side."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hsdump.common.terminal import printable
from hsdump.store.dump.view import Member
from hsdump.training.export.card import Description, aligned, count_facts, describe


@dataclass(frozen=True)
class ViewDescription:
    root: Path
    dumps: list[tuple[Member, Description]]  # each counts only what the view takes

    @property
    def counts(self) -> dict[str, int]:
        every = [description.counts for _, description in self.dumps]
        return {name: sum(counts[name] for counts in every) for name in every[0]}

    def as_json(self) -> dict[str, Any]:
        """A dump's keys, null where the dumps differ, and `dumps`."""
        no_flags: dict[str, Any] = {"trainer_flags": []}  # they would train on all of a dump
        every = [description.as_json() | no_flags for _, description in self.dumps]
        shared = {
            k: v if all(each[k] == v for each in every) else None for k, v in every[0].items()
        }
        dumps = [
            {"path": str(member.dump.root), "id_prefix": member.id_prefix} | own
            for (member, _), own in zip(self.dumps, every, strict=True)
        ]
        return shared | self.counts | {"dumps": dumps}

    def as_text(self) -> str:
        every = [description.facts() for _, description in self.dumps]
        names = dict.fromkeys(name for facts in every for name in facts)
        facts = {name: _side_by_side(each.get(name, "none") for each in every) for name in names}
        facts |= count_facts(self.counts)
        for number, ((member, _), own) in enumerate(zip(self.dumps, every, strict=True), 1):
            prefix = member.id_prefix and f", with ids after {member.id_prefix!r}"
            facts[f"Dump {number}"] = f"{member.dump.root}: {own['Conversations']}{prefix}"
        path = printable(shlex.quote(str(self.root)))
        advice = [
            f"This is a view. Train on it with `hsdump train TRAINER {path}`,",
            f"read it in Python with hsdump.open({str(self.root)!r}),",
            f"or copy its states: hsdump export {path} --format FORMAT --output-dir DIR",
        ]
        return "\n".join([aligned(facts), "", *advice])


def describe_view(root: Path, members: Sequence[Member]) -> ViewDescription:
    dumps = [(member, describe(member.dump, member.indexes)) for member in members]
    return ViewDescription(root.absolute(), dumps)


def _side_by_side(values: Iterable[str]) -> str:
    """One value, or each dump's."""
    found = list(values)
    if len(set(found)) == 1:
        return found[0]
    return "; ".join(f"dump {number}: {value}" for number, value in enumerate(found, 1))
