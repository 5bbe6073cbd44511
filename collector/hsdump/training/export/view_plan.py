"""The plan of an export: how it numbers its sources' conversations, and the plan files of a view.

A view's export plans only the chosen conversations, grouped into units as in their dumps. So does
the export of a dump with removed rows, which leaves nothing of them, not even their tokens, and an
export with another window, whose units have other sizes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hsdump.common.errors import UsageError
from hsdump.prepare.plan.ledger import ROWS_PER_GROUP
from hsdump.prepare.plan.part_files import (
    UNITS_PER_FILE,
    parquet_writer,
    write_catalog,
    write_units,
)
from hsdump.prepare.plan.units import PackedUnit
from hsdump.store.dump import plan_part as layout
from hsdump.store.dump.audit import require_engine_record
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Survey
from hsdump.store.dump.groups import groups_of
from hsdump.store.dump.image_places import PlaceWriter, find_places, writing_places
from hsdump.store.dump.origins import read_origins, write_origins
from hsdump.store.dump.ownership import is_view
from hsdump.store.dump.plan import Plan, building, commit_part, ledger_lines, part_folder
from hsdump.store.dump.plan_part import PlannedInput, PlanPart
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.dump.view import Member, tokenizer_of
from hsdump.store.states.conversation import Conversation, assign_rows


@dataclass(frozen=True, eq=False)
class ExportSource:
    """The conversations that an export takes from one dump.

    In the export they are numbered from `first_index`, and their units from `first_unit`. The
    export of a whole dump therefore keeps its numbers.
    """

    member: Member
    survey: Survey
    record: EngineRecord | None  # None only if the dump has no states
    indexes: np.ndarray  # in the dump, ascending
    units: np.ndarray  # the dump's units that hold them, ascending
    first_index: int
    first_unit: int

    def new_index(self, index: int) -> int | None:
        """Return a conversation's index in the export, or None if it is not exported."""
        at = int(self.indexes.searchsorted(index))
        is_chosen = at < len(self.indexes) and self.indexes[at] == index
        return self.first_index + at if is_chosen else None

    def new_units(self) -> np.ndarray:
        """Return the unit in the export for each of `indexes`."""
        return self.first_unit + self.units.searchsorted(self.survey.units[self.indexes])

    def renamed(self, conversations: Sequence[Conversation]) -> dict[int, Conversation]:
        """Give the exported conversations their new indexes and ids. Keys are the old indexes."""
        return {
            each.index: replace(each, index=index, id=self.member.id_prefix + each.id)
            for each in conversations
            if (index := self.new_index(each.index)) is not None
        }


def copies_plan(origin: Path, root: Path, window: int | None) -> bool:
    """Whether the export in `root` gets a copy of its source's plan, and so can follow it."""
    if is_view(origin) or window not in (None, DumpSettings.of(origin).window):
        return False
    source = Plan(origin)
    return not source.removed.any() or Plan(root).parts[:1] == source.parts[:1]


def survey_sources(members: Sequence[Member], *, whole: bool) -> list[ExportSource]:
    """Survey the dumps. With `whole`, removed conversations keep their numbers too."""
    sources, first_index, first_unit = [], 0, 0
    for member in members:
        survey = member.dump.survey()
        require_engine_record(member.dump.root)
        indexes = np.arange(len(survey.units)) if whole else member.indexes_in(survey.plan)
        units, record = np.unique(survey.units[indexes]), EngineRecord.load(member.dump.root)
        sources.append(
            ExportSource(member, survey, record, indexes, units, first_index, first_unit)
        )
        first_index, first_unit = first_index + len(indexes), first_unit + len(units)
    return sources


