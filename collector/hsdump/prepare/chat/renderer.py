"""A model's tokenizer and chat templates, each loaded when it is first needed."""

import datetime
import json
import re
from functools import cached_property, lru_cache
from typing import Any

import xxhash

from hsdump.common.errors import UsageError
from hsdump.common.options import ModelOptions
from hsdump.prepare.chat.fitting import fit_results
from hsdump.prepare.chat.loading import load_tokenizer, read_template_file
from hsdump.prepare.chat.options import TemplateOptions
from hsdump.prepare.chat.python_chats import Encode, PythonTemplate, find_encoder
from hsdump.prepare.chat.template import MAX_CACHED_TEMPLATES, Template
from hsdump.prepare.chat.tokenized import TextTokenizer
from hsdump.prepare.rows.conversation import Chat, RowError

_SAMPLE_TEXT = (
    "She'd paid $1,234,567.89 on 2024-03-09.\n\n\tdef f(x):  # Naïve CAFÉ, 你好, мир, 🙂!"
)
_ATTRIBUTE_OR_STRING = re.compile(r"""[.'"](\w+)""")


class Renderer:
    """Renders and tokenizes chats. Dumping and generating share it, so their tokens agree."""

    def __init__(self, model: ModelOptions, options: TemplateOptions) -> None:
        self.model = model
        self._template_file, self._kwargs = options.chat_template, options.chat_template_kwargs
        self._date = options.template_date or datetime.date.today()
        self._template = lru_cache(maxsize=MAX_CACHED_TEMPLATES)(self._make_template)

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
        """A hash of the tokenizer's behaviour. Its files differ between library versions."""
        if not self.has_tokenizer:
            return None
        tokenizer = self.tokenizer
        vocabulary = sorted((number, token) for token, number in tokenizer.get_vocab().items())
        facts = [
            vocabulary,
            tokenizer.bos_token,
            tokenizer.eos_token,
            self.ids_of_prompt(_SAMPLE_TEXT),
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    @property
    def uses_date(self) -> bool:
        return any("strftime_now" in source for source in self._sources.values())

    @cached_property
    def native_names(self) -> frozenset[str]:
        """The words in the templates that may be names of fields or roles that they read."""
        return frozenset(_ATTRIBUTE_OR_STRING.findall("\n".join(self._sources.values())))

    def template_for(self, chat: Chat) -> Template:
        """Return the template for a chat. Raises RowError if the row's own settings break it."""
        name = self._template_name(chat)
        template = self._template(name, "{}")
        settings = {key: value for key, value in chat.settings.items() if template.reads(key)}
        if not settings:
            return template
        try:
            return self._template(name, json.dumps(settings))
        except UsageError as error:
            raise RowError("template_error", f"with the row's own settings, {error}") from None

    def prompt_text(self, chat: Chat) -> str:
        """Render a chat with the generation prompt. Raises RowError if the template refuses it."""
        template = self.template_for(chat)
        messages, _ = fit_results(template, chat.messages)  # its answers are left as written
        return template.render(messages, chat.tools, prompt=True)

    def ids_of_prompt(self, text: str) -> list[int]:
        return self.text_tokenizer.with_one_bos(self.ids_of(text))

    def ids_of(self, text: str) -> list[int]:
        return self.text_tokenizer.whole(text).ids

    def _template_name(self, chat: Chat) -> str:
        return "tool_use" if chat.tools and "tool_use" in self._sources else "default"

    def _make_template(self, name: str, settings: str) -> Template:
        return self._new_template(name, self._kwargs | json.loads(settings))

    def _new_template(self, name: str, kwargs: dict[str, Any]) -> Template:
        tokenizer = self.tokenizer
        if name in self._sources:
            return Template(tokenizer, self._sources[name], kwargs, self._date)
        if self._python_encoder:
            return PythonTemplate(tokenizer, self._python_encoder, kwargs, self._date)
        raise UsageError(
            f"{self.model.model} has no chat template; give one with --chat-template FILE"
        )

    @cached_property
    def _python_encoder(self) -> Encode | None:
        return find_encoder(self.model, self.tokenizer)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.model, for_jinja=bool(self._template_file))

    @cached_property
    def _sources(self) -> dict[str, str]:
        """The templates' Jinja, by name. Some models have a second one for chats with tools."""
        if self._template_file:
            return {"default": read_template_file(self._template_file)}
        source = getattr(self._tokenizer, "chat_template", None) or {}
        return {"default": source} if isinstance(source, str) else source
