"""The encoder of a model that takes images.

A chat is rendered with one placeholder per image, which is what vLLM is sent. The conversation's
own ids come from the same text with each placeholder expanded to the image's tokens.
"""

import datetime
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hsdump.common.options import ModelOptions
from hsdump.prepare.chat.encoder import Encoder, token_range
from hsdump.prepare.chat.loading import is_mistral_common
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.chat.served import Rendered
from hsdump.prepare.chat.spans import Span
from hsdump.prepare.chat.template import Template
from hsdump.prepare.chat.tokenized import Tokenized
from hsdump.prepare.images.processor import Expansion, ImageProcessor, NoProcessorError
from hsdump.prepare.rows.conversation import (
    IMAGE_MARK,
    Chat,
    LoadedImage,
    Message,
    Parsed,
    RowError,
    Tokens,
    bad_image,
    unsupported,
)
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.notes import TRUNCATED
from hsdump.store.states.conversation import Conversation, Image, ImagePrompt

_IMAGE_TEMPLATE = "images"  # its name among a model's templates
# A newline beside an image is only a separator, and the template prints its own.
_MARK = re.compile(f"\n?{IMAGE_MARK}\n?")
_PROBE = {"role": "user", "content": f"probebefore{IMAGE_MARK}probeafter"}


class ImageTemplate(Template):
    """A template for chats with images. It passes them as parts, or else as placeholder text."""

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
        self._delimiters = (before.strip(), after.strip()) if found else ("", "")

    def placeholders(self, text: str, count: int) -> list[Span]:
        """Return the placeholders' spans in `text`. Raises RowError unless there are `count`."""
        spans = [match.span() for match in re.finditer(re.escape(self._placeholder), text)]
        if len(spans) != count:
            raise bad_image(
                f"{count} image(s), but the rendered chat has {self._placeholder} {len(spans)} "
                "time(s); take it out of the text, or give a --chat-template that prints the "
                "images of every role"
            )
        return spans

    def with_delimiters(self, text: str, start: int, end: int) -> Span:
        """Widen a placeholder's span by the markers that the template prints around an image."""
        before, after = self._delimiters
        if text.endswith(before, 0, start) and text.startswith(after, end):
            return start - len(before), end + len(after)
        return start, end

    def _adapt(self, message: Message) -> Message:
        content = message["content"]
        if IMAGE_MARK not in content:
            return super()._adapt(message)
        if not self._takes_parts:
            return super()._adapt(
                message | {"content": content.replace(IMAGE_MARK, self._placeholder)}
            )
        parts: list[dict[str, str]] = []
        for number, text in enumerate(_MARK.split(content)):
            if number:
                parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
        return super()._adapt(message) | {"content": parts}


class ExpandedText:
    """A rendered chat in which each placeholder is replaced by the text of its image's tokens.

    The text is expanded, and not the ids, because an expansion's ends may merge with the text
    beside them into one token.
    """

    def __init__(self, text: str, places: Sequence[Span], expansions: Sequence[Expansion]) -> None:
        self._ends, self._expansions = [end for _, end in places], expansions
        self._growth = [0]  # entry n: how many characters the first n expansions have added
        pieces, copied = [], 0
        for (start, end), expansion in zip(places, expansions, strict=True):
            pieces += [text[copied:start], expansion.text]
            self._growth.append(self._growth[-1] + len(expansion.text) - (end - start))
            copied = end
        self.text = "".join(pieces) + text[copied:]
        self.places = list(map(self.shift_span, places))

    def shift_span(self, span: Span) -> Span:
        """Map a span of the original text to the expanded text."""
        start, end = (at + self._growth[bisect_right(self._ends, at)] for at in span)
        return start, end

    def images(
        self, loaded: Sequence[LoadedImage], ranges: Sequence[slice], is_image: np.ndarray
    ) -> tuple[Image, ...]:
        """Locate each image, from its first image token to its last, in its range of tokens."""
        images = []
        for each, tokens, expansion in zip(loaded, ranges, self._expansions, strict=True):
            found = np.flatnonzero(is_image[tokens])
            if not len(found):
                raise unsupported("the processor gives an image none of the model's image tokens")
            start, count = tokens.start + int(found[0]), int(found[-1] - found[0]) + 1
            images.append(Image(each.hash, each.num_bytes, start, count, expansion.grid))
        return tuple(images)


