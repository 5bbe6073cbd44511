"""Parsing and tokenizing rows: the part of planning that any core can do for any row."""

import os
import sqlite3
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.prepare.chat.encoder import Encoder
from hsdump.prepare.images.bytes import ImageLoader
from hsdump.prepare.plan.batches import BATCH_ROWS, Batch
from hsdump.prepare.plan.row_origin import read_origin
from hsdump.prepare.rows.conversation import (
    Chat,
    Parsed,
    RowError,
    Text,
    Tokens,
    bad_image,
    unsupported,
)
from hsdump.prepare.rows.ids import content_hash, default_id, hash_row
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.rows import parse_row, row_id
from hsdump.store.dump.image_places import ImagePlace
from hsdump.store.dump.notes import LEAVES_OUT, MARKED_UNTRAINED, kind_of, objection
from hsdump.store.dump.origins import Origin
from hsdump.store.dump.plan import Plan
from hsdump.store.states.conversation import Conversation


class ScanResult(NamedTuple):
    """The ledger columns that depend only on a row's content, and not on its id or position."""

    token_hash: bytes | None = None  # None if the row cannot be used
    num_tokens: int | None = None  # also of a row that is too long, or that a note leaves out
    num_trained: int | None = None
    notes: str | None = None
    reason: str | None = None  # why the row cannot be used
    detail: str | None = None

    @classmethod
    def of(cls, encoded: Conversation | RowError) -> "ScanResult":
        if isinstance(encoded, RowError):
            detail = encoded.detail.encode(errors="backslashreplace").decode()
            return cls(num_tokens=encoded.num_tokens, reason=encoded.reason, detail=detail)
        notes = ",".join(dict.fromkeys(encoded.notes)) or None
        return cls(
            encoded.token_hash, len(encoded), int(np.count_nonzero(encoded.loss_mask)), notes
        )

    def judged(self, dismissed: Collection[str]) -> "ScanResult":
        """Return this result, or that of a row left out if one of its notes says so."""
        found = objection(self.notes.split(","), dismissed) if self.notes else None
        return ScanResult.of(RowError(*found, self.num_tokens)) if found else self


@dataclass(slots=True)
class Scanned:
    """What the scanner found out about a row, or about one of its turns if it is split."""

    row: int
    id: str | None = None  # as the row gives it
    conversation_id: str | None = None  # `id` with any source prefix and turn suffix
    default_id: str | None = None  # made from the content, if the row has no id
    row_hash: bytes | None = None  # None if the row cannot be parsed
    result: ScanResult = field(default_factory=ScanResult)
    conversation: Conversation | None = None  # None if the row is unusable, or among KnownRows
    images: Sequence[tuple[str, ImagePlace]] = ()  # each image's hash and place
    origin: Origin = field(default_factory=Origin)


class KnownRows:
    """The results in a plan's ledger, by row hash, so that a rerun tokenizes only new rows."""

    can_reuse = True  # whether a known result spares tokenizing the row

    def __init__(self, connection: sqlite3.Connection, path: Path, plan: Plan) -> None:
        self._uri = f"{path.as_uri()}?immutable=1"
        self._connections = {os.getpid(): connection}
        columns = ["row_hash", *ScanResult._fields]
        connection.execute(
            f"CREATE TABLE known ({', '.join(columns)}, PRIMARY KEY (row_hash)) WITHOUT ROWID"
        )
        insert = f"INSERT OR IGNORE INTO known VALUES ({', '.join('?' * len(columns))})"
        for table in plan.ledger(columns):
            connection.executemany(insert, self._content_results(table.to_pydict()))
        connection.commit()

    def get(self, row_hash: bytes | None) -> ScanResult | None:
        pid = os.getpid()
        if pid not in self._connections:  # a connection must not cross a fork
            self._connections[pid] = sqlite3.connect(self._uri, uri=True)
        cursor = self._connections[pid].execute("SELECT * FROM known WHERE row_hash=?", [row_hash])
        found = cursor.fetchone()
        return ScanResult(*found[1:]) if found else None

    def can_spot_check(self, parsed: Parsed) -> bool:
        """Whether tokenizing this row again would show that the tokenizer has changed."""
        return isinstance(parsed, Chat)

    def is_same_tokenizer(self, known: ScanResult, now: ScanResult) -> bool:
        return now.token_hash == known.token_hash

    @staticmethod
    def _content_results(columns: dict[str, list]) -> Iterator[tuple]:
        """Yield ledger lines without the reasons that another row or --dismiss may change."""
        for row_hash, *values in zip(*columns.values(), strict=True):
            result = ScanResult(*values)
            if result.token_hash:  # it was tokenized, so any reason is a clash
                yield row_hash, *result._replace(reason=None, detail=None)
            elif row_hash and result.reason not in ("duplicate_id", "changed", *LEAVES_OUT):
                yield row_hash, *result


