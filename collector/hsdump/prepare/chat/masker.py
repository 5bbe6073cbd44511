"""Finding the characters of a rendered chat that are trained.

The chat is rendered a second time, with a sentinel at each end of every text and after each tool
call's name (sentinels.py). The sentinels are trusted only if removing them gives the first render.

If the template has {% generation %} tags, those give the spans, without any header they enclose.
Otherwise a span runs from the last assistant header before a turn's first sentinel to the first
end marker after its last (spans.py). Headers and markers are learned from probe chats (frame.py).

Most plain chats skip the second render. Chats with the same roles and outer white space have the
same "shape", and the spans that were found once for a shape are reused.
"""

import re
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

from hsdump.prepare.chat.frame import Frame
from hsdump.prepare.chat.left_out import left_out
from hsdump.prepare.chat.options import TokenOptions
from hsdump.prepare.chat.sentinels import locate, no_mask, split_padding
from hsdump.prepare.chat.spans import Span, derived_spans, tagged_spans, without_untrained
from hsdump.prepare.chat.template import Template
from hsdump.prepare.rows.conversation import Chat, RowError, is_answer, trained_turns
from hsdump.store.dump.notes import MARKED_UNTRAINED, meaning

Shape = tuple[tuple[str, str, bool, str], ...]  # per turn: role, padding, has text, padding

_GAP = re.compile(r"Zq8(\d+)Q")
_MAX_SHAPE_TURNS = 64
_MAX_SHAPE_PADDING = 16


@dataclass(frozen=True)
class _Outline:
    """The render and spans of a shape, with a gap in place of each turn's text."""

    pieces: list[str]  # the template's text and a gap, alternating
    turns: list[int]  # whose text fills each gap
    edges: list[tuple[int, int]]  # the spans' starts and ends: a piece, and an offset in it
    notes: list[str]


def sample_chat(shape: Shape) -> Chat:
    """Return a chat of this shape, with a gap's name as each text."""
    return Chat(
        [
            {"role": role, "content": before + (f"Zq8{turn}Q" if has_text else "") + after}
            for turn, (role, before, has_text, after) in enumerate(shape)
        ]
    )


class Masker:
    """Finds the trained spans of chats, for one template and one --train-on rule."""

    def __init__(
        self, template: Template, added_tokens: Collection[str], options: TokenOptions
    ) -> None:
        self._template = template
        self._frame = Frame(template, added_tokens)
        self._train_on = options.train_on
        self._outline = lru_cache(maxsize=1024)(self._make_outline)

    def spans(self, chat: Chat, text: str) -> tuple[list[Span], list[str]]:
        """Return the trained spans of the chat's render `text`, and notes on what `text` lacks."""
        return self._from_outline(chat, text) or self._from_sentinels(chat, text)

    @property
    def header(self) -> str:
        return self._frame.header

    def shape_of(self, chat: Chat, text: str) -> Shape | None:
        """Return the chat's shape, if its render `text` is like that of any other such chat."""
        filled = self._filled_outline(chat, text)
        return filled[0] if filled else None

    def _from_sentinels(self, chat: Chat, text: str) -> tuple[list[Span], list[str]]:
        located = locate(self._template, chat, text)
        notes = left_out(self._template, chat, text, located)
        if self._train_on == "all":
            return [], notes  # the encoder trains every token, even a BOS that the text lacks
        wanted = trained_turns(chat.messages)
        turns = set(wanted[-1:] if chat.is_one_turn or self._train_on == "last" else wanted)
        if not turns:
            raise RowError(MARKED_UNTRAINED, "every answer is marked as not to be trained")
        trains_all_answers = len(turns) == sum(map(is_answer, chat.messages))
        for turn in sorted(turns.intersection(located.unmarked)):
            if (
                not (self._template.has_tags and trains_all_answers)
                or "untrained" in chat.messages[turn]
            ):
                raise no_mask(f"the template's output changes when turn {turn} is marked")
        if self._template.has_tags:
            spans = tagged_spans(
                self._frame, chat, text, located, turns, trains_all_answers=trains_all_answers
            )
        else:
            spans = derived_spans(self._frame, chat, text, located, turns)
        spans = without_untrained(spans, chat, located, turns)
        spans = [(start, end) for start, end in spans if start < end]
        if not spans:
            cause = "; ".join(map(meaning, notes)) or "the template marks no answer"
            raise RowError(
                "no_mask", f"nothing is left to train: {cause}; give another --chat-template"
            )
        return spans, notes

    def _from_outline(self, chat: Chat, text: str) -> tuple[list[Span], list[str]] | None:
        """Return the spans of the chat's shape, or None unless its outline gives `text`."""
        filled = self._filled_outline(chat, text)
        if not filled:
            return None
        _, outline, pieces = filled
        starts = [0, *accumulate(map(len, pieces))]
        edges = [starts[piece] + offset for piece, offset in outline.edges]
        return list(zip(edges[::2], edges[1::2], strict=True)), outline.notes

    def _filled_outline(self, chat: Chat, text: str) -> tuple[Shape, _Outline, list[str]] | None:
        """Return the chat's shape, its outline, and the outline's pieces with the chat's texts."""
        if chat.tools or len(chat.messages) > _MAX_SHAPE_TURNS:
            return None
        shape, cores = [], []
        for message in chat.messages:
            before, core, after = split_padding(message["content"])
            if len(message) > 2 or len(before + after) > _MAX_SHAPE_PADDING or "think>" in core:
                return None
            shape.append((message["role"], before, bool(core), after))
            cores.append(core)
        outline = self._outline(tuple(shape), chat.is_one_turn)
        if outline is None:
            return None
        pieces = outline.pieces.copy()
        pieces[1::2] = [cores[turn] for turn in outline.turns]
        return (tuple(shape), outline, pieces) if "".join(pieces) == text else None

    def _make_outline(self, shape: Shape, is_one_turn: bool) -> _Outline | None:
        sample = replace(sample_chat(shape), is_one_turn=is_one_turn)
        try:
            text = self._template.render(sample.messages)
            spans, notes = self._from_sentinels(sample, text)
        except RowError:
            return None
        pieces = _GAP.split(text)
        turns = [int(turn) for turn in pieces[1::2]]
        pieces[1::2] = [f"Zq8{turn}Q" for turn in turns]
        starts = [0, *accumulate(map(len, pieces))][:-1]
        edges = []
        for edge in (edge for span in spans for edge in span):
            piece = bisect_right(starts, edge) - 1
            edges.append((piece, edge - starts[piece]))
        return _Outline(pieces, turns, edges, notes)
