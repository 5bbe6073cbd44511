"""Conversations to token ids and loss masks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from hsdump.common.options import ModelOptions
from hsdump.prepare.chat.fitting import fit
from hsdump.prepare.chat.loading import added_tokens
from hsdump.prepare.chat.masker import Masker
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.chat.renderer import Renderer
from hsdump.prepare.chat.spans import Span
from hsdump.prepare.chat.template import MOST_TEMPLATES, Template
from hsdump.prepare.chat.tokenized import Tokenized
from hsdump.prepare.rows.conversation import Chat, Parsed, RowError, Text, Tokens
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.notes import TRUNCATED, unused_note
from hsdump.store.states.conversation import ImagePrompt

MIN_TOKENS = 11


@dataclass(frozen=True)
class EncodedChat:
    input_ids: np.ndarray  # int32 [T]
    loss_mask: np.ndarray  # uint8 [T], unshifted: entry i is about token i
    notes: tuple[str, ...] = ()  # see dump/notes.py
    image_prompt: ImagePrompt | None = None


@dataclass(frozen=True)
class Rendered:
    text: str
    notes: list[str]
    chat: Chat | None = None  # None for plain text


class Encoder(Renderer):
    def __init__(self, model: ModelOptions, options: TokenOptions) -> None:
        super().__init__(model, options)
        self.options = options
        self._masker = lru_cache(maxsize=MOST_TEMPLATES)(self._make_masker)

    @cached_property
    def image_setup(self) -> ImageSetup | None:
        """None unless the model takes images."""
        return None

    def encode(self, conversations: Sequence[Parsed]) -> list[EncodedChat | RowError]:
        """A result for each conversation, in order. A fault of the settings is a UsageError."""
        results: dict[int, EncodedChat | RowError] = {}
        rendered: dict[int, Rendered] = {}
        for index, each in enumerate(conversations):
            try:
                if isinstance(each, Tokens):
                    results[index] = self._given(each)
                else:
                    rendered[index] = self._render(each)
            except RowError as error:
                results[index] = error
        texts = [each.text for each in rendered.values()]
        tokenized = self.text_tokenizer(texts, self.options.max_seq_len) if texts else []
        for index, tokens in zip(rendered, tokenized, strict=True):
            try:
                results[index] = self._masked(rendered[index], tokens)
            except RowError as error:
                results[index] = error
        return [results[index] for index in range(len(conversations))]

    def _render(self, given: Chat | Text) -> Rendered:
        unused = list(map(unused_note, given.unused))
        if isinstance(given, Text):
            return Rendered(given.text, unused)
        template = self.template_for(given)
        ignored = (name for name in given.settings if not template.reads(name))
        unused += (unused_note(f"chat_template_kwargs.{name}") for name in ignored)
        chat, notes = fit(template, given)
        return Rendered(template.render(chat.messages, chat.tools), unused + notes, chat)

    def _make_masker(self, template: Template) -> Masker:
        return Masker(template, added_tokens(self.tokenizer), self.options)

    def _given(self, tokens: Tokens) -> EncodedChat:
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
        return self._fitted(tokens.input_ids, mask, list(map(unused_note, tokens.unused)))

    def _masked(self, rendered: Rendered, tokens: Tokenized) -> EncodedChat:
        ids = self._ids(tokens)
        self._check_length(len(ids), is_exact=tokens.is_whole)
        chat, spans, notes = rendered.chat, list[Span](), list[str]()
        if chat:
            spans, notes = self._masker(self.template_for(chat)).spans(chat, rendered.text)
        mask = self._mask(tokens, ids, spans) if chat else np.ones(len(ids), np.uint8)
        return self._fitted(ids, mask, rendered.notes + notes)

    def _mask(
        self,
        tokens: Tokenized,
        ids: np.ndarray,
        trained: Iterable[Span],
        never: Iterable[Span] = (),
    ) -> np.ndarray:
        mask = np.full(len(ids), self.options.train_on == "all", np.uint8)
        for value, spans in (1, trained), (0, never):
            for span in spans:
                mask[token_range(tokens, ids, span)] = value
        return mask

    def _ids(self, tokens: Tokenized) -> np.ndarray:
        return np.array(self.text_tokenizer.with_one_bos(tokens.ids), np.int32)

    def _check_length(self, count: int, *, is_exact: bool = True) -> None:
        limit = self.options.max_seq_len
        if count < MIN_TOKENS:
            raise RowError("too_short", f"{count} tokens; the least is {MIN_TOKENS}")
        if count > limit and self.options.on_too_long == "skip":
            raise RowError(
                "too_long",
                f"{'' if is_exact else 'at least '}{count} tokens, over the limit of {limit}; "
                "raise --max-seq-len, or use --on-too-long truncate",
            )

    def _fitted(self, ids: np.ndarray, mask: np.ndarray, notes: list[str]) -> EncodedChat:
        limit = self.options.max_seq_len
        if len(ids) <= limit:
            return EncodedChat(ids, mask, tuple(notes))
        if not mask[:limit].any():
            raise RowError(
                "too_long", f"nothing to train in the first {limit} tokens; raise --max-seq-len"
            )
        return EncodedChat(ids[:limit].copy(), mask[:limit].copy(), (*notes, TRUNCATED))


def token_range(tokens: Tokenized, ids: np.ndarray, span: Span) -> slice:
    """Those of `ids` that overlap these characters. `tokens` may differ from them by a BOS."""
    shift = len(ids) - len(tokens.ids)
    first, stop = tokens.covering(*span)
    return slice(max(first + shift, 0), max(stop + shift, 0))
