"""Conversations to token ids and loss masks."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from hsdump.errors import UsageError
from hsdump.inputs.conversation import Chat, RowError, Tokens
from hsdump.options import ModelOptions
from hsdump.tokens.loading import load_tokenizer, read_template_file
from hsdump.tokens.masker import Masker
from hsdump.tokens.options import TokenOptions
from hsdump.tokens.spans import DROPPED
from hsdump.tokens.template import Template
from hsdump.tokens.tokenized import TextTokenizer, Tokenized

MIN_TOKENS = 11

NOTES = DROPPED | {"truncated": "cut to --max-seq-len"}


@dataclass(frozen=True)
class Encoded:
    input_ids: np.ndarray  # int32 [T]
    loss_mask: np.ndarray  # uint8 [T], unshifted: entry i is about token i
    notes: tuple[str, ...] = ()  # keys of NOTES


class Encoder:
    """Loads the tokenizer only when a chat, or a question about the template, needs it."""

    def __init__(self, model: ModelOptions, options: TokenOptions) -> None:
        self._model = model
        self._options = options
        self._date = options.template_date or datetime.date.today()
        self._templates: dict[str, tuple[Template, Masker]] = {}

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise UsageError(
                f"{self._model.model} has no tokenizer files, so not even --chat-template can turn "
                "text into tokens; add them, or give rows with input_ids and loss_mask"
            )
        return self._tokenizer

    @property
    def template_hash(self) -> str | None:
        if not self._sources:
            return None
        return xxhash.xxh3_128_hexdigest(json.dumps(self._sources, sort_keys=True).encode())

    @property
    def uses_date(self) -> bool:
        return any("strftime_now" in source for source in self._sources.values())

    def encode(self, conversations: Sequence[Chat | Tokens]) -> list[Encoded | RowError]:
        """A result for each conversation, in order. A fault of the settings is a UsageError."""
        results: dict[int, Encoded | RowError] = {}
        chats: list[tuple[int, Chat, str]] = []
        for index, each in enumerate(conversations):
            try:
                if isinstance(each, Tokens):
                    results[index] = self._given(each)
                else:
                    template, _ = self._template_for(each)
                    chats.append((index, each, template.render(each.messages, each.tools)))
            except RowError as error:
                results[index] = error
        texts = [text for _, _, text in chats]
        tokenized = self._text_tokenizer(texts, self._options.max_seq_len) if texts else []
        for (index, chat, text), tokens in zip(chats, tokenized, strict=True):
            try:
                results[index] = self._masked(chat, text, tokens)
            except RowError as error:
                results[index] = error
        return [results[index] for index in range(len(conversations))]

    def prompt_ids(self, chat: Chat) -> list[int]:
        """The chat and the generation prompt. Raises RowError if the template refuses it."""
        template, _ = self._template_for(chat)
        text = template.render(chat.messages, chat.tools, prompt=True)
        return self._text_tokenizer.with_one_bos(self._text_tokenizer.whole(text).ids)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._model)

    @cached_property
    def _text_tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer)

    @cached_property
    def _sources(self) -> dict[str, str]:
        """Templates by name. Some models have a second one for chats with tools."""
        if self._options.chat_template:
            return {"default": read_template_file(self._options.chat_template)}
        source = getattr(self._tokenizer, "chat_template", None) or {}
        return {"default": source} if isinstance(source, str) else source

    def _template_for(self, chat: Chat) -> tuple[Template, Masker]:
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        if name not in self._templates:
            tokenizer = self.tokenizer
            if name not in self._sources:
                raise UsageError(
                    f"{self._model.model} has no chat template; give one with --chat-template FILE"
                )
            kwargs = self._options.chat_template_kwargs
            template = Template(tokenizer, self._sources[name], kwargs, self._date)
            added_tokens = tokenizer.get_added_vocab()
            self._templates[name] = template, Masker(template, added_tokens, self._options.train_on)
        return self._templates[name]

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
        ids = self._text_tokenizer.with_one_bos(tokens.ids)
        self._check_length(len(ids), is_exact=tokens.is_whole)
        _, masker = self._template_for(chat)
        spans, notes = masker.spans(chat, text)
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
