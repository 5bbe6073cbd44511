"""The encoder of a model that takes images. A chat without any is encoded as by any other."""

from functools import cached_property
from typing import Any

import numpy as np

from hsdump.common.options import ModelOptions
from hsdump.prepare.chat.encoder import Encoded, Encoder, Rendered, token_range
from hsdump.prepare.chat.loading import is_mistral_common
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.chat.template import Template
from hsdump.prepare.chat.tokenized import Tokenized
from hsdump.prepare.images.expanding import ExpandedText, cut_prompt
from hsdump.prepare.images.image_template import ImageTemplate
from hsdump.prepare.images.processor import ImageProcessor, NoProcessorError
from hsdump.prepare.rows.conversation import Chat, RowError, unsupported
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.notes import TRUNCATED
from hsdump.store.states.images import ImagePrompt

_FOR_IMAGES = "images"  # the name of a template


class ImageEncoder(Encoder):
    def __init__(self, model: ModelOptions, options: TokenOptions, image_token: int) -> None:
        super().__init__(model, options)
        self._image_token = image_token

    @cached_property
    def image_setup(self) -> ImageSetup:
        return ImageSetup.of(self.model, self.options.mm_processor_kwargs)

    @cached_property
    def _loaded(self) -> ImageProcessor | NoProcessorError:
        try:
            return ImageProcessor(self.model, self.options.mm_processor_kwargs)
        except NoProcessorError as error:
            return error

    @property
    def _processor(self) -> ImageProcessor:
        if isinstance(self._loaded, NoProcessorError):  # the rows of text can still be dumped
            raise unsupported(f"{self._loaded}; remove the row")
        return self._loaded

    @cached_property
    def _image_source(self) -> str | None:
        """As in vLLM, the processor's template comes before the tokenizer's."""
        has_own = not self._template_file and isinstance(self._loaded, ImageProcessor)
        own = self._processor.chat_template if has_own else None
        return (own.get("default") if isinstance(own, dict) else own) or self._sources.get(
            "default"
        )

    def _template_name(self, chat: Chat) -> str:
        return _FOR_IMAGES if chat.images else super()._template_name(chat)

    def _new_template(self, name: str, kwargs: dict[str, Any]) -> Template:
        if name == _FOR_IMAGES:
            placeholder = self._processor.placeholder
            if not self._image_source or is_mistral_common(self.tokenizer):
                raise unsupported("images need a Jinja template; give one with --chat-template")
            return ImageTemplate(
                self.tokenizer, self._image_source, kwargs, self._date, placeholder
            )
        if not (self._sources or self._python_encoder) and self._image_source:
            return Template(self.tokenizer, self._image_source, kwargs, self._date)
        return super()._new_template(name, kwargs)

    def _masked(self, rendered: Rendered, tokens: Tokenized) -> Encoded:
        if not (chat := rendered.chat) or not chat.images:
            return super()._masked(rendered, tokens)
        if not tokens.is_whole:  # so far over the limit that only its start was tokenized
            self._check_length(len(tokens.ids), is_exact=False)
            tokens = self.text_tokenizer.whole(rendered.text)
        template, prompt_ids = self.template_for(chat), self._ids(tokens)
        assert isinstance(template, ImageTemplate)
        places = template.placeholders(rendered.text, len(chat.images))
        expansions = [self._processor.expand(image.size) for image in chat.images]
        expanded = ExpandedText(rendered.text, places, expansions)
        ids = self._ids(seen := self.text_tokenizer.whole(expanded.text))
        self._check_length(len(ids))
        spans, notes = self._masker(template).spans(chat, rendered.text)
        framed = [template.with_frame(rendered.text, *place) for place in places]
        mask = self._mask(seen, ids, map(expanded.moved, spans), map(expanded.moved, framed))
        if not mask.any():
            raise RowError("no_assistant", "the answers hold only images; remove the row")
        ranges = [token_range(seen, ids, place) for place in expanded.places]
        prompt = ImagePrompt(
            prompt_ids, expanded.images(chat.images, ranges, ids == self._image_token)
        )
        fitted = self._fitted(ids, mask, rendered.notes + notes)
        if TRUNCATED not in fitted.notes:
            return Encoded(ids, mask, fitted.notes, prompt)
        end = np.flatnonzero(fitted.loss_mask)[-1] + 1
        prompt_mask = self._mask(tokens, prompt_ids, spans, framed)
        return Encoded(
            ids[:end], mask[:end], fitted.notes, cut_prompt(prompt, prompt_mask, mask[:end])
        )
