"""What an export reads: each dump's part of it, and the numbers that its conversations get."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hsdump.store.dump.audit import require_engine_record
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Survey
from hsdump.store.dump.view import Member
from hsdump.store.states.conversation import Conversation


@dataclass(frozen=True, eq=False)
class Source:
    """The export numbers these conversations, and their units, in order from its two firsts.

    All of a plain dump therefore keeps its numbers.
    """

    member: Member
    survey: Survey
    record: EngineRecord | None  # None only if the dump has no states
    indexes: np.ndarray  # in the dump, ascending
    units: np.ndarray  # the dump's units that hold them, ascending
    first_index: int
    first_unit: int

    def new_index(self, index: int) -> int | None:
        """None for a conversation that is not exported."""
        at = int(self.indexes.searchsorted(index))
        is_chosen = at < len(self.indexes) and self.indexes[at] == index
        return self.first_index + at if is_chosen else None

    def new_units(self) -> np.ndarray:
        """The export's unit of each of `indexes`."""
        return self.first_unit + self.units.searchsorted(self.survey.units[self.indexes])

    def renamed(self, conversations: Sequence[Conversation]) -> dict[int, Conversation]:
        """Those that are exported, as the export has them, by their index in the dump."""
        return {
            each.index: replace(each, index=index, id=self.member.id_prefix + each.id)
            for each in conversations
            if (index := self.new_index(each.index)) is not None
        }


def survey_sources(members: Sequence[Member]) -> list[Source]:
    sources, first_index, first_unit = [], 0, 0
    for member in members:
        survey = member.dump.survey()
        require_engine_record(member.dump.root)
        indexes = member.indexes_in(survey.plan)
        units, record = np.unique(survey.units[indexes]), EngineRecord.load(member.dump.root)
        sources.append(Source(member, survey, record, indexes, units, first_index, first_unit))
        first_index, first_unit = first_index + len(indexes), first_unit + len(units)
    return sources
