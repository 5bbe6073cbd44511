"""Turning parsed rows into conversations: token ids and a loss mask."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from hsdump.common.model_facts import UNSTATED_POSITIONS
from hsdump.common.options import ModelOptions
from hsdump.prepare.chat.fitting import fit
from hsdump.prepare.chat.loading import added_tokens
from hsdump.prepare.chat.masker import Masker
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.chat.renderer import Renderer
from hsdump.prepare.chat.served import Rendered, ServedForms
from hsdump.prepare.chat.spans import Span
from hsdump.prepare.chat.template import MAX_CACHED_TEMPLATES, Template
from hsdump.prepare.chat.tokenized import Tokenized
from hsdump.prepare.rows.conversation import Chat, Parsed, RowError, Text, Tokens, trained_turns
from hsdump.prepare.rows.records import MAX_ROW_CHARS
from hsdump.prepare.rows.unused import unused_notes
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.notes import TRUNCATED, UNUSED, field_note
from hsdump.store.states.conversation import UNPLANNED, Conversation

MIN_TOKENS = 11
_MAX_PER_TURN_SIZE = 8 * MAX_ROW_CHARS  # in all the conversations of a row that is split
_TEMPLATE_CHARS_PER_TURN = 64  # an estimate of what a template prints around a turn


class Encoder(Renderer):
    """Tokenizes rows and masks them as `options` say. ImageEncoder extends it to images."""

    def __init__(self, model: ModelOptions, options: TokenOptions, *, as_0_1: bool = False) -> None:
        """With `as_0_1`, --per-turn only cuts chats, as in the release that began some dumps."""
        super().__init__(model, options)
        self.options, self._as_0_1 = options, as_0_1
        self.max_tokens = options.max_seq_len or UNSTATED_POSITIONS
        self.too_long_remedy = "raise --max-seq-len, or use --on-too-long truncate"
        self._masker = lru_cache(maxsize=MAX_CACHED_TEMPLATES)(self._make_masker)
        self._served = ServedForms(self, self._masker)

    @cached_property
    def image_setup(self) -> ImageSetup | None:
        """The image processor's setup, or None if the model takes no images."""
        return None

    def split(self, row: Parsed) -> dict[str, Parsed]:
        """Return what to encode for a row, as --per-turn says, by the suffix of its id.

        Raises RowError.
        """
        per_turn, train_on = self.options.per_turn, self.options.train_on
        if per_turn is False or train_on == "all" or isinstance(row, Text):
            return {"": row}
        if isinstance(row, Tokens):
            is_split = per_turn and train_on != "last" and not self._as_0_1
            return _by_trained_run(row) if is_split else {"": row}
        turns = trained_turns(row.messages)[-1 if train_on == "last" else 0 :]
        if not turns:
            return {"": row}
        if not per_turn:
            whole = self._served.whole(row, turns)
            if whole:
                return {"": whole}
            # The model is never asked for a greeting, and some templates refuse one alone.
            asked = next((at for at, m in enumerate(row.messages) if m["role"] == "user"), 0)
            turns = [turn for turn in turns if turn > asked] or turns
            if len(turns) == 1:
                return {"": row.up_to(turns[0])}
        return _by_turn(row, turns)

    def encode(self, rows: Sequence[Parsed]) -> list[Conversation | RowError]:
        """Return each row's conversation, without an index or id yet, or why it has none.

        A fault of the settings, and not of a row, raises UsageError.
        """
        results: dict[int, Conversation | RowError] = {}
        rendered: dict[int, Rendered] = {}
        for position, row in enumerate(rows):
            try:
                if isinstance(row, Tokens):
                    results[position] = self._from_tokens(row)
                else:
                    rendered[position] = self._render(row)
            except RowError as error:
                results[position] = error
        texts = [each.text for each in rendered.values()]
        tokenized = self.text_tokenizer(texts, self.max_tokens) if texts else []
        for position, tokens in zip(rendered, tokenized, strict=True):
            text, seam = rendered[position].text, rendered[position].seam
            # Past the tokens that were made, the seam is beyond --max-seq-len too.
            if seam and tokens.covering(seam, seam + 1)[0] < len(tokens.ids):
                tokens = self.text_tokenizer.whole(text, seam)
            try:
                results[position] = self._from_text(rendered[position], tokens)
            except RowError as error:
                results[position] = error
        return [results[position] for position in range(len(rows))]

    def _render(self, given: Chat | Text) -> Rendered:
        if isinstance(given, Text):
            return Rendered(given.text, list(given.notes))
        template = self.template_for(given)
        if given.is_one_turn and not self._as_0_1:
            rendered = self._served.last_answer(given)
        else:
            chat, notes = fit(template, given)
            rendered = Rendered(
                chat.text or template.render(chat.messages, chat.tools), notes, chat
            )
        notes = [*given.notes, *rendered.notes]
        for name, value in given.settings.items():
            if not template.reads(name):
                path = f"chat_template_kwargs.{name}"
                notes += unused_notes([(path, value)], rendered.text) or [field_note(UNUSED, path)]
        return replace(rendered, notes=notes)

    def _make_masker(self, template: Template) -> Masker:
        return Masker(template, added_tokens(self.tokenizer), self.options)

    def _from_tokens(self, tokens: Tokens) -> Conversation:
        mask = tokens.loss_mask
        if self.options.train_on == "all":
            mask = np.ones(len(tokens.input_ids), np.uint8)
        elif mask is None:
            raise RowError(
                "no_mask",
                "input_ids come with no loss_mask; add one, name its column with "
                "--loss-mask-column, or use --train-on all",
            )
        elif not mask.any():
            raise RowError("no_assistant", "the loss_mask is all zeros; mend or remove the row")
        elif self.options.train_on == "last":
            last_start = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0) == 1)[-1]
            mask = mask * (np.arange(len(mask)) >= last_start)
        self._check_length(len(tokens.input_ids))
        return self._truncated(tokens.input_ids, mask, list(tokens.notes))

    def _from_text(self, rendered: Rendered, tokens: Tokenized) -> Conversation:
        ids = self._ids(tokens)
        self._check_length(len(ids), is_exact=tokens.is_whole)
        if rendered.chat is None:
            return self._truncated(ids, np.ones(len(ids), np.uint8), rendered.notes)
        spans, notes = self._spans(rendered, rendered.chat)
        return self._truncated(ids, self._mask(tokens, ids, spans), notes)

    def _spans(self, rendered: Rendered, chat: Chat) -> tuple[list[Span], list[str]]:
        """Return the trained spans, and all the notes."""
        if rendered.spans is not None:
            return rendered.spans, rendered.notes
        spans, notes = self._masker(self.template_for(chat)).spans(chat, rendered.text)
        return spans, rendered.notes + notes

    def _mask(
        self,
        tokens: Tokenized,
        ids: np.ndarray,
        trained: Iterable[Span],
        never: Iterable[Span] = (),
    ) -> np.ndarray:
        """Turn spans of characters into a mask over `ids`. `never` wins over `trained`."""
        mask = np.full(len(ids), self.options.train_on == "all", np.uint8)
        for value, spans in (1, trained), (0, never):
            for span in spans:
                mask[token_range(tokens, ids, span)] = value
        return mask

    def _ids(self, tokens: Tokenized) -> np.ndarray:
        return np.array(self.text_tokenizer.with_one_bos(tokens.ids), np.int32)

    def _check_length(self, count: int, *, is_exact: bool = True) -> None:
        limit = self.max_tokens
        if count < MIN_TOKENS:
            raise RowError("too_short", f"{count} tokens; the minimum is {MIN_TOKENS}")
        if count > limit and self.options.on_too_long == "skip":
            raise RowError(
                "too_long",
                f"{'' if is_exact else 'at least '}{count} tokens, over the limit of {limit}; "
                + self.too_long_remedy,
                count,
            )

    def _truncated(self, ids: np.ndarray, mask: np.ndarray, notes: list[str]) -> Conversation:
        """Make a conversation of at most --max-seq-len tokens."""
        limit = self.max_tokens
        if len(ids) > limit:
            if not mask[:limit].any():
                detail = f"nothing to train in the first {limit} tokens; raise --max-seq-len"
                raise RowError("too_long", detail, len(ids))
            ids, mask, notes = ids[:limit].copy(), mask[:limit].copy(), [*notes, TRUNCATED]
        return Conversation(UNPLANNED, "", ids, mask, notes=tuple(notes))


