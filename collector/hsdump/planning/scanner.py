"""The part of planning that looks at one row alone, and so can run on every core."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import xxhash

from hsdump.core.errors import UsageError
from hsdump.core.model_facts import ModelFacts
from hsdump.inputs.column_use import columns_found
from hsdump.inputs.conversation import Chat, RowError, Tokens, unsupported
from hsdump.inputs.ids import content_hash, content_id
from hsdump.inputs.options import InputOptions
from hsdump.inputs.records import Record
from hsdump.inputs.rows import parse_row, row_id
from hsdump.planning.known_rows import KnownRows, Outcome
from hsdump.tokens.encoder import Encoded, Encoder


@dataclass(slots=True)
class Scanned:
    id: str | None = None  # the row's own
    row_hash: bytes | None = None  # of the id and the parsed conversation; None if it has none
    content_id: str | None = None  # for a conversation that has no id of its own
    outcome: Outcome = field(default_factory=Outcome)
    tokens: tuple[bytes, bytes] | None = None  # big-endian ids and the mask; None if it was known
    columns: Sequence[str] = ()  # the column flags that it has a value for


@dataclass(frozen=True)
class Scanner:
    options: InputOptions
    encoder: Encoder
    facts: ModelFacts
    known: KnownRows | None = None
    rechecks: bool = False  # tokenize one known chat a batch again, to notice another tokenizer

    def __call__(self, records: Sequence[Record]) -> list[Scanned]:
        results = [Scanned() for _ in records]
        unknown: list[tuple[Scanned, Chat | Tokens]] = []
        named, may_recheck = self.options.named_columns, self.rechecks
        for record, result in zip(records, results, strict=True):
            try:
                data = record.load()
                result.columns = columns_found(data, named)
                result.id = row_id(data, self.options)
                conversation = parse_row(data, self.options)
            except RowError as error:
                result.outcome = _refused(error)
                continue
            result.row_hash = _row_hash(result.id, conversation)
            if result.id is None:
                result.content_id = _content_id(conversation, result.row_hash)
            if self.known and (outcome := self.known.get(result.row_hash)):
                result.outcome = outcome
                if may_recheck and outcome.token_hash and isinstance(conversation, Chat):
                    may_recheck = False
                    self._recheck(record, outcome)
            else:
                unknown.append((result, conversation))
        encodings = self.encoder.encode([conversation for _, conversation in unknown])
        for (result, _), encoded in zip(unknown, encodings, strict=True):
            checked = encoded if isinstance(encoded, RowError) else self._for_the_model(encoded)
            if isinstance(checked, RowError):
                result.outcome = _refused(checked)
                continue
            ids, mask = checked.input_ids.astype(">i4").tobytes(), checked.loss_mask.tobytes()
            result.tokens = ids, mask
            result.outcome = Outcome(
                token_hash=xxhash.xxh3_128_digest(ids + mask),
                num_tokens=len(mask),
                num_trained=len(mask) - mask.count(0),
                notes=",".join(dict.fromkeys(checked.notes)) or None,
            )
        return results

    def _recheck(self, record: Record, known: Outcome) -> None:
        (now,) = Scanner(self.options, self.encoder, self.facts)([record])
        if now.outcome.token_hash != known.token_hash:
            raise UsageError(
                f"the tokenizer has changed since the dump was planned, and gives row {record.row} "
                "other tokens: restore it, or use another --output-dir"
            )

    def _for_the_model(self, encoded: Encoded) -> Encoded | RowError:
        """An engine would crash on these rows, or give states that mean nothing."""
        ids, facts = encoded.input_ids, self.facts
        if (highest := ids.max()) >= facts.vocab_size:
            return unsupported(
                f"token id {highest} is outside the model's vocabulary of {facts.vocab_size}; "
                "tokenize with this model's tokenizer"
            )
        if facts.max_positions and len(ids) > facts.max_positions:
            return RowError(
                "too_long",
                f"{len(ids)} tokens, over the model's {facts.max_positions} positions; "
                "use --on-too-long truncate",
            )
        return encoded


def _refused(error: RowError) -> Outcome:
    detail = error.detail.encode(errors="backslashreplace").decode()
    return Outcome(reason=error.reason, detail=detail)


def _content_id(conversation: Chat | Tokens, row_hash: bytes) -> str:
    """Unlike the row's hash, it ignores the order of keys in tools and their arguments."""
    digest = _row_hash(None, conversation, any_order=True) if _has_tools(conversation) else row_hash
    return content_id(digest)


def _has_tools(conversation: Chat | Tokens) -> bool:
    return isinstance(conversation, Chat) and bool(
        conversation.tools or any("tool_calls" in turn for turn in conversation.messages)
    )


def _row_hash(own_id: str | None, conversation: Chat | Tokens, *, any_order: bool = False) -> bytes:
    """Ignores how the row was saved, except the order of tools' keys, which templates print."""
    if isinstance(conversation, Chat):
        content = [own_id, conversation.messages, conversation.tools]
        sort_keys = any_order or not _has_tools(conversation)
        return content_hash(content, sort_keys=sort_keys)
    ids, mask = conversation.input_ids, conversation.loss_mask
    head = json.dumps([own_id, len(ids)]).encode()
    tail = b"" if mask is None else mask.tobytes()
    return xxhash.xxh3_128_digest(head + ids.astype("<i4").tobytes() + tail)
