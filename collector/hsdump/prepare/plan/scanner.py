"""The part of planning that looks at one row alone, and so can run on every core."""

import itertools
import json
import os
import sqlite3
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.prepare.chat.encoder import EncodedChat, Encoder
from hsdump.prepare.images.bytes import ImageLoader
from hsdump.prepare.plan.processes import BATCH_ROWS, Batch
from hsdump.prepare.rows.conversation import (
    Chat,
    ImageSource,
    Parsed,
    RowError,
    Text,
    bad_image,
    trained_turns,
    unsupported,
)
from hsdump.prepare.rows.ids import content_hash, content_id
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.records import MAX_ROW_CHARS, Record
from hsdump.prepare.rows.rows import parse_row, row_id
from hsdump.prepare.rows.unused import columns_found
from hsdump.store.dump.image_places import ImagePlace
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import READING
from hsdump.store.states.conversation import ImagePrompt, token_hash


class ScanResult(NamedTuple):
    """What became of a row's content, whatever its id and position. Ledger columns."""

    token_hash: bytes | None = None  # of ids and mask; None where there is a reason
    num_tokens: int | None = None
    num_trained: int | None = None
    notes: str | None = None
    reason: str | None = None
    detail: str | None = None


class KnownRows:
    """The outcomes in the last ledger, by row hash. Forked workers read it too."""

    def __init__(self, connection: sqlite3.Connection, path: Path, plan: Plan) -> None:
        self._uri = f"{path.as_uri()}?immutable=1"
        self._connections = {os.getpid(): connection}
        self.is_current = plan.parts[-1].reading == READING  # or else rows may read otherwise now
        columns = ["row_hash", *ScanResult._fields]
        connection.execute(
            f"CREATE TABLE known ({', '.join(columns)}, PRIMARY KEY (row_hash)) WITHOUT ROWID"
        )
        insert = f"INSERT OR IGNORE INTO known VALUES ({', '.join('?' * len(columns))})"
        for table in plan.ledger(columns):
            connection.executemany(insert, self._outcomes(table.to_pydict()))
        connection.commit()

    def get(self, row_hash: bytes | None) -> ScanResult | None:
        if (pid := os.getpid()) not in self._connections:  # a connection must not cross a fork
            self._connections[pid] = sqlite3.connect(self._uri, uri=True)
        cursor = self._connections[pid].execute("SELECT * FROM known WHERE row_hash=?", [row_hash])
        found = cursor.fetchone()
        return ScanResult(*found[1:]) if found else None

    @staticmethod
    def _outcomes(columns: dict[str, list]) -> Iterator[tuple]:
        for row_hash, *values in zip(*columns.values(), strict=True):
            outcome = ScanResult(*values)
            if outcome.token_hash:  # it was tokenized, so a reason can only be an id's conflict
                yield row_hash, *outcome._replace(reason=None, detail=None)
            elif row_hash and outcome.reason not in ("duplicate_id", "changed"):
                yield row_hash, *outcome


_MOST_TURN_CHARS = 8 * MAX_ROW_CHARS  # in all the conversations that --per-turn makes of a row
_CHARS_PER_TURN = 64  # what a turn's own frame is counted as


Tokenized = tuple[bytes, bytes, ImagePrompt | None]  # big-endian ids, the mask, and any images


@dataclass(slots=True)
class Scanned:
    """A row, or under --per-turn one of its conversations."""

    row: int
    id: str | None = None  # the row's own
    name: str | None = None  # the conversation id that follows from it
    row_hash: bytes | None = None  # of the id and the parsed conversation; None if it has none
    content_id: str | None = None  # for a conversation that has no id of its own
    outcome: ScanResult = field(default_factory=ScanResult)
    tokens: Tokenized | None = None  # None if it was known
    images: Sequence[tuple[str, ImagePlace]] = ()  # their hashes and places
    columns: Sequence[str] = ()  # the column flags that it has a value for