def _by_turn(chat: Chat, turns: list[int]) -> dict[str, Parsed]:
    turn_chars = (len(m["content"]) + _TEMPLATE_CHARS_PER_TURN for m in chat.messages)
    chars_up_to = list(itertools.accumulate(turn_chars))
    _check_split_size(sum(chars_up_to[turn] for turn in turns), "characters")
    answers_up_to = list(itertools.accumulate(m["role"] == "assistant" for m in chat.messages))
    return {f":t{answers_up_to[turn] - 1}": chat.up_to(turn) for turn in turns}


def _by_trained_run(tokens: Tokens) -> dict[str, Parsed]:
    """Split a row of tokens after each run of trained ones, if it has several."""
    mask = np.zeros(0) if tokens.loss_mask is None else tokens.loss_mask
    edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0))
    if len(edges) <= 2:
        return {"": tokens}
    _check_split_size(edges[1::2].sum(), "tokens")
    return {
        f":t{number}": replace(
            tokens,
            input_ids=tokens.input_ids[:end],
            loss_mask=(np.arange(end) >= start).astype(np.uint8),
        )
        for number, (start, end) in enumerate(edges.reshape(-1, 2))
    }


def _check_split_size(size: int, unit: str) -> None:
    if size > _MAX_PER_TURN_SIZE:
        raise RowError(
            "too_large",
            f"a conversation for each answer makes over {_MAX_PER_TURN_SIZE:,} {unit} of it; "
            "shorten the row, or give --no-per-turn",
        )


def token_range(tokens: Tokenized, ids: np.ndarray, span: Span) -> slice:
    """Return the positions in `ids` that overlap a span. `ids` and `tokens` may differ by a BOS."""
    shift = len(ids) - len(tokens.ids)
    first, stop = tokens.covering(*span)
    return slice(max(first + shift, 0), max(stop + shift, 0))
