"""A chat template for chats with images."""

import datetime
import re
from typing import Any

from hsdump.prepare.chat.spans import Span
from hsdump.prepare.chat.template import Template
from hsdump.prepare.rows.conversation import IMAGE_MARK, Message, bad_image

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