@dataclass(frozen=True)
class Scanner:
    options: InputOptions
    encoder: Encoder
    facts: ModelFacts
    image_loader: ImageLoader
    id_prefixes: Sequence[str] = ()  # by source
    known: KnownRows | None = None
    rechecks: bool = False  # tokenize one known chat a batch again, to notice another tokenizer

    def __call__(self, batch: Batch) -> list[Scanned]:
        source, records = batch
        results: list[Scanned] = []
        unknown: list[tuple[Scanned, Parsed]] = []
        may_recheck = self.rechecks
        for record in records:
            for result, conversation in self._conversations(source, record):
                results.append(result)
                if conversation is None:
                    continue
                outcome = self.known and self.known.get(result.row_hash)
                is_trusted = self.known and self.known.is_current
                if (
                    may_recheck
                    and outcome
                    and outcome.token_hash
                    and isinstance(conversation, Chat)
                    and (is_trusted or conversation.is_plain)
                ):
                    may_recheck = False
                    self._recheck(result.row, conversation, outcome)
                if outcome and is_trusted:
                    result.outcome = outcome
                else:
                    unknown.append((result, conversation))
        for start in range(0, len(unknown), BATCH_ROWS):
            self._encode(unknown[start : start + BATCH_ROWS])
        return results

    @cached_property
    def _named_columns(self) -> dict[str, str]:
        return self.options.named_columns

    def content_key(self, record: Record) -> bytes:
        """The same for a row in any file and at any position. Raises RowError if it is invalid."""
        data = record.load()
        try:
            return _row_hash(row_id(data, self.options), self._parse(data))
        except RowError as error:
            if error.status == "invalid":
                raise
            return content_hash(data)

    def _parse(self, data: dict[str, Any], native: Container[str] = ()) -> Parsed:
        return parse_row(data, self.options, native=native, takes_images=self.facts.takes_images)

    def _load_images(self, chat: Chat, record: Record, scanned: Scanned) -> Chat:
        file, row = record.place
        chat, name = self.image_loader.load(chat, file), str(file.absolute())
        scanned.images = [
            (image.hash, ImagePlace(name, row, number, image.path, self._named_columns))
            for number, image in enumerate(chat.images)
        ]
        return chat

    def _conversations(
        self, source: int, record: Record
    ) -> Iterator[tuple[Scanned, Parsed | None]]:
        whole = Scanned(record.row)
        try:
            data = record.load()
            whole.columns = columns_found(data, self._named_columns)
            whole.id = whole.name = row_id(data, self.options)
            if self.id_prefixes and whole.id is not None:
                whole.name = f"{self.id_prefixes[source]}:{whole.id}"
            parsed = self._parse(data, self.encoder.native_names)
            if isinstance(parsed, Chat) and parsed.image_sources:
                parsed = self._load_images(parsed, record, whole)
            turns = self._turns(parsed) if self.encoder.options.per_turn else {}
        except RowError as error:
            whole.outcome = _refused(error)
            yield whole, None
            return
        row_hash = _row_hash(whole.id, parsed)
        if whole.id is None:
            whole.content_id = _content_id(parsed, row_hash)
        whole.row_hash = (
            content_hash([row_hash.hex(), parsed.unused]) if parsed.unused else row_hash
        )
        if not turns:
            yield whole, parsed
        for end, chat in turns.items():
            own = replace(whole, row_hash=content_hash([whole.row_hash.hex(), end]))
            own.name = None if whole.name is None else whole.name + end
            own.content_id = whole.content_id and whole.content_id + end
            yield own, chat

    def _turns(self, parsed: Parsed) -> dict[str, Chat]:
        """A chat up to each trained answer, by what its id ends in."""
        if not isinstance(parsed, Chat):
            return {}
        messages, turns = parsed.messages, trained_turns(parsed.messages)
        turns = turns[-1:] if self.encoder.options.train_on == "last" else turns
        sizes = list(itertools.accumulate(len(m["content"]) + _CHARS_PER_TURN for m in messages))
        if sum(sizes[turn] for turn in turns) > _MOST_TURN_CHARS:
            raise RowError(
                "too_large",
                f"--per-turn makes over {_MOST_TURN_CHARS:,} characters of it; split the row",
            )
        numbers = list(itertools.accumulate(m["role"] == "assistant" for m in messages))
        return {f":t{numbers[turn] - 1}": parsed.up_to(turn) for turn in turns}

    def _encode(self, unknown: list[tuple[Scanned, Parsed]]) -> None:
        encodings = self.encoder.encode([conversation for _, conversation in unknown])
        for (result, _), encoded in zip(unknown, encodings, strict=True):
            checked = encoded if isinstance(encoded, RowError) else self._for_the_model(encoded)
            if isinstance(checked, RowError):
                result.outcome = _refused(checked)
                continue
            ids, mask = checked.input_ids.astype(">i4").tobytes(), checked.loss_mask.tobytes()
            result.tokens = ids, mask, (prompt := checked.image_prompt)
            result.outcome = ScanResult(
                token_hash=token_hash(ids, mask, prompt.images if prompt else ()),
                num_tokens=len(mask),
                num_trained=len(mask) - mask.count(0),
                notes=",".join(dict.fromkeys(checked.notes)) or None,
            )

    def _recheck(self, row: int, chat: Parsed, then: ScanResult) -> None:
        self._encode([(scanned := Scanned(row), chat)])
        now = scanned.outcome
        # An earlier release ended some templates' answers elsewhere.
        is_other_mask = now.num_tokens == then.num_tokens and now.num_trained != then.num_trained
        if now.token_hash != then.token_hash and not is_other_mask:
            raise UsageError(
                f"the tokenizer has changed since the dump was planned, and gives row {row} "
                "other tokens: restore it, or use another --output-dir"
            )

    def _for_the_model(self, encoded: EncodedChat) -> EncodedChat | RowError:
        """An engine would crash on these rows, or give states that mean nothing."""
        ids, facts = encoded.input_ids, self.facts
        if (highest := ids.max()) >= facts.vocab_size:
            return unsupported(
                f"token id {highest} is outside the model's vocabulary of {facts.vocab_size}; "
                "tokenize with this model's tokenizer"
            )
        if facts.takes_images and not encoded.image_prompt and facts.image_token in ids:
            return bad_image(
                "it has the model's image token and no image; give the row as turns, with an "
                "image for each placeholder"
            )
        if facts.max_positions and len(ids) > facts.max_positions:
            return RowError(
                "too_long",
                f"{len(ids)} tokens, over the model's {facts.max_positions} positions; "
                "use --on-too-long truncate",
            )
        return encoded


