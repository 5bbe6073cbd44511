"""Conversations to token ids and loss masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hsdump.core.options import ModelOptions
from hsdump.inputs.conversation import Chat, RowError, Tokens
from hsdump.tokens.loading import added_tokens
from hsdump.tokens.masker import Masker
from hsdump.tokens.options import TokenOptions
from hsdump.tokens.renderer import Renderer
from hsdump.tokens.template import Template
from hsdump.tokens.tokenized import Tokenized

MIN_TOKENS = 11


@dataclass(frozen=True)
class Encoded:
    input_ids: np.ndarray  # int32 [T]
    loss_mask: np.ndarray  # uint8 [T], unshifted: entry i is about token i
    notes: tuple[str, ...] = ()  # keys of NOTES


class Encoder(Renderer):
    def __init__(self, model: ModelOptions, options: TokenOptions) -> None:
        super().__init__(model, options)
        self._options = options
        self._maskers: dict[Template, Masker] = {}

    def encode(self, conversations: Sequence[Chat | Tokens]) -> list[Encoded | RowError]:
        """A result for each conversation, in order. A fault of the settings is a UsageError."""
        results: dict[int, Encoded | RowError] = {}
        chats: list[tuple[int, Chat, str]] = []
        for index, each in enumerate(conversations):
            try:
                if isinstance(each, Tokens):
                    results[index] = self._given(each)
                else:
                    text = self.template_for(each).render(each.messages, each.tools)
                    chats.append((index, each, text))
            except RowError as error:
                results[index] = error
        texts = [text for _, _, text in chats]
        tokenized = self.text_tokenizer(texts, self._options.max_seq_len) if texts else []
        for (index, chat, text), tokens in zip(chats, tokenized, strict=True):
            try:
                results[index] = self._masked(chat, text, tokens)
            except RowError as error:
                results[index] = error
        return [results[index] for index in range(len(conversations))]

    def _masker_for(self, chat: Chat) -> Masker:
        if (template := self.template_for(chat)) not in self._maskers:
            self._maskers[template] = Masker(
                template, added_tokens(self.tokenizer), self._options.train_on
            )
        return self._maskers[template]

    def _given(self, tokens: Tokens) -> Encoded:
        mask = tokens.loss_mask
        if self._options.train_on == "all":
            mask = np.ones(len(tokens.input_ids), np.uint8)
        elif mask is None:
            raise RowError(
                "no_mask",
                "input_ids come with no loss_mask; add one, name its column with "
                "--loss-mask-column, or use --train-on all",
            )
        elif not mask.any():
            raise RowError("no_assistant", "the loss_mask is all zeros; mend or remove the row")
        elif self._options.train_on == "last":
            last_start = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0) == 1)[-1]
            mask = mask * (np.arange(len(mask)) >= last_start)
        self._check_length(len(tokens.input_ids))
        return self._fitted(tokens.input_ids, mask, [])

    def _masked(self, chat: Chat, text: str, tokens: Tokenized) -> Encoded:
        ids = self.text_tokenizer.with_one_bos(tokens.ids)
        self._check_length(len(ids), is_exact=tokens.is_whole)
        spans, notes = self._masker_for(chat).spans(chat, text)
        mask = np.full(len(ids), self._options.train_on == "all", np.uint8)
        shift = len(ids) - len(tokens.ids)
        for start, end in spans:
            first, stop = tokens.covering(start, end)
            mask[max(first + shift, 0) : max(stop + shift, 0)] = 1
        return self._fitted(np.array(ids, np.int32), mask, notes)

    def _check_length(self, count: int, *, is_exact: bool = True) -> None:
        limit = self._options.max_seq_len
        if count < MIN_TOKENS:
            raise RowError("too_short", f"{count} tokens; the least is {MIN_TOKENS}")
        if count > limit and self._options.on_too_long == "skip":
            raise RowError(
                "too_long",
                f"{'' if is_exact else 'at least '}{count} tokens, over the limit of {limit}; "
                "raise --max-seq-len, or use --on-too-long truncate",
            )

    def _fitted(self, ids: np.ndarray, mask: np.ndarray, notes: list[str]) -> Encoded:
        limit = self._options.max_seq_len
        if len(ids) <= limit:
            return Encoded(ids, mask, tuple(notes))
        if not mask[:limit].any():
            raise RowError(
                "too_long", f"nothing to train in the first {limit} tokens; raise --max-seq-len"
            )
        return Encoded(ids[:limit].copy(), mask[:limit].copy(), (*notes, "truncated"))
