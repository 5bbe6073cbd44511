"""Building one plan part: rows are scanned, entered in the ledger, sorted and packed into units."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hsdump.common.outages import is_present
from hsdump.prepare.plan import migration
from hsdump.prepare.plan.batches import Batch, RowReader
from hsdump.prepare.plan.draw import Draw, Scan
from hsdump.prepare.plan.inputs import EarlierInputs
from hsdump.prepare.plan.ledger import Ledger
from hsdump.prepare.plan.losses import LossCounter
from hsdump.prepare.plan.options import MixOptions
from hsdump.prepare.plan.part_files import (
    UNITS_PER_FILE,
    parquet_writer,
    write_catalog,
    write_units,
)
from hsdump.prepare.plan.processes import scanning
from hsdump.prepare.plan.roster import Roster, stem_of
from hsdump.prepare.plan.scanner import Scanned, Scanner
from hsdump.prepare.plan.units import pack, sort_on_disk
from hsdump.prepare.rows.ids import Ids, database
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump import plan_part as layout
from hsdump.store.dump.image_places import writing_places
from hsdump.store.dump.origins import OriginTable, write_origins
from hsdump.store.dump.plan import Plan, part_folder, read_units
from hsdump.store.dump.plan_part import PlannedInput, PlanPart, Share
from hsdump.store.states.conversation import Conversation


def id_prefixes(sources: Sequence[Source], plan: Plan | None = None) -> dict[str, str]:
    """Return the prefix of each source's ids, by its path, for where they need one.

    An input that still exists keeps the prefix that the plan has for it. Any other gets the
    shortest free end of its path, so a file that has moved usually gets its old prefix back.
    """
    paths = [source.path for source in sources]
    earlier = plan.parts[-1].id_prefixes if plan and plan.parts else {}
    prefixes = {path: own for path, own in earlier.items() if path in paths or is_present(path)}
    taken = set(prefixes.values())
    for path in paths:
        if path not in prefixes:
            names = path.split("/")
            ends = ("/".join(names[start:]) for start in reversed(range(len(names))))
            prefixes[path] = next((end for end in ends if end not in taken), path)
            taken.add(prefixes[path])
    return prefixes


class OvertakenError(Exception):
    """Another process has committed the part that this one is building."""


@dataclasses.dataclass(frozen=True)
class PartBuilder:
    plan: Plan  # the plan that the part extends
    sources: Sequence[Source]
    input: PlannedInput
    mix: MixOptions
    scanner: Scanner
    rows_per_unit: int
    share_prefixes: bool
    window: int | None
    num_parts: int  # how many parts the dump had when planning began

    def build(self, folder: Path) -> PlanPart:
        """Write the part's files into `folder`, which the caller commits."""
        first_index, first_unit = self.plan.num_conversations, len(self.plan.units)
        prefixes = id_prefixes(self.sources, self.plan)
        by_source = [prefixes[source.path] for source in self.sources]
        scanner = self.scanner
        if self.mix.ids_per_source:
            scanner = dataclasses.replace(scanner, id_prefixes=by_source)
        reader = RowReader(self.sources, self.check_not_overtaken)
        losses = LossCounter(self.sources, self._reasons_asked_for(), draws=self.mix.draws)
        origins = OriginTable(self.plan)
        with contextlib.ExitStack() as stack:
            roster, ledger = self._ledger(by_source, losses, folder, stack)
            with_known_rows = self._with_known_rows(scanner, folder, stack)
            scans, shares = self._scans(reader, with_known_rows, folder, stack)
            places = stack.enter_context(writing_places(folder / layout.IMAGES))

            def new_conversations() -> Iterator[tuple[int, Conversation]]:
                """Enter every row in the ledger, and yield the new ones with their image rank."""
                for batch, results in scans:
                    for scanned in results:
                        images = scanned.images if scanned.result.token_hash else ()
                        ranks = [places.add(*image) for image in images]
                        index_and_id = ledger.add(batch[0], scanned)
                        if index_and_id:
                            new = scanned.conversation or _tokenize_again(scanned, batch, scanner)
                            rank = ranks[0] if new.image_prompt else 0
                            origins.add(new, scanned.origin)
                            yield rank, new.numbered(*index_and_id)

            if self.share_prefixes:
                conversations = sort_on_disk(new_conversations(), folder)
            else:
                conversations = (conversation for _, conversation in new_conversations())
            units = pack(conversations, self.rows_per_unit, self.share_prefixes)
            unit_of = write_units(
                folder,
                units,
                first_index,
                takes_images=scanner.facts.takes_images,
                share_prefixes=self.share_prefixes,
                window=self.window,
            )
            by_input = losses.losses(scanner.options.input_file, reader.rows_read)
            if self.input.limit or self.mix.draws:
                _vouch_for_rows_not_taken(roster, reader, with_known_rows)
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
            reading=migration.ROW_PARSER_VERSION,
            inputs={source.name: source.identity for source in self.sources},
            id_prefixes=prefixes,
            shares=shares,
            losses=by_input,
            images=scanner.encoder.image_setup if places.is_used else None,
            has_origins=True,
            window=self.window,
        )
        write_origins(origins.decide(read_units(folder, part)), folder)
        (folder / layout.PART).write_text(part.model_dump_json(indent=2) + "\n", "utf-8")
        return part

    def check_not_overtaken(self) -> None:
        if part_folder(self.plan.root, self.num_parts).exists():
            raise OvertakenError

    def _reasons_asked_for(self) -> set[str]:
        """Return the reasons for which a flag leaves rows out."""
        encoder, facts = self.scanner.encoder, self.scanner.facts
        is_chosen = encoder.max_tokens != facts.length_limit(None)
        is_below_models = encoder.max_tokens == facts.longest(encoder.max_tokens)
        has_own_limit = (is_chosen and is_below_models) or encoder.options.on_too_long == "truncate"
        return {"duplicate", "too_long"} if has_own_limit else {"duplicate"}

    def _with_known_rows(
        self, scanner: Scanner, folder: Path, stack: contextlib.ExitStack
    ) -> Scanner:
        if not self.plan.num_conversations:  # an empty plan may have been made with other settings
            return scanner
        path = folder / "known.sqlite"
        known = migration.known_rows(stack.enter_context(database(path)), path, self.plan)
        # Spot checks stand in for a missing hash. A chat encoder that is Python code has none.
        has_tokenizer_hash = any(part.tokenizer for part in self.plan.parts)
        has_both_hashes = has_tokenizer_hash and scanner.encoder.template_hash
        return dataclasses.replace(scanner, known=known, spot_checks=not has_both_hashes)

    def _scans(
        self, reader: RowReader, scanner: Scanner, folder: Path, stack: contextlib.ExitStack
    ) -> tuple[Iterator[Scan], list[Share]]:
        """Return the scanned batches and a draw's shares, which fill as the batches are read."""
        limit = self.input.limit
        if not self.mix.draws:
            batches = reader.batches("Planning", limit=limit)
            return stack.enter_context(scanning(scanner, batches)), []
        connection = stack.enter_context(database(folder / "draw.sqlite"))
        draw = Draw(connection, self.mix, reader, scanner, self._planned_token_hashes())
        return stack.enter_context(contextlib.closing(draw.scans(limit))), draw.shares

    def _ledger(
        self,
        prefixes: Sequence[str],
        losses: LossCounter,
        folder: Path,
        stack: contextlib.ExitStack,
    ) -> tuple[Roster, Ledger]:
        connection = stack.enter_context(database(folder / "ids.sqlite"))
        token_hashes = None
        if self.mix.drop_duplicates:
            token_hashes = Ids(connection, self._planned_token_hashes(), table="token_hashes")
        writer = stack.enter_context(parquet_writer(folder / layout.LEDGER, layout.LEDGER_SCHEMA))
        files = [source.name for source in self.sources]
        plan, wanted = self.plan, self.input
        inputs = EarlierInputs(plan, self.sources, self.scanner.options.input_file)
        roster = Roster(connection, plan, inputs, files, prefixes, keep_removed=wanted.keep_removed)
        return roster, Ledger(writer, plan, files, wanted.dismissed, roster, token_hashes, losses)

    def _planned_token_hashes(self) -> Iterator[tuple[str, int, bytes]]:
        columns = "token_hash", "index", "row_hash"
        for table in self.plan.ledger(columns) if self.mix.drop_duplicates else ():
            lines = zip(*table.drop_null().to_pydict().values(), strict=True)
            for token_hash, index, row_hash in lines:
                if not self.plan.removed[index]:
                    yield token_hash.hex(), index, row_hash


def _vouch_for_rows_not_taken(roster: Roster, reader: RowReader, scanner: Scanner) -> None:
    """Read the whole input for the planned rows that a limit or a draw has passed over."""
    if stems := roster.missing_stems():
        scan = functools.partial(_scan_only, scanner, stems)
        with scanning(scan, reader.batches("Comparing")) as scans:
            for _, results in scans:
                for scanned in results:
                    roster.vouch(scanned)


def _scan_only(scanner: Scanner, stems: Collection[str], batch: Batch) -> list[Scanned]:
    source, records = batch
    rows = {scanned.row for scanned in scanner.identify(batch) if stem_of(scanned) in stems}
    return scanner((source, [record for record in records if record.row in rows]))


def _tokenize_again(scanned: Scanned, batch: Batch, scanner: Scanner) -> Conversation:
    """Tokenize a known row that is a new conversation, as a copy of a row without an id is."""
    source, records = batch
    again = scanner((source, [record for record in records if record.row == scanned.row]))
    return next(s.conversation for s in again if s.conversation and s.row_hash == scanned.row_hash)