def _refused(error: RowError) -> ScanResult:
    detail = error.detail.encode(errors="backslashreplace").decode()
    return ScanResult(reason=error.reason, detail=detail)


def _content_id(conversation: Parsed, row_hash: bytes) -> str:
    """Unlike the row's hash, it ignores the order of keys in tools and their arguments."""
    digest = _row_hash(None, conversation, any_order=True) if _has_tools(conversation) else row_hash
    return content_id(digest)


def _has_tools(conversation: Parsed) -> bool:
    return isinstance(conversation, Chat) and bool(
        conversation.tools or any("tool_calls" in turn for turn in conversation.messages)
    )


def _as_bytes(source: ImageSource) -> bytes:
    """A draw goes by what a row says of its images, and opens none."""
    return source if isinstance(source, bytes) else source.encode(errors="surrogatepass")


def _row_hash(own_id: str | None, conversation: Parsed, *, any_order: bool = False) -> bytes:
    """Ignores how the row was saved, except the order of tools' keys, which templates print."""
    if isinstance(conversation, Chat):
        content: list[object] = [own_id, conversation.messages, conversation.tools]
        content += [conversation.settings] if conversation.settings else []
        content += [image.hash for image in conversation.images]
        content += map(xxhash.xxh3_128_hexdigest, map(_as_bytes, conversation.image_sources))
        sort_keys = any_order or not _has_tools(conversation)
        return content_hash(content, sort_keys=sort_keys)
    if isinstance(conversation, Text):
        return content_hash([own_id, conversation.text])
    ids, mask = conversation.input_ids, conversation.loss_mask
    head = json.dumps([own_id, len(ids)]).encode()
    tail = b"" if mask is None else mask.tobytes()
    return xxhash.xxh3_128_digest(head + ids.astype("<i4").tobytes() + tail)
