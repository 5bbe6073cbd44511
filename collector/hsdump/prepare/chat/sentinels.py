"""Locating each turn's texts in a rendered chat, by rendering it again with sentinels.

A sentinel is a unique word that is put into a message. An anchor is the position at which it comes
out. A sentinel is a stem, the turn, a kind, a number and "Q": `Zq73t0Q` starts the text of turn 3.
"""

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
    unmarked: Collection[int]  # turns without anchors, as sentinels would change their render


def locate(template: Template, chat: Chat, text: str) -> Located:
    """Find a chat's anchors in its render `text`. Sentinels that change the render are left out."""
    stem = "Zq7"  # letters and digits pass through trimming and JSON escapes
    while stem in text:
        stem += "x"
    by_id = template.names_calls_by_id
    marked = [_mark(message, f"{stem}{turn}", by_id) for turn, message in enumerate(chat.messages)]

    def try_marking(turns: Collection[int]) -> list[Anchor] | None:
        """Return the anchors with these turns marked, or None if that changes the render."""
        messages = [marked[i] if i in turns else plain for i, plain in enumerate(chat.messages)]
        tag_marks = (f"{stem}0{TAG_OPEN}0Q", f"{stem}0{TAG_CLOSE}0Q")
        try:
            return _anchors(template.render(messages, chat.tools, tag_marks=tag_marks), stem, text)
        except RowError:
            return None

    def markable(turns: range) -> list[int]:
        """Find by bisection the turns that can be marked without changing the render."""
        if try_marking(turns) is not None:
            return list(turns)
        half = len(turns) // 2
        return markable(turns[:half]) + markable(turns[half:]) if half else []

    all_turns = range(len(marked))
    anchors = try_marking(all_turns)
    if anchors is not None:
        return Located(anchors, ())
    # The template looks at how some text starts or ends, or at whether it is empty.
    kept = set(markable(all_turns))
    anchors = try_marking(kept)
    if anchors is None:
        return Located(try_marking(()) or [], all_turns)
    return Located(anchors, set(all_turns) - kept)


def no_mask(cause: str) -> RowError:
    return RowError(
        "no_mask",
        f"the loss mask cannot be derived: {cause}; give the row input_ids and a loss_mask, or "
        "use a --chat-template with {% generation %} tags",
    )


def _anchors(marked: str, stem: str, text: str) -> list[Anchor] | None:
    """Read the anchors from a marked render, or return None if it is not `text` with sentinels."""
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
    """Split an answer at its think tags, as templates do, so that each piece gets sentinels.

    Return each piece's text, and the kind and number of its first anchor. A tag has no kind.
    """
    pieces = _THINK_TAG.split(content)  # texts and tags alternate
    reasoning_end = max((at for at, piece in enumerate(pieces) if piece == "</think>"), default=0)
    found = []
    for at, piece in enumerate(pieces):
        kind = REASONING if at < reasoning_end else TEXT
        found.append((piece, None if at % 2 else kind, at + 2))
    return found


def _mark_answer(content: str, prefix: str) -> str:
    pieces = answer_pieces(content)
    return "".join(_wrap(text, prefix + kind, at) if kind else text for text, kind, at in pieces)


def _wrap(text: str, prefix: str, number: int = 0) -> str:
    """Put sentinels around a text, inside its outer white space, which templates may trim."""
    before, core, after = split_padding(text)
    return f"{before}{prefix}{number}Q{core}{prefix}{number + 1}Q{after}" if core else text


def split_padding(text: str) -> tuple[str, str, str]:
    """Split a text into its leading white space, its core and its trailing white space."""
    core = text.strip()
    if len(core) == len(text):
        return "", text, ""
    start = len(text) - len(text.lstrip())
    return text[:start], core, text[start + len(core) :]
