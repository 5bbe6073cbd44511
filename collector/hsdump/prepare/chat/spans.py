"""Which characters of a rendered chat the assistant wrote."""

import json
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from hsdump.prepare.chat.frame import Frame
from hsdump.prepare.chat.sentinels import (
    CALL,
    NATIVE,
    REASONING,
    TAG_CLOSE,
    TAG_OPEN,
    TEXT,
    Anchor,
    Located,
    answer_pieces,
    no_mask,
    split_padding,
)
from hsdump.prepare.rows.conversation import Chat, Message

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
        elif anchor.kind in (TEXT, REASONING, NATIVE):
            anchors.append(anchor)
    return anchors


def turn_runs(located: Located) -> list[list[Anchor]]:
    """The anchors, in groups that no other turn's interrupt."""
    return [list(run) for _, run in groupby(_turn_anchors(located), attrgetter("turn"))]


def tagged_spans(
    frame: Frame, chat: Chat, text: str, located: Located, turns: set[int], *, is_all: bool
) -> list[Span]:
    """What the template's own tags enclose of these turns, less a header.

    Where the tags miss a part of a turn, or join it to an untrained one, its span is derived.
    """
    spans = []
    start = depth = 0
    latest, inside, derived = -1, set[int](), set[int]()  # turns
    own = set(_turn_anchors(located))
    for anchor in located.anchors:
        if anchor.kind == TAG_OPEN:
            start = start if depth else anchor.position
            depth += 1
        elif anchor.kind == TAG_CLOSE and (depth := depth - 1) == 0:
            if not is_all and inside - turns:
                derived |= inside & turns
            elif is_all or inside or latest in turns:
                enclosed = text[start : anchor.position].lstrip()
                if frame.header and enclosed.startswith(frame.header):
                    start = anchor.position - len(enclosed) + frame.prompt_length(enclosed)
                spans.append((start, anchor.position))
            inside = set()
        elif anchor in own:
            latest = anchor.turn
            if depth and chat.messages[latest]["role"] == "assistant":
                inside.add(latest)
            elif latest in turns:
                derived.add(latest)
    return spans + (derived_spans(frame, chat, text, located, derived) if derived else [])


def derived_spans(
    frame: Frame, chat: Chat, text: str, located: Located, turns: set[int]
) -> list[Span]:
    """From after each answer's header to the marker that ends it.

    Headers and end markers are looked for only between anchors, where the template wrote the text,
    so markers pasted into a message cannot mislead.
    """
    runs = turn_runs(located)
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
    if last.kind in (TEXT, NATIVE):
        return last.position
    if limit is None:
        return len(text.rstrip())
    if last.kind == CALL:
        raise no_mask(f"the template does not show where turn {last.turn} ends")
    return last.position


def without_untrained(
    spans: list[Span], chat: Chat, located: Located, turns: set[int]
) -> list[Span]:
    """The spans, less the ranges of these turns' content that are not to be trained."""
    for turn in turns:
        if "untrained" in chat.messages[turn]:
            for first, stop in _rendered_ranges(chat.messages[turn], turn, located):
                halves = (
                    ((start, min(end, first)), (max(start, stop), end)) for start, end in spans
                )
                spans = [(start, end) for half in halves for start, end in half if start < end]
    return spans


def _rendered_ranges(message: Message, turn: int, located: Located) -> Iterator[Span]:
    places = {(a.kind, a.number): a.position for a in located.anchors if a.turn == turn}
    offset = 0
    for piece, kind, number in answer_pieces(message["content"]):
        before, core, _ = split_padding(piece)
        start, offset = offset + len(before), offset + len(piece)
        if kind is None or (at := places.get((kind, number))) is None:
            continue  # a tag, or a text that the template leaves out
        for first, stop in message["untrained"]:
            if (first := max(first - start, 0)) < (stop := min(stop - start, len(core))):
                if places.get((kind, number + 1)) != at + len(core):
                    raise no_mask(f"the template rewrites turn {turn}, which is trained in part")
                yield at + first, at + stop
