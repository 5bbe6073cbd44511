"""Reading a turn's content: a text, or a list of text, image, reasoning, call and result parts."""

import json
import reprlib
from dataclasses import dataclass, field
from typing import Any

from hsdump.prepare.rows.conversation import IMAGE_MARK, ImageSource, Message, unsupported
from hsdump.prepare.rows.fields import IMAGE_KEYS, MEDIA_KEYS, Fields, fields
from hsdump.prepare.rows.image_fields import IMAGE_PARTS, take_part, text_only
from hsdump.prepare.rows.tools import read_calls
from hsdump.prepare.rows.train_flags import take_flags
from hsdump.prepare.rows.unused import SpareField
from hsdump.store.dump.notes import UNUSED, field_note

_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call")
_MEDIA_PARTS = (*MEDIA_KEYS, "input_image", "input_audio", "video_url", "audio_url")


@dataclass
class Leftovers:
    """The fields of a row's turns that did not go into the chat."""

    spare: list[SpareField] = field(default_factory=list)  # for `unused_notes` to judge
    notes: list[str] = field(default_factory=list)  # on those that are judged already

    def add(self, path: str, found: Fields) -> None:
        self.spare += [(f"{path}.{key}", value) for key, value in found.left.items()]


class Content:
    """One turn's content, sorted into its text, images, reasoning, calls and tool results."""

    def __init__(
        self, given: Any, role: str, where: str, leftovers: Leftovers, takes_images: bool = False
    ) -> None:
        self._takes_images = takes_images
        self._role, self._where, self._leftovers = role, where, leftovers
        self._texts: list[str] = []
        self._length = 0  # of the texts so far, with a newline after each
        self.untrained: list[list[int]] = []  # ranges of characters in `text`
        self.reasoning: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []
        self._images: list[ImageSource | None] = []
        if role == "tool" and _is_json_result(given):
            given = json.dumps(given, ensure_ascii=False)
        elif isinstance(given, int | float) and not isinstance(given, bool):
            given = str(given)
        for part in given if isinstance(given, list) else [given]:
            if isinstance(part, str):
                self._add_text(part)
            else:
                self._add_part(part)

    @property
    def text(self) -> str:
        return "\n".join(self._texts)

    @property
    def as_fields(self) -> Message:
        """The turn's `content`, and its `images`, which `pair_images` later takes out again."""
        return {"content": self.text} | ({"images": self._images} if self._images else {})

    def _add_text(self, text: str, *, is_trained: bool = True) -> None:
        if not is_trained:  # the range includes the newline before the next text
            self.untrained.append([self._length, self._length + len(text) + 1])
        self._texts.append(text)
        self._length += len(text) + 1

    def _add_part(self, given: Any) -> None:
        part = Fields(given if isinstance(given, dict) else {})
        is_image = part.get(None, *IMAGE_KEYS) and not part.get("text")
        kind = str(part.take("type") or ("image" if is_image else "text")).lower()
        is_assistant = self._role == "assistant"
        if kind in _TEXT_PARTS:
            part.refuse_media(self._where)
            is_trained = take_flags(part)
            self._add_text(self._string(part, given, "text"), is_trained=is_trained is not False)
            if is_trained and not is_assistant:
                self._leftovers.notes.append(field_note(UNUSED, "turn.content.train"))
        elif kind in IMAGE_PARTS:
            if not self._takes_images:
                raise text_only(self._where, "an image")
            self._images.append(take_part(part, self._leftovers.notes))
            self._add_text(IMAGE_MARK)
        elif kind in _REASONING_PARTS and is_assistant:
            self.reasoning.append(self._string(part, given, *_REASONING_PARTS, "text"))
        elif kind in _CALL_PARTS and is_assistant:
            call = part.take(None, "value", "tool_call")
            if call is None:
                call, part.left = part.left, {}
            self.calls += read_calls(call, self._where, self._leftovers.notes)
        elif kind == "tool_result" and not is_assistant:
            self.results.append(self._result(part))
        else:
            raise unsupported(
                f"{self._where} has a part of type {reprlib.repr(kind)}, which is no text that "
                f"its role ({self._role}) can have; remove the row"
            )
        self._leftovers.add("turn.content", part)

    def _string(self, part: Fields, given: Any, *keys: str) -> str:
        text = part.take(None, *keys, "value", "content")
        if not isinstance(text, str):
            raise unsupported(
                f"{self._where} has {reprlib.repr(given)} in place of text; give a string"
            )
        return text

    def _result(self, part: Fields) -> Message:
        given = part.take(None, "content", "value", "text")
        content = Content(
            "" if given is None else given, "tool", self._where, self._leftovers, self._takes_images
        )
        links = {
            "name": part.take("name"),
            "tool_call_id": part.take(None, "tool_use_id", "tool_call_id"),
        }
        present = {key: str(value) for key, value in links.items() if value}
        return {"role": "tool"} | content.as_fields | present


def _is_json_result(content: Any) -> bool:
    """Whether a tool's result is a JSON value rather than content parts."""
    if isinstance(content, str):
        return False
    items = content if isinstance(content, list) else [content]
    found = [fields(item) for item in items if isinstance(item, dict)]
    if any(item.keys() & MEDIA_KEYS or item.get("type") in _MEDIA_PARTS for item in found):
        return False
    return not found or not all(map(_is_part, found))


def _is_part(item: dict[str, Any]) -> bool:
    kind = str(item.get("type")).lower()
    has_text = isinstance(item.get("text", item.get("value")), str)
    return kind == "tool_result" or (kind in _TEXT_PARTS and has_text)
