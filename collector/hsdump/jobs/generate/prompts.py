"""Turning chats into prompt tokens, and sampled tokens back into text."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from hsdump.common.errors import UsageError
from hsdump.common.options import ModelOptions
from hsdump.engines.vllm.client import RefusedError
from hsdump.jobs.generate.endpoint import Endpoint
from hsdump.prepare.chat.loading import read_template_file
from hsdump.prepare.chat.options import TemplateOptions
from hsdump.prepare.chat.renderer import Renderer
from hsdump.prepare.chat.template import PROBE_USER
from hsdump.prepare.rows.conversation import Chat

THINK, END_THINK = "<think>", "</think>"
# gpt-oss writes channels in place of tags.
_ANALYSIS, _FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
_PROBE_TEXT = "Is this the server's tokenizer? Yes: 12345, naïve, 你好."


@dataclass(frozen=True)
class ReplyParts:
    chain: str
    answer: str
    closed: bool = True  # False only if a chain of thought began and never ended


def split_chain(prompt: str, reply: str) -> ReplyParts:
    """Split a reply into its chain of thought and its answer. The prompt may open the chain."""
    if reply.startswith((_ANALYSIS, _FINAL)):
        chain, final, answer = reply.removeprefix(_ANALYSIS).partition(_FINAL)
        return ReplyParts(re.sub(r"<\|end\|>.*", "", chain, flags=re.S), answer, bool(final))
    if not (prompt.rstrip().endswith(THINK) or reply.lstrip().startswith(THINK)):
        return ReplyParts("", reply)
    chain, end, answer = reply.lstrip().removeprefix(THINK).partition(END_THINK)
    return ReplyParts(chain.strip("\n"), answer.lstrip("\n"), bool(end))


def prompt_settings(options: TemplateOptions) -> dict[str, Any]:
    """Return the template settings that must not change when a job resumes."""
    path = options.chat_template
    return {
        "chat_template": path and xxhash.xxh3_64_hexdigest(read_template_file(path).encode()),
        "chat_template_kwargs": options.chat_template_kwargs,
    }


class Prompter(Renderer):
    """The dump's renderer, with thinking switched on or off."""

    def __init__(self, model: ModelOptions, options: TemplateOptions, *, thinking: bool) -> None:
        given = options.chat_template_kwargs
        switch = given.get("enable_thinking", given.get("thinking", thinking))
        kwargs = {"enable_thinking": switch, "thinking": switch} | given
        super().__init__(model, options.model_copy(update={"chat_template_kwargs": kwargs}))
        self._token_texts: dict[int, str] = {}

    def load(self) -> None:
        """Load the tokenizer and compile the template, where the model has them."""
        if self.has_tokenizer and self.template_hash:
            self.ids_of_prompt(self.prompt_text(Chat([PROBE_USER])))

    def hashes(self) -> dict[str, str | None]:
        if not self.has_tokenizer:
            return {}
        return {"tokenizer": self.tokenizer_hash, "chat template": self.template_hash}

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
        from transformers import GenerationConfig

        try:
            config = GenerationConfig.from_pretrained(
                self.model.model, revision=self.model.revision
            )
            more: Any = config.eos_token_id
        except (OSError, ValueError):
            more = None
        ids = [self.tokenizer.eos_token_id, *(more if isinstance(more, list) else [more])]
        return frozenset(token for token in ids if token is not None)
