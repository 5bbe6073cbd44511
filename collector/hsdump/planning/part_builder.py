"""One pass over the input: rows are scanned, entered in the ledger, sorted and packed."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from hsdump.core.errors import HsdumpError
from hsdump.dump import plan_part as layout
from hsdump.dump.plan import Plan, part_folder
from hsdump.dump.plan_part import Part, PlannedInput
from hsdump.inputs.ids import Ids, database
from hsdump.inputs.records import Record
from hsdump.inputs.sources import Source
from hsdump.planning.known_rows import KnownRows
from hsdump.planning.ledger import Ledger
from hsdump.planning.part_files import UNITS_PER_FILE, parquet_writer, write_catalog, write_units
from hsdump.planning.processes import Batch, scan_all
from hsdump.planning.scanner import Scanner
from hsdump.planning.units import Entry, pack, sort_on_disk

BATCH_ROWS = 64
_BATCH_CHARS = 2**20
_RIVAL_CHECK_SECONDS = 2


class OvertakenError(Exception):
    """Another process has committed the part that this one is building."""


@dataclasses.dataclass(frozen=True)
class PartBuilder:
    plan: Plan  # what the part adds to
    sources: Sequence[Source]
    input: PlannedInput
    scanner: Scanner
    rows_per_unit: int
    share_prefixes: bool
    num_parts: int  # that the folder had at the start

    def build(self, folder: Path) -> Part:
        first_index, first_unit = self.plan.num_conversations, len(self.plan.units)
        columns_seen: set[str] = set()
        with contextlib.ExitStack() as stack:
            scanner = self.scanner
            if first_index:  # an empty plan may have been made with other settings
                path = folder / "known.sqlite"
                known = KnownRows(stack.enter_context(database(path)), path, self.plan)
                # No hash stands for an encoder in Python, or for the tokenizer of an old plan.
                has_hashes = any(part.tokenizer for part in self.plan.parts)
                rechecks = not (has_hashes and scanner.encoder.template_hash)
                scanner = dataclasses.replace(scanner, known=known, rechecks=rechecks)
            ids = Ids(stack.enter_context(database(folder / "ids.sqlite")), self._planned_ids())
            writer = parquet_writer(folder / layout.LEDGER, layout.LEDGER_SCHEMA)
            files = [source.name for source in self.sources]
            ledger = Ledger(stack.enter_context(writer), self.plan, ids, files)
            scans = stack.enter_context(contextlib.closing(scan_all(scanner, self._batches())))
            bar = stack.enter_context(
                tqdm(desc="Planning", unit=" rows", disable=None, leave=False)
            )

            def new_entries() -> Iterator[Entry]:
                for (source, records), results in scans:
                    for record, scanned in zip(records, results, strict=True):
                        columns_seen.update(scanned.columns)
                        if new := ledger.add(source, record.row, scanned):
                            # One more copy of a known row without an id is new, and lacks tokens.
                            tokens = scanned.tokens or self.scanner([record])[0].tokens
                            assert tokens
                            yield Entry(tokens[0], *new, tokens[1])
                    bar.update(len(records))

            entries = sort_on_disk(new_entries(), folder) if self.share_prefixes else new_entries()
            units = pack(entries, self.rows_per_unit, self.share_prefixes)
            unit_of = write_units(folder, units, first_index)
            ledger.finish()
        write_catalog(folder, first_index, unit_of + first_unit)
        part = Part(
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
        )
        (folder / layout.PART).write_text(part.model_dump_json(indent=2) + "\n", "utf-8")
        return part

    def check_not_overtaken(self) -> None:
        if part_folder(self.plan.root, self.num_parts).exists():
            raise OvertakenError

    def _planned_ids(self) -> Iterator[tuple[str, int, bytes]]:
        for table in self.plan.ledger(["conversation_id", "index", "token_hash"]):
            yield from zip(*table.drop_null().to_pydict().values(), strict=True)

    def _batches(self) -> Iterator[Batch]:
        left, checked = self.input.limit, time.monotonic()
        for number, source in enumerate(self.sources):
            for records in _source_batches(source, left):
                yield number, records
                left = None if left is None else left - len(records)
                if time.monotonic() - checked > _RIVAL_CHECK_SECONDS:
                    self.check_not_overtaken()
                    checked = time.monotonic()
            if left == 0:
                return


def _source_batches(source: Source, limit: int | None) -> Iterator[list[Record]]:
    batch, chars = [], 0
    try:
        for record in itertools.islice(source.records(), limit):
            batch.append(record)
            chars += len(record.payload) if isinstance(record.payload, str) else 0
            if len(batch) >= BATCH_ROWS or chars >= _BATCH_CHARS:
                yield batch
                batch, chars = [], 0
    except OSError as error:  # the caller would report it as a failed write
        raise HsdumpError(
            f"cannot read {source.name}: {error.strerror or error}. Mend that and run the same "
            "command again"
        ) from error
    if batch:
        yield batch
