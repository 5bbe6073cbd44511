"""The encoder of a model that takes images. A chat without any is encoded as by any other."""

import datetime
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from hsdump.common.options import ModelOptions
from hsdump.prepare.chat.encoder import EncodedChat, Encoder, Rendered, token_range
from hsdump.prepare.chat.loading import is_mistral_common
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.chat.spans import Span
from hsdump.prepare.chat.template import Template
from hsdump.prepare.chat.tokenized import Tokenized
from hsdump.prepare.images.processor import Expansion, ImageProcessor, NoProcessorError
from hsdump.prepare.rows.conversation import (
    IMAGE_MARK,
    Chat,
    LoadedImage,
    Message,
    RowError,
    bad_image,
    unsupported,
)
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.notes import TRUNCATED
from hsdump.store.states.conversation import Image, ImagePrompt

# A newline beside an image only parts it from the text, and the template has its own way for that.
_MARK = re.compile(f"\n?{IMAGE_MARK}\n?")
_PROBE = {"role": "user", "content": f"probebefore{IMAGE_MARK}probeafter"}


class ImageTemplate(Template):
    """It gets images as parts. One that knows only text gets the placeholder in the text."""

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        kwargs: dict[str, Any],
        date: datetime.date,
        placeholder: str,
    ) -> None:
        self._placeholder, self._takes_parts = placeholder, True
        super().__init__(tokenizer, source, kwargs, date)
        probed = self.probe([_PROBE])
        self._takes_parts = probed.count(placeholder) == 1
        between = probed.partition("probebefore")[2].partition("probeafter")[0]
        before, found, after = between.partition(placeholder)
        self._around = (before.strip(), after.strip()) if found else ("", "")

    def placeholders(self, text: str, count: int) -> list[Span]:
        """Where a render has them. Raises RowError unless there is one for each image."""
        spans = [match.span() for match in re.finditer(re.escape(self._placeholder), text)]
        if len(spans) != count:
            raise bad_image(
                f"{count} image(s), but the rendered chat has {self._placeholder} {len(spans)} "
                "time(s); take it out of the text, or give a --chat-template that prints the "
                "images of every role"
            )
        return spans

    def with_frame(self, text: str, start: int, end: int) -> Span:
        """An image's characters, and those that the template puts around it."""
        before, after = self._around
        if text.endswith(before, 0, start) and text.startswith(after, end):
            return start - len(before), end + len(after)
        return start, end

    def _adapt(self, message: Message) -> Message:
        if IMAGE_MARK not in (content := message["content"]):
            return super()._adapt(message)
        if not self._takes_parts:
            return super()._adapt(
                message | {"content": content.replace(IMAGE_MARK, self._placeholder)}
            )
        parts: list[dict[str, str]] = []
        for number, text in enumerate(_MARK.split(content)):
            parts += [{"type": "image"}] if number else []
            parts += [{"type": "text", "text": text}] if text else []
        return super()._adapt(message) | {"content": parts}


class ExpandedText:
    """The text is expanded and not the ids, since an expansion's ends may join their neighbours."""

    def __init__(self, text: str, places: Sequence[Span], expansions: Sequence[Expansion]) -> None:
        self._ends, self._expansions = [end for _, end in places], expansions
        pairs = list(zip(places, expansions, strict=True))
        self._growth = [
            0,
            *accumulate(len(new.text) - (end - start) for (start, end), new in pairs),
        ]
        self.places = list(map(self.moved, places))
        starts = [0, *self._ends]
        pieces = (
            text[at:start] + new.text for at, ((start, _), new) in zip(starts, pairs, strict=False)
        )
        self.text = "".join(pieces) + text[starts[-1] :]

    def moved(self, span: Span) -> Span:
        start, end = (at + self._growth[bisect_right(self._ends, at)] for at in span)
        return start, end

    def images(
        self, loaded: Sequence[LoadedImage], ranges: Sequence[slice], is_image: np.ndarray
    ) -> tuple[Image, ...]:
        """`ranges` are the tokens of `places`. An image is from its first token to its last."""
        images = []
        for each, tokens, expansion in zip(loaded, ranges, self._expansions, strict=True):
            if not len(own := np.flatnonzero(is_image[tokens])):
                raise unsupported("the processor gives an image none of the model's image tokens")
            start, count = tokens.start + int(own[0]), int(own[-1] - own[0]) + 1
            images.append(Image(each.hash, each.num_bytes, start, count, expansion.grid))
        return tuple(images)


def cut_prompt(
    prompt: ImagePrompt, own_mask: np.ndarray, kept_mask: np.ndarray
) -> ImagePrompt | None:
    """For a conversation that is cut after a trained token, and so never inside an image."""
    end = np.flatnonzero(own_mask)[: kept_mask.sum()][-1] + 1
    images = tuple(image for image in prompt.images if image.start < len(kept_mask))
    return replace(prompt, token_ids=prompt.token_ids[:end], images=images) if images else None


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

    def _masked(self, rendered: Rendered, tokens: Tokenized) -> EncodedChat:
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
            return EncodedChat(ids, mask, fitted.notes, prompt)
        end = np.flatnonzero(fitted.loss_mask)[-1] + 1
        prompt_mask = self._mask(tokens, prompt_ids, spans, framed)
        return EncodedChat(
            ids[:end], mask[:end], fitted.notes, cut_prompt(prompt, prompt_mask, mask[:end])
        )
