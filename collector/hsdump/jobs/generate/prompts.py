"""Turning chats into prompt tokens, and sampled tokens back into text."""

import contextlib
import datetime
import json
import os
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import model_load_error
from hsdump.common.options import ModelOptions, given_values
from hsdump.common.outages import is_folder
from hsdump.engines.vllm.client import RefusedError
from hsdump.engines.vllm.flags import flag_object, flag_value
from hsdump.jobs.generate.endpoint import Endpoint
from hsdump.jobs.generate.reasoning import ChainMarkers
from hsdump.prepare.chat.loading import read_template_file
from hsdump.prepare.chat.options import TemplateOptions, TokenOptions
from hsdump.prepare.chat.template import PROBE_USER
from hsdump.prepare.images.encoder import ImageEncoder
from hsdump.prepare.rows.conversation import Chat, LoadedImage, RowError
from hsdump.store.replies.records import DATE, ReplyRecord

_PROBE_TEXT = "Is this the server's tokenizer? Yes: 12345, naïve, 你好."
_THINKING = {"enable_thinking": True, "thinking": True}


class Prompter(ImageEncoder):
    """The dump's renderer, with thinking switched on, off, or left to the template."""

    def __init__(
        self,
        model: ModelOptions,
        options: TemplateOptions,
        record: ReplyRecord | None = None,
        *,
        thinking: bool | None,
    ) -> None:
        """A job that has begun keeps the date in its `record`, unless the options give one."""
        given = options.chat_template_kwargs
        switch = given.get("enable_thinking", given.get("thinking", thinking))
        own = {
            "chat_template_kwargs": ({} if switch is None else dict.fromkeys(_THINKING, switch))
            | given,
            "template_date": options.template_date
            or (record and record.facts.get(DATE))
            or datetime.date.today(),
        }
        values = {name: v for name, v in given_values(options).items() if v is not None} | own
        super().__init__(model, TokenOptions.pick(values), image_token=-1)  # it encodes no row
        self._given_kwargs, self._token_texts = given, dict[int, str]()

    def load(self) -> None:
        """Load the tokenizer and compile the template, where the model has them."""
        if self.has_tokenizer and self.template_hash:
            self.ids_of_prompt(self.prompt_text(Chat([PROBE_USER])))

    def record(self, settings: dict[str, Any]) -> ReplyRecord:
        """Return a record of these settings, and of all that decides the prompts' tokens."""
        path, facts = self.options.chat_template, {}
        own = {
            "chat_template": path and xxhash.xxh3_64_hexdigest(read_template_file(path).encode()),
            "chat_template_kwargs": self._given_kwargs,
        }
        if self.has_tokenizer:
            facts = {"tokenizer": self.tokenizer_hash, "chat template": self.template_hash}
            facts[DATE] = str(self.options.template_date) if self.uses_date else None
        return ReplyRecord(settings=settings | own, facts=facts)

    @cached_property
    def markers(self) -> ChainMarkers:
        try:
            return ChainMarkers.of(self.template_for(Chat([PROBE_USER], settings=_THINKING)))
        except (UsageError, RowError):  # rows of tokens need no template
            return ChainMarkers()

    async def check(self, endpoint: Endpoint) -> None:
        """Refuse a server with another tokenizer, which would silently answer nonsense."""
        if not self.has_tokenizer:
            return
        client = endpoint.client
        try:
            body = {"model": endpoint.name, "prompt": _PROBE_TEXT, "add_special_tokens": False}
            reply = await client.post("/tokenize", body)
        except RefusedError:
            return  # as behind a proxy that passes only /v1
        if isinstance(reply, dict) and reply.get("tokens") != self.ids_of(_PROBE_TEXT):
            raise UsageError(
                f"{client.name} has another tokenizer than {self.model.model}: check --model"
            )

    def added_by_images(self, images: Sequence[LoadedImage]) -> int:
        """Return how many tokens a prompt gains as the server expands its images' placeholders."""
        return sum(len(self.ids_of(self._processor.expand(i.size).text)) - 1 for i in images)

    def text_of(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def token_text(self, token: int) -> str:
        """Return one token's text, which is empty for a special token."""
        if token not in self._token_texts:
            self._token_texts[token] = self.tokenizer.decode(
                [token], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        return self._token_texts[token]

    def continuation(self, sampled: list[int], prompt: list[int]) -> list[int] | None:
        """Return what `prompt` adds to `sampled`, or None if the template rewrote that text.

        The model may have spelled its reply in other tokens than the tokenizer would choose.
        """
        if prompt[: len(sampled)] == sampled:
            return prompt[len(sampled) :]
        text = self.text_of(sampled)
        if not self.text_of(prompt).startswith(text):
            return None
        first = bisect_left(
            range(len(prompt)), len(text), key=lambda end: len(self.text_of(prompt[:end]))
        )
        for end in range(first + 3, first - 1, -1):  # the last character may take four tokens
            if self.text_of(prompt[:end]) == text:
                return prompt[end:]
        return None

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens at which vLLM ends a reply."""
        more = generation_config(self.model).get("eos_token_id")
        own = self.tokenizer.eos_token_id if self.has_tokenizer else None
        ids = [own, *(more if isinstance(more, list) else [more])]
        return frozenset(token for token in ids if token is not None)

    @cached_property
    def takes_images(self) -> bool:
        return "vision_config" in (_model_file(self.model, "config.json") or {})


def generation_config(model: ModelOptions, flags: Sequence[str] = ()) -> dict[str, Any]:
    """Return the sampling defaults and the stop tokens of a vLLM server with these flags."""
    source = flag_value(flags, "--generation-config") or "auto"
    owner = model if source == "auto" else ModelOptions(model=source)
    values = {} if source == "vllm" else _model_file(owner, "generation_config.json")
    if values is None:
        config = _model_file(owner, "config.json") or {}
        values = config.get("text_config", {}) | {k: v for k, v in config.items() if v is not None}
    return values | flag_object(flags, "--override-generation-config")


def _model_file(model: ModelOptions, name: str) -> dict[str, Any] | None:
    """Read a model's JSON file. None means that it has none, and never that the hub is down."""
    path: str | None = os.path.join(model.model, name)
    try:
        if not is_folder(model.model):
            from transformers.utils import cached_file

            missing = {"_raise_exceptions_for_missing_entries": False}
            path = cached_file(model.model, name, revision=model.revision, **missing)
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads(Path(path).read_bytes())) if path else None
    except (OSError, ValueError, TypeError) as error:
        raise model_load_error(model.model, error, f"Check --model, and its {name}") from None
    return None
