"""Where each turn's texts land in the rendered chat, found by rendering it again with sentinels."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from hsdump.prepare.chat.template import Template
from hsdump.prepare.rows.conversation import Chat, Message, RowError, native_texts

# Kinds of anchor. A text has one at each end, and a tool call has one after its name or id.
TEXT, REASONING, NATIVE, CALL, TAG_OPEN, TAG_CLOSE = "trncoe"

_THINK_TAG = re.compile("(</?think>)")


class Anchor(NamedTuple):
    position: int  # in the text without sentinels
    turn: int
    kind: str
    number: int  # of a call within its turn; for a text, even at its start and odd at its end


@dataclass(frozen=True)
class Located:
    anchors: list[Anchor]  # in the order of the text
    unmarked: Collection[int]  # turns that a sentinel would have changed


def locate(template: Template, chat: Chat, text: str) -> Located:
    """`text` is the plain render. Anchors count only if removing their sentinels gives it back."""
    stem = "Zq7"  # letters and digits pass through trimming and JSON escapes
    while stem in text:
        stem += "x"
    by_id = template.names_calls_by_id
    marked = [_mark(message, f"{stem}{turn}", by_id) for turn, message in enumerate(chat.messages)]

    def attempt(turns: Collection[int]) -> list[Anchor] | None:
        messages = [marked[i] if i in turns else plain for i, plain in enumerate(chat.messages)]
        tag_marks = (f"{stem}0{TAG_OPEN}0Q", f"{stem}0{TAG_CLOSE}0Q")
        try:
            return _anchors(template.render(messages, chat.tools, tag_marks=tag_marks), stem, text)
        except RowError:
            return None

    def harmless(turns: range) -> list[int]:
        if attempt(turns) is not None:
            return list(turns)
        half = len(turns) // 2
        return harmless(turns[:half]) + harmless(turns[half:]) if half else []

    every = range(len(marked))
    if (anchors := attempt(every)) is not None:
        return Located(anchors, ())
    # The template looks at how some text starts or ends, or at whether it is empty.
    kept = set(harmless(every))
    if (anchors := attempt(kept)) is None:
        return Located(attempt(()) or [], every)
    return Located(anchors, set(every) - kept)


def no_mask(cause: str) -> RowError:
    return RowError(
        "no_mask",
        f"the loss mask cannot be derived: {cause}; give the row input_ids and a loss_mask, or "
        "use a --chat-template with {% generation %} tags",
    )


def _anchors(marked: str, stem: str, text: str) -> list[Anchor] | None:
    parts = re.split(rf"{stem}(\d+)([a-z])(\d+)Q", marked)
    if "".join(parts[::4]) != text:
        return None
    anchors = []
    position = 0
    for at in range(0, len(parts) - 1, 4):
        position += len(parts[at])
        anchors.append(Anchor(position, int(parts[at + 1]), parts[at + 2], int(parts[at + 3])))
    return anchors


def _mark(message: Message, prefix: str, by_id: bool) -> Message:
    content = message["content"]
    if message["role"] != "assistant":
        if content.strip():
            return message | {"content": _wrap(content, prefix + TEXT)}
        if message["role"] == "system":  # templates put their own in place of an empty one
            return message
        return message | {"content": f"{content}{prefix}{TEXT}0Q{prefix}{TEXT}1Q"}
    marked = message | {"content": _mark_answer(content, prefix)}
    if "reasoning_content" in message:
        marked["reasoning_content"] = _wrap(message["reasoning_content"], prefix + REASONING)
    for number, key in enumerate(native_texts(message)):
        marked[key] = _wrap(message[key], prefix + NATIVE, 2 * number)
    if "tool_calls" in message:
        marked["tool_calls"] = [
            _mark_call(call, f"{prefix}{CALL}{number}Q", by_id)
            for number, call in enumerate(message["tool_calls"])
        ]
    return marked


def _mark_call(call: Message, sentinel: str, by_id: bool) -> Message:
    if by_id:
        return call | {"id": call.get("id", "") + sentinel}
    return call | {"function": call["function"] | {"name": call["function"]["name"] + sentinel}}


def answer_pieces(content: str) -> list[tuple[str, str | None, int]]:
    """Each piece's text, and the kind and number of its first anchor. A think tag has no kind.

    Templates split an answer at its think tags, so each piece gets sentinels of its own.
    """
    pieces = _THINK_TAG.split(content)
    answer_from = max((at for at, piece in enumerate(pieces) if piece == "</think>"), default=0)
    return [
        (piece, None if at % 2 else REASONING if at < answer_from else TEXT, at + 2)
        for at, piece in enumerate(pieces)
    ]


def _mark_answer(content: str, prefix: str) -> str:
    pieces = answer_pieces(content)
    return "".join(_wrap(text, prefix + kind, at) if kind else text for text, kind, at in pieces)


def _wrap(text: str, prefix: str, number: int = 0) -> str:
    """The sentinels go inside the outer whitespace, which templates trim."""
    before, core, after = split_padding(text)
    return f"{before}{prefix}{number}Q{core}{prefix}{number + 1}Q{after}" if core else text


def split_padding(text: str) -> tuple[str, str, str]:
    """The whitespace before, the text itself, and the whitespace after."""
    core = text.strip()
    if len(core) == len(text):
        return "", text, ""
    start = len(text) - len(text.lstrip())
    return text[:start], core, text[start + len(core) :]
