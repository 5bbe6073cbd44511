"""From a chat's anchors to the spans of its rendered text that the assistant wrote."""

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
    """Return the anchors of texts and calls. A call's name may recur in its result's header."""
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
    """Group the anchors into runs that belong to one turn."""
    return [list(run) for _, run in groupby(_turn_anchors(located), attrgetter("turn"))]


def tagged_spans(
    frame: Frame,
    chat: Chat,
    text: str,
    located: Located,
    turns: set[int],
    *,
    trains_all_answers: bool,
) -> list[Span]:
    """Return what the template's generation tags enclose of these turns, without headers.

    Where the tags miss a part of a turn, or join it to an untrained one, `derived_spans` is used.
    """
    spans = []
    start = depth = 0
    latest = -1  # the turn of the last anchor
    inside: set[int] = set()  # the turns within the open tag
    derived: set[int] = set()  # the turns for which the tags do not serve
    turn_anchors = set(_turn_anchors(located))
    for anchor in located.anchors:
        if anchor.kind == TAG_OPEN:
            start = start if depth else anchor.position
            depth += 1
        elif anchor.kind == TAG_CLOSE:
            depth -= 1
            if depth:
                continue
            if not trains_all_answers and inside - turns:
                derived |= inside & turns
            elif trains_all_answers or inside or latest in turns:
                enclosed = text[start : anchor.position].lstrip()
                if frame.header and enclosed.startswith(frame.header):
                    start = anchor.position - len(enclosed) + frame.prompt_length(enclosed)
                spans.append((start, anchor.position))
            inside = set()
        elif anchor in turn_anchors:
            latest = anchor.turn
            if depth and chat.messages[latest]["role"] == "assistant":
                inside.add(latest)
            elif latest in turns:
                derived.add(latest)
    return spans + (derived_spans(frame, chat, text, located, derived) if derived else [])


def derived_spans(
    frame: Frame, chat: Chat, text: str, located: Located, turns: set[int]
) -> list[Span]:
    """Return a span for each of these turns, from after its header through its end marker.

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
        end = _span_end(frame, message, text, last, limit)
        if first.turn in turns:
            gap = text[done : first.position]
            spans.append((done + _span_start(frame, chat, gap, before, first), end))
        done = end
    return spans


def _span_start(frame: Frame, chat: Chat, gap: str, before: Anchor | None, first: Anchor) -> int:
    """Return where the model starts to write in `gap`, the template's text before a turn."""
    if frame.header and (at := gap.rfind(frame.header)) >= 0:
        return at + frame.prompt_length(gap[at:])
    role = chat.messages[before.turn]["role"] if before else None
    if role == "tool" and frame.tool_lead and gap.startswith(frame.tool_lead):
        return len(frame.shared_start(frame.tool_prompt, gap))
    if first.kind != CALL:
        return len(gap)
    if role == "assistant" and before and before.turn == first.turn - 1:
        return 0  # the template joins the two turns
    raise no_mask(f"the template does not show where turn {first.turn} starts")


def _span_end(frame: Frame, message: Message, text: str, last: Anchor, limit: int | None) -> int:
    """Return where a turn ends: after the first end marker between `last` and `limit`."""
    stop = len(text) if limit is None else limit
    if last.kind == CALL:
        arguments = message["tool_calls"][last.number]["function"]["arguments"]
        num_quoted = len(frame.call_end.findall(json.dumps(arguments, ensure_ascii=False)))
        # End markers inside the arguments come first, and are passed over.
        ends = list(frame.call_end.finditer(text, last.position, stop))
        match = ends[num_quoted] if num_quoted < len(ends) else None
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
    """Remove from the spans the `untrained` ranges of these turns."""
    for turn in turns:
        if "untrained" in chat.messages[turn]:
            for first, stop in _rendered_ranges(chat.messages[turn], turn, located):
                before = [(start, min(end, first)) for start, end in spans]
                after = [(max(start, stop), end) for start, end in spans]
                spans = [(start, end) for start, end in before + after if start < end]
    return spans


def _rendered_ranges(message: Message, turn: int, located: Located) -> Iterator[Span]:
    """Map a turn's `untrained` ranges from its content to the rendered text."""
    positions = {(a.kind, a.number): a.position for a in located.anchors if a.turn == turn}
    offset = 0
    for piece, kind, number in answer_pieces(message["content"]):
        padding, core, _ = split_padding(piece)
        start, offset = offset + len(padding), offset + len(piece)
        if kind is None or (kind, number) not in positions:
            continue  # a tag, or a text that the template leaves out
        at = positions[kind, number]
        for first, stop in message["untrained"]:
            first, stop = max(first - start, 0), min(stop - start, len(core))
            if first < stop:
                if positions.get((kind, number + 1)) != at + len(core):
                    raise no_mask(f"the template rewrites turn {turn}, which is trained in part")
                yield at + first, at + stop
