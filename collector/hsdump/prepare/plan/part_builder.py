"""One pass over the input: rows are scanned, entered in the ledger, sorted and packed."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from hsdump.prepare.plan.draw import Draw, Scan
from hsdump.prepare.plan.ledger import Ledger
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.plan.part_files import (
    UNITS_PER_FILE,
    parquet_writer,
    write_catalog,
    write_units,
)
from hsdump.prepare.plan.processes import Batch, RowReader, scanning
from hsdump.prepare.plan.scanner import KnownRows, Scanned, Scanner, Tokenized
from hsdump.prepare.plan.units import Entry, Ranked, pack, sort_on_disk
from hsdump.prepare.rows.ids import Ids, database
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump import plan_part as layout
from hsdump.store.dump.image_places import writing_places
from hsdump.store.dump.plan import Plan, part_folder
from hsdump.store.dump.plan_part import PlannedInput, PlanPart, Share


def id_prefixes(sources: Sequence[Source], plan: Plan) -> dict[str, str]:
    """By path. A source keeps its prefix, and one that has moved takes that of its old place."""
    paths = [source.path for source in sources]
    earlier = plan.parts[-1].id_prefixes if plan.parts else {}
    prefixes = {path: earlier[path] for path in paths if path in earlier}
    taken = set(prefixes.values())
    for path in paths:
        if path not in prefixes:
            ends = itertools.accumulate(reversed(path.split("/")), lambda end, to: f"{to}/{end}")
            prefixes[path] = next((end for end in ends if end not in taken), path)
            taken.add(prefixes[path])
    return prefixes


class OvertakenError(Exception):
    """Another process has committed the part that this one is building."""


@dataclasses.dataclass(frozen=True)
class PartBuilder:
    plan: Plan  # what the part adds to
    sources: Sequence[Source]
    input: PlannedInput
    mix: MixOptions
    scanner: Scanner
    rows_per_unit: int
    share_prefixes: bool
    num_parts: int  # that the folder had at the start

    def build(self, folder: Path) -> PlanPart:
        first_index, first_unit = self.plan.num_conversations, len(self.plan.units)
        columns_seen: set[str] = set()
        prefixes = id_prefixes(self.sources, self.plan) if self.mix.ids_per_source else {}
        own = [prefixes[source.path] for source in self.sources if prefixes]
        scanner = dataclasses.replace(self.scanner, id_prefixes=own)
        with contextlib.ExitStack() as stack:
            ledger = self._ledger(folder, stack)
            scans, shares = self._scans(
                self._with_known_rows(scanner, folder, stack), folder, stack
            )

            places = stack.enter_context(writing_places(folder / layout.IMAGES))

            def new_entries() -> Iterator[Ranked]:
                for batch, results in scans:
                    for scanned in results:
                        columns_seen.update(scanned.columns)
                        usable = scanned.images if scanned.outcome.token_hash else ()
                        ranks = [places.add(*image) for image in usable]
                        if new := ledger.add(batch[0], scanned):
                            ids, mask, prompt = _tokens_of(scanned, batch, scanner)
                            yield ranks[0] if prompt else 0, Entry(ids, *new, mask, prompt)

            in_input_order = (entry for _, entry in new_entries())
            entries = sort_on_disk(new_entries(), folder) if self.share_prefixes else in_input_order
            units = pack(entries, self.rows_per_unit, self.share_prefixes)
            unit_of = write_units(
                folder, units, first_index, takes_images=scanner.facts.takes_images
            )
            ledger.finish()
        write_catalog(folder, first_index, unit_of + first_unit)
        part = PlanPart(
            input=self.input,
            first_index=first_index,
            num_conversations=len(unit_of),
            first_unit=first_unit,
            num_units=int(unit_of.max(initial=-1)) + 1,
            units_per_file=UNITS_PER_FILE,
            shared_prefixes=self.share_prefixes,
            counts=ledger.counts,
            reasons=ledger.reasons,
            notes=ledger.notes,
            tokenizer=self.scanner.encoder.tokenizer_hash,
            unused_columns=[name for name in self.input.columns if name not in columns_seen],
            reading=layout.READING,
            id_prefixes=prefixes,
            shares=shares,
            images=scanner.encoder.image_setup if places.is_used else None,
        )
        (folder / layout.PART).write_text(part.model_dump_json(indent=2) + "\n", "utf-8")
        return part

    def check_not_overtaken(self) -> None:
        if part_folder(self.plan.root, self.num_parts).exists():
            raise OvertakenError

    def _with_known_rows(
        self, scanner: Scanner, folder: Path, stack: contextlib.ExitStack
    ) -> Scanner:
        if not self.plan.num_conversations:  # an empty plan may have been made with other settings
            return scanner
        path = folder / "known.sqlite"
        known = KnownRows(stack.enter_context(database(path)), path, self.plan)
        # No hash stands for an encoder in Python, or for the tokenizer of an old plan.
        has_hashes = any(part.tokenizer for part in self.plan.parts)
        rechecks = not (has_hashes and scanner.encoder.template_hash)
        return dataclasses.replace(scanner, known=known, rechecks=rechecks)

    def _scans(
        self, scanner: Scanner, folder: Path, stack: contextlib.ExitStack
    ) -> tuple[Iterator[Scan], list[Share]]:
        """The shares are filled in as the scans are read."""
        reader, limit = RowReader(self.sources, self.check_not_overtaken), self.input.limit
        if not self.mix.draws:
            batches = reader.batches("Planning", limit=limit)
            return stack.enter_context(scanning(scanner, batches)), []
        connection = stack.enter_context(database(folder / "draw.sqlite"))
        draw = Draw(connection, self.mix, reader, scanner, self._planned_twins())
        return stack.enter_context(contextlib.closing(draw.scans(limit))), draw.shares

    def _ledger(self, folder: Path, stack: contextlib.ExitStack) -> Ledger:
        connection = stack.enter_context(database(folder / "ids.sqlite"))
        twins = (
            Ids(connection, self._planned_twins(), "twins") if self.mix.drop_duplicates else None
        )
        writer = stack.enter_context(parquet_writer(folder / layout.LEDGER, layout.LEDGER_SCHEMA))
        files = [source.name for source in self.sources]
        ids = Ids(connection, self._planned("conversation_id", "index", "token_hash"))
        return Ledger(writer, self.plan, files, self.input.dismissed, ids, twins)

    def _planned_twins(self) -> Iterator[tuple[str, int, bytes]]:
        if self.mix.drop_duplicates:
            for token_hash, index, row_hash in self._planned("token_hash", "index", "row_hash"):
                yield token_hash.hex(), index, row_hash

    def _planned(self, *columns: str) -> Iterator[tuple]:
        for table in self.plan.ledger(columns):
            yield from zip(*table.drop_null().to_pydict().values(), strict=True)


def _tokens_of(scanned: Scanned, batch: Batch, scanner: Scanner) -> Tokenized:
    """A known row has no tokens, but one more copy of it may be a new conversation."""
    if scanned.tokens:
        return scanned.tokens
    source, records = batch
    again = scanner((source, [record for record in records if record.row == scanned.row]))
    return next(each.tokens for each in again if each.tokens and each.row_hash == scanned.row_hash)
