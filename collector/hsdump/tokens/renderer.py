"""A model's tokenizer and chat templates, each loaded when it is first needed."""

import datetime
import json
from functools import cached_property
from typing import Any

import xxhash

from hsdump.core.errors import UsageError
from hsdump.core.options import ModelOptions
from hsdump.inputs.conversation import Chat
from hsdump.tokens.loading import load_tokenizer, read_template_file
from hsdump.tokens.options import TemplateOptions
from hsdump.tokens.python_chats import PythonTemplate, find_encoder
from hsdump.tokens.template import Template
from hsdump.tokens.tokenized import TextTokenizer

_SAMPLE = "She'd paid $1,234,567.89 on 2024-03-09.\n\n\tdef f(x):  # Naïve CAFÉ, 你好, мир, 🙂!"


class Renderer:
    """What dumping and generating share, so that both turn a chat into the same tokens."""

    def __init__(self, model: ModelOptions, options: TemplateOptions) -> None:
        self.model = model
        self._template_file, self._kwargs = options.chat_template, options.chat_template_kwargs
        self._date = options.template_date or datetime.date.today()
        self._templates: dict[str, Template] = {}

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise UsageError(
                f"{self.model.model} has no tokenizer files, so not even --chat-template can turn "
                "text into tokens; add them, or give rows with input_ids and loss_mask"
            )
        return self._tokenizer

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer)

    @property
    def template_hash(self) -> str | None:
        if not self._sources:
            return None
        return xxhash.xxh3_128_hexdigest(json.dumps(self._sources, sort_keys=True).encode())

    @cached_property
    def tokenizer_hash(self) -> str | None:
        """Of what the tokenizer does, since its files differ between versions of its library."""
        if not self.has_tokenizer:
            return None
        tokenizer = self.tokenizer
        vocabulary = sorted((number, token) for token, number in tokenizer.get_vocab().items())
        facts = [vocabulary, tokenizer.bos_token, tokenizer.eos_token, self.ids_of_prompt(_SAMPLE)]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    @property
    def uses_date(self) -> bool:
        return any("strftime_now" in source for source in self._sources.values())

    def template_for(self, chat: Chat) -> Template:
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        if name not in self._templates:
            tokenizer = self.tokenizer
            if name in self._sources:
                template = Template(tokenizer, self._sources[name], self._kwargs, self._date)
            elif encode := find_encoder(self.model, tokenizer):
                template = PythonTemplate(tokenizer, encode, self._kwargs)
            else:
                raise UsageError(
                    f"{self.model.model} has no chat template; give one with --chat-template FILE"
                )
            self._templates[name] = template
        return self._templates[name]

    def prompt_text(self, chat: Chat) -> str:
        """The chat and the generation prompt. Raises RowError if the template refuses it."""
        return self.template_for(chat).render(chat.messages, chat.tools, prompt=True)

    def ids_of_prompt(self, text: str) -> list[int]:
        return self.text_tokenizer.with_one_bos(self.ids_of(text))

    def ids_of(self, text: str) -> list[int]:
        return self.text_tokenizer.whole(text).ids

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.model, for_jinja=bool(self._template_file))

    @cached_property
    def _sources(self) -> dict[str, str]:
        """Templates by name. Some models have a second one for chats with tools."""
        if self._template_file:
            return {"default": read_template_file(self._template_file)}
        source = getattr(self._tokenizer, "chat_template", None) or {}
        return {"default": source} if isinstance(source, str) else source