@dataclass(frozen=True)
class Scanner:
    """Called with a batch of rows, it returns a `Scanned` for each conversation or unusable row."""

    options: InputOptions
    encoder: Encoder
    facts: ModelFacts
    image_loader: ImageLoader
    dismissed: Collection[str] = ()  # the patterns of notes that leave no row out
    id_prefixes: Sequence[str] = ()  # by source number
    known: KnownRows | None = None
    spot_checks: bool = False  # tokenize one known chat per batch, to notice a changed tokenizer

    def __call__(self, batch: Batch) -> list[Scanned]:
        source, records = batch
        rows = [pair for record in records for pair in self._parse_record(source, record)]
        to_encode = [(scanned, parsed) for scanned, parsed in rows if parsed is not None]
        if self.known:
            to_encode = self._reuse_known(self.known, to_encode)
        for start in range(0, len(to_encode), BATCH_ROWS):  # split rows can make a batch large
            self._encode(to_encode[start : start + BATCH_ROWS])
        for scanned, _ in rows:
            scanned.result = scanned.result.judged(self.dismissed)
            if scanned.result.reason:
                scanned.conversation = None
        return [scanned for scanned, _ in rows]

    def identify(self, batch: Batch) -> Iterator[Scanned]:
        """Yield what a call would, with the ids but without tokenizing."""
        source, records = batch
        return (scanned for record in records for scanned, _ in self._parse_record(source, record))

    def content_key(self, record: Record) -> bytes:
        """Hash a row, whatever its file and position. Raises RowError if the row is invalid."""
        data = record.load()
        try:
            return hash_row(row_id(data, self.options), self._parse(record, data))
        except RowError as error:
            if error.status == "invalid":
                raise
            return content_hash(data)

    @cached_property
    def _named_columns(self) -> dict[str, str]:
        return self.options.named_columns

    def _parse(self, record: Record, data: dict[str, Any], native: Container[str] = ()) -> Parsed:
        return parse_row(
            data,
            self.options,
            native=native,
            takes_images=self.facts.takes_images,
            dismissed=self.dismissed,
            table_columns=record.table_columns,
        )

    def _parse_record(self, source: int, record: Record) -> Iterator[tuple[Scanned, Parsed | None]]:
        """Yield each of a row's conversations, ready to encode. An unusable row gives one None."""
        scanned = Scanned(record.row)
        try:
            data = record.load()
            scanned.id = scanned.conversation_id = row_id(data, self.options)
            if self.id_prefixes and scanned.id is not None:
                scanned.conversation_id = f"{self.id_prefixes[source]}:{scanned.id}"
            parsed = self._parse(record, data, self.encoder.native_names)
            marks = (note for note in parsed.notes if kind_of(note) == MARKED_UNTRAINED)
            marked = objection(marks, self.dismissed)
            if marked:  # whatever else is wrong with the row, its loss was asked for
                raise RowError(*marked)
            if not isinstance(parsed, Text) and parsed.image_sources:
                parsed = self._load_images(parsed, record, scanned)
            turns = self.encoder.split(parsed)
            scanned.origin = read_origin(data, parsed, is_split=len(turns) > 1)
        except RowError as error:
            scanned.result = ScanResult.of(error)
            yield scanned, None
            return
        row_hash = hash_row(scanned.id, parsed)
        if scanned.id is None:
            scanned.default_id = default_id(parsed, row_hash)
        if parsed.notes:  # a known result has them too
            row_hash = content_hash([row_hash.hex(), parsed.notes])
        scanned.row_hash = row_hash
        if "" in turns:
            yield scanned, turns[""]
            return
        for suffix, part in turns.items():
            turn = replace(scanned, row_hash=content_hash([row_hash.hex(), suffix]))
            if turn.conversation_id is not None:
                turn.conversation_id += suffix
            if turn.default_id is not None:
                turn.default_id += suffix
            yield turn, part

    def _load_images(self, given: Chat | Tokens, record: Record, scanned: Scanned) -> Parsed:
        """Return the row with its images loaded, and note in `scanned` where they are."""
        file, row = record.place
        loaded, name = self.image_loader.load(given, file), str(file.absolute())
        scanned.images = [
            (image.hash, ImagePlace(name, row, number, image.path, self._named_columns))
            for number, image in enumerate(loaded.images)
        ]
        return loaded

    def _reuse_known(
        self, known: KnownRows, rows: list[tuple[Scanned, Parsed]]
    ) -> list[tuple[Scanned, Parsed]]:
        """Fill in the results that are known, and return the rows that must still be encoded."""
        to_encode = []
        needs_check = self.spot_checks
        for scanned, parsed in rows:
            result = known.get(scanned.row_hash)
            if needs_check and result and result.token_hash and known.can_spot_check(parsed):
                needs_check = False
                self._encode([(scanned, parsed)])
                if not known.is_same_tokenizer(result, scanned.result):
                    raise UsageError(
                        "the tokenizer has changed since the dump was planned, and gives row "
                        f"{scanned.row} other tokens: restore it, or use another --output-dir"
                    )
            elif result and known.can_reuse:
                scanned.result = result
            else:
                to_encode.append((scanned, parsed))
        return to_encode

    def _encode(self, rows: list[tuple[Scanned, Parsed]]) -> None:
        """Fill in each row's `result` and, if it is usable, its `conversation`."""
        encodings = self.encoder.encode([parsed for _, parsed in rows])
        for (scanned, _), encoded in zip(rows, encodings, strict=True):
            if isinstance(encoded, Conversation):
                encoded = self._model_error(encoded) or encoded
            scanned.result = ScanResult.of(encoded)
            if isinstance(encoded, Conversation):
                scanned.conversation = encoded

    def _model_error(self, conversation: Conversation) -> RowError | None:
        """Return why an engine would crash on a conversation or give it meaningless states."""
        ids, facts = conversation.input_ids, self.facts
        if ids.max() >= facts.vocab_size:
            return unsupported(
                f"token id {ids.max()} is outside the model's vocabulary of {facts.vocab_size}; "
                "tokenize with this model's tokenizer"
            )
        if facts.takes_images and not conversation.image_prompt and facts.image_token in ids:
            return bad_image(
                "it has the model's image token and no image; give the row as turns, with an "
                "image for each placeholder"
            )
        if facts.max_positions and len(ids) > facts.max_positions:
            return RowError(
                "too_long",
                f"{len(ids)} tokens, over the model's {facts.max_positions} positions; "
                "use --on-too-long truncate",
                len(ids),
            )
        return None