def write_view_plan(root: Path, sources: Sequence[ExportSource], settings: DumpSettings) -> None:
    """Write the plan of a view's export, or check the one that an earlier attempt wrote."""
    part, final = _part(sources, settings), part_folder(root, 0)
    if not final.exists():
        with building(root) as temp:
            _write_ledger(temp, sources)
            write_origins(_origins(sources), temp)
            with writing_places(temp / layout.IMAGES) as places:
                units = _units(sources, part.shared_prefixes, places)
                unit_of = write_units(
                    temp,
                    units,
                    0,
                    takes_images=bool(part.images),
                    share_prefixes=part.shared_prefixes,
                    window=part.window,
                )
                write_catalog(temp, 0, unit_of)
            part.images = part.images if places.is_used else None
            (temp / layout.PART).write_text(part.model_dump_json(indent=2) + "\n", "utf-8")
            commit_part(temp, final)
    if Plan(root).parts[0].input.fingerprints != part.input.fingerprints:
        raise UsageError(
            f"{root} holds another plan, or rows have been added or removed since it was made: "
            "use another --output-dir"
        )


def _part(sources: Sequence[ExportSource], settings: DumpSettings) -> PlanPart:
    token_settings = set(sources[0].survey.plan.parts[-1].input.token_settings)
    token_settings |= {"window"} if settings.window else set()
    count = sum(len(source.indexes) for source in sources)
    planned_input = PlannedInput(
        fingerprints=list(map(_fingerprint, sources)),
        columns={},
        token_settings=settings.model_dump(mode="json", include=token_settings),
        limit=None,
    )
    return PlanPart(
        input=planned_input,
        first_index=0,
        num_conversations=count,
        first_unit=0,
        num_units=sum(len(source.units) for source in sources),
        units_per_file=UNITS_PER_FILE,
        shared_prefixes=all(s.survey.plan.units.shared_prefixes[s.units].all() for s in sources),
        tokenizer=next(filter(None, (tokenizer_of(s.survey.plan) for s in sources)), None),
        images=next(filter(None, (s.survey.plan.images for s in sources)), None),
        reading=min(part.reading for source in sources for part in source.survey.plan.parts),
        has_origins=True,
        window=settings.window,
        counts={layout.PLANNED: count},
        reasons={},
        notes={},
    )


def _fingerprint(source: ExportSource) -> str:
    """Hash only the conversations and their units, so that a view's dumps may move or grow."""
    plan, digest = source.survey.plan, xxhash.xxh3_128(source.member.id_prefix.encode())
    digest.update(source.new_units().astype("<i8").tobytes())
    digest.update(plan.token_hashes()[source.indexes].tobytes())
    digest.update("\0".join(plan.catalog(["id"])["id"].take(source.indexes).to_pylist()).encode())
    return f"view:{digest.hexdigest()}"


def _write_ledger(folder: Path, sources: Sequence[ExportSource]) -> None:
    schema = layout.LEDGER_SCHEMA
    with parquet_writer(folder / layout.LEDGER, schema) as writer:
        for source in sources:
            lines = ledger_lines(source.survey.plan, schema.names, source.indexes)
            prefix, ids = source.member.id_prefix, lines["conversation_id"]
            columns = dict(zip(schema.names, lines.columns, strict=True)) | {
                "status": pa.repeat(layout.PLANNED, len(lines)),
                "detail": pa.nulls(len(lines), pa.string()),
                "conversation_id": pc.binary_join_element_wise(prefix, ids, ""),
                "index": source.first_index + np.arange(len(lines)),
            }
            writer.write_table(pa.table(columns, schema), ROWS_PER_GROUP)


def _origins(sources: Sequence[ExportSource]) -> pa.Table:
    """Give each conversation the group that it has in the view."""
    plans, tables = [source.survey.plan for source in sources], []
    for source, plan, groups in zip(sources, plans, groups_of(plans), strict=True):
        origins = read_origins(plan, layout.ORIGINS_SCHEMA.names)
        tables.append(origins.set_column(0, "group", [groups]).take(source.indexes))
    return pa.concat_tables(tables)


def _units(
    sources: Sequence[ExportSource], share_prefixes: bool, places: PlaceWriter
) -> Iterator[PackedUnit]:
    for source in sources:
        for unit in source.units.tolist():
            chosen = list(source.renamed(source.survey.plan.read_unit(unit)).values())
            hashes = (image.hash for conversation in chosen for image in conversation.images)
            for image in sorted(find_places(source.survey.plan.image_tables, hashes).items()):
                places.add(*image)
            yield PackedUnit(chosen, assign_rows(chosen, share_prefixes)[1])