def _truncate_prompt(
    prompt: ImagePrompt, prompt_mask: np.ndarray, kept_mask: np.ndarray
) -> ImagePrompt | None:
    """Cut a prompt after as many trained tokens as `kept_mask` has. None if no image is left."""
    end = np.flatnonzero(prompt_mask)[: kept_mask.sum()][-1] + 1
    images = tuple(image for image in prompt.images if image.start < len(kept_mask))
    return ImagePrompt(prompt.token_ids[:end], images) if images else None


class ImageEncoder(Encoder):
    """An encoder that also takes chats with images. Other rows are encoded as by `Encoder`."""

    def __init__(
        self, model: ModelOptions, options: TokenOptions, image_token: int, *, as_0_1: bool = False
    ) -> None:
        super().__init__(model, options, as_0_1=as_0_1)
        self._image_token = image_token

    @cached_property
    def image_setup(self) -> ImageSetup:
        return ImageSetup.of(self.model, self.options.mm_processor_kwargs)

    @cached_property
    def _processor_or_error(self) -> ImageProcessor | NoProcessorError:
        try:
            return ImageProcessor(self.model, self.options.mm_processor_kwargs)
        except NoProcessorError as error:
            return error

    @property
    def _processor(self) -> ImageProcessor:
        if isinstance(
            self._processor_or_error, NoProcessorError
        ):  # the rows of text can still be dumped
            raise unsupported(f"{self._processor_or_error}; remove the row")
        return self._processor_or_error

    @cached_property
    def _image_template_source(self) -> str | None:
        """The Jinja for chats with images. As in vLLM, the processor's comes first."""
        source = None
        if not self._template_file and isinstance(self._processor_or_error, ImageProcessor):
            source = self._processor.chat_template
        if isinstance(source, dict):
            source = source.get("default")
        return source or self._sources.get("default")

    def _template_name(self, chat: Chat) -> str:
        return _IMAGE_TEMPLATE if chat.images else super()._template_name(chat)

    def _new_template(self, name: str, kwargs: dict[str, Any]) -> Template:
        if name == _IMAGE_TEMPLATE:
            placeholder = self._processor.placeholder
            if not self._image_template_source or is_mistral_common(self.tokenizer):
                raise unsupported("images need a Jinja template; give one with --chat-template")
            return ImageTemplate(
                self.tokenizer, self._image_template_source, kwargs, self._date, placeholder
            )
        if not (self._sources or self._python_encoder) and self._image_template_source:
            return Template(self.tokenizer, self._image_template_source, kwargs, self._date)
        return super()._new_template(name, kwargs)

    def split(self, row: Parsed) -> dict[str, Parsed]:
        parts = super().split(row)
        for suffix, part in parts.items():
            if suffix and isinstance(row, Tokens) and isinstance(part, Tokens) and row.images:
                parts[suffix] = replace(part, images=row.images[: len(self._places(part))])
        return parts

    def _places(self, tokens: Tokens) -> np.ndarray:
        """Return the positions of a row's placeholders."""
        placeholder = self.tokenizer.convert_tokens_to_ids(self._processor.placeholder)
        return np.flatnonzero(tokens.input_ids == placeholder)

    def _from_tokens(self, tokens: Tokens) -> Conversation:
        """Expand each placeholder, and keep every other token, as `generate` wrote them."""
        if not tokens.images:
            return super()._from_tokens(tokens)
        given, places = super()._from_tokens(tokens), self._places(tokens).tolist()
        if len(places) != len(tokens.images):
            raise bad_image(
                f"{len(tokens.images)} image(s), but input_ids has {self._processor.placeholder} "
                f"{len(places)} time(s); give it once for each image, and not expanded"
            )
        prompt, ids, mask, images = tokens.input_ids.tolist(), list[int](), list[int](), []
        for image, start, at in zip(tokens.images, [-1, *places], places, strict=False):
            self._join(ids, mask, prompt[start + 1 : at], given.loss_mask[start + 1 : at].tolist())
            expansion = self._processor.expand(image.size)
            own = self.ids_of(expansion.text)
            self._join(ids, mask, own, [0] * len(own))
            found = np.flatnonzero(np.array(own) == self._image_token)
            first, count = len(ids) - len(own) + int(found[0]), int(found[-1] - found[0]) + 1
            images.append(Image(image.hash, image.num_bytes, first, count, expansion.grid))
        self._join(ids, mask, prompt[at + 1 :], given.loss_mask[at + 1 :].tolist())
        if len(ids) > self.max_tokens or TRUNCATED in given.notes:  # such a row is never cut
            detail = f"{len(ids)} tokens with its images; raise --max-seq-len"
            raise RowError("too_long", detail, len(ids))
        return replace(
            given,
            input_ids=np.array(ids, np.int32),
            loss_mask=np.array(mask, np.uint8),
            image_prompt=ImagePrompt(tokens.input_ids, tuple(images)),
        )

    def _join(self, ids: list[int], mask: list[int], more: list[int], its_mask: list[int]) -> None:
        """Append tokens. Newlines that meet become one token, as in Gemma's own processor."""
        meeting = self.tokenizer.decode([*ids[-1:], *more[:1]])
        joined = self.ids_of(meeting) if ids and more and not meeting.strip("\n") else []
        if len(joined) == 1:
            ids[-1:], more, its_mask = joined, more[1:], its_mask[1:]
        ids += more
        mask += its_mask

    def _from_text(self, rendered: Rendered, tokens: Tokenized) -> Conversation:
        chat = rendered.chat
        if not chat or not chat.images:
            return super()._from_text(rendered, tokens)
        if not tokens.is_whole:  # so far over the limit that only its start was tokenized
            self._check_length(len(tokens.ids), is_exact=False)
            tokens = self.text_tokenizer.whole(rendered.text, rendered.seam)
        template, prompt_ids = self.template_for(chat), self._ids(tokens)
        assert isinstance(template, ImageTemplate)

        places = template.placeholders(rendered.text, len(chat.images))
        expansions = [self._processor.expand(image.size) for image in chat.images]
        expanded = ExpandedText(rendered.text, places, expansions)
        seam = rendered.seam and expanded.shift_span((0, rendered.seam))[1]
        expanded_tokens = self.text_tokenizer.whole(expanded.text, seam)
        ids = self._ids(expanded_tokens)
        self._check_length(len(ids))

        spans, notes = self._spans(rendered, chat)
        image_spans = [template.with_delimiters(rendered.text, *place) for place in places]
        trained, never = map(expanded.shift_span, spans), map(expanded.shift_span, image_spans)
        mask = self._mask(expanded_tokens, ids, trained, never)
        if not mask.any():
            raise RowError("no_assistant", "the answers hold only images; remove the row")

        ranges = [token_range(expanded_tokens, ids, place) for place in expanded.places]
        prompt = ImagePrompt(
            prompt_ids, expanded.images(chat.images, ranges, ids == self._image_token)
        )
        conversation = self._truncated(ids, mask, notes)
        if TRUNCATED not in conversation.notes:
            return replace(conversation, image_prompt=prompt)
        # Ending on a trained token ensures that the cut is not inside an image.
        end = np.flatnonzero(conversation.loss_mask)[-1] + 1
        prompt_mask = self._mask(tokens, prompt_ids, spans, image_spans)
        cut_prompt = _truncate_prompt(prompt, prompt_mask, mask[:end])
        return replace(
            conversation, input_ids=ids[:end], loss_mask=mask[:end], image_prompt=cut_prompt
        )
