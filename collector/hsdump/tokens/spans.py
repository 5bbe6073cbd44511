"""Which characters of a rendered chat the assistant wrote, and what the template left out."""

import json
from itertools import groupby
from operator import attrgetter

from hsdump.inputs.conversation import Chat
from hsdump.tokens.frame import Frame
from hsdump.tokens.sentinels import (
    CALL,
    REASONING,
    TAG_CLOSE,
    TAG_OPEN,
    TEXT,
    Anchor,
    Located,
    no_mask,
)
from hsdump.tokens.template import Message

Span = tuple[int, int]


def _turn_anchors(located: Located) -> list[Anchor]:
    """A call's name comes back in the header of its result: only its first anchor is the call."""
    anchors = []
    calls = set()
    for anchor in located.anchors:
        if anchor.kind == CALL:
            if anchor[1:] not in calls:
                calls.add(anchor[1:])
                anchors.append(anchor)
        elif anchor.kind in (TEXT, REASONING):
            anchors.append(anchor)
    return anchors


def tagged_spans(frame: Frame, text: str, located: Located, turns: set[int] | None) -> list[Span]:
    """What the template's own tags enclose, less a header. `turns` narrows that to some turns."""
    spans = []
    start = depth = 0
    wanted = False
    for anchor in located.anchors:
        if anchor.kind == TAG_OPEN:
            start = start if depth else anchor.position
            depth += 1
        elif anchor.kind == TAG_CLOSE:
            depth -= 1
            if depth == 0 and (wanted or turns is None):
                enclosed = text[start : anchor.position].lstrip()
                if frame.header and enclosed.startswith(frame.header):
                    start = anchor.position - len(enclosed) + frame.prompt_length(enclosed)
                spans.append((start, anchor.position))
        else:
            wanted = anchor.turn in (turns or ())
    return spans


def derived_spans(
    frame: Frame, chat: Chat, text: str, located: Located, turns: set[int]
) -> list[Span]:
    """From after each answer's header to the marker that ends it.

    Headers and end markers are looked for only between anchors, where the template wrote the text,
    so markers pasted into a message cannot mislead.
    """
    runs = [list(run) for _, run in groupby(_turn_anchors(located), attrgetter("turn"))]
    spans = []
    done = 0  # where the previous run's text or span ends
    for index, run in enumerate(runs):
        first, last = run[0], run[-1]
        message = chat.messages[first.turn]
        if message["role"] != "assistant":
            done = last.position
            continue
        before = runs[index - 1][-1] if index else None
        limit = runs[index + 1][0].position if index + 1 < len(runs) else None
        end = _end(frame, message, text, last, limit)
        if first.turn in turns:
            glue = text[done : first.position]
            spans.append((done + _start(frame, chat, glue, before, first), end))
        done = end
    return spans


def _start(frame: Frame, chat: Chat, glue: str, before: Anchor | None, first: Anchor) -> int:
    """Where the model takes over in `glue`, the template's text before a turn's first anchor."""
    if frame.header and (at := glue.rfind(frame.header)) >= 0:
        return at + frame.prompt_length(glue[at:])
    role = chat.messages[before.turn]["role"] if before else None
    if role == "tool" and frame.tool_lead and glue.startswith(frame.tool_lead):
        return len(frame.shared_start(frame.tool_prompt, glue))
    if first.kind != CALL:
        return len(glue)
    if role == "assistant" and before and before.turn == first.turn - 1:
        return 0  # the template joins the two turns
    raise no_mask(f"the template does not show where turn {first.turn} starts")


def _end(frame: Frame, message: Message, text: str, last: Anchor, limit: int | None) -> int:
    stop = len(text) if limit is None else limit
    if last.kind == CALL:
        arguments = message["tool_calls"][last.number]["function"]["arguments"]
        quoted = len(frame.call_end.findall(json.dumps(arguments, ensure_ascii=False)))
        ends = list(frame.call_end.finditer(text, last.position, stop))
        match = ends[quoted] if quoted < len(ends) else None
    else:
        match = frame.text_end.search(text, last.position, stop)
    if match:
        return match.end()
    if last.kind == TEXT:
        return last.position
    if limit is None:
        return len(text.rstrip())
    if last.kind == CALL:
        raise no_mask(f"the template does not show where turn {last.turn} ends")
    return last.position


def dropped(chat: Chat, located: Located) -> list[str]:
    """Codes for what the row has and the rendered text lacks."""
    shown = {(anchor.turn, anchor.kind) for anchor in located.anchors}
    calls = {(anchor.turn, anchor.number) for anchor in located.anchors if anchor.kind == CALL}
    notes = set()
    for turn, message in enumerate(chat.messages):
        if turn in located.unmarked:
            continue
        content = message["content"]
        if message["role"] == "assistant":
            thought, _, content = content.rpartition("</think>")
            has_thought = thought.replace("<think>", "").strip() or "reasoning_content" in message
            if has_thought and (turn, REASONING) not in shown:
                notes.add("dropped_reasoning")
            if any((turn, n) not in calls for n in range(len(message.get("tool_calls", ())))):
                notes.add("dropped_tool_call")
        if (turn, TEXT) not in shown and content.strip():
            notes.add("dropped_turn")
    return sorted(notes)
