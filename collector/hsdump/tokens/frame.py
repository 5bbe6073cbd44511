"""What a template prints around an assistant turn, learned once from probe chats."""

import os
import re
from collections.abc import Iterable

from hsdump.tokens.template import (
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_TOOLS,
    PROBE_USER,
    Message,
    Template,
)

_LATER_USER = {"role": "user", "content": "probelater"}
_LATER_ANSWER = {"role": "assistant", "content": "probelast"}
_REASONED = PROBE_ANSWER | {"reasoning_content": "probereason"}
_RESULT = {
    "role": "tool",
    "name": "probecall",
    "tool_call_id": "probe0001",
    "content": "proberesult",
}
_OWN_TEXT = re.compile("probe(?:answer|reason|call)")
# Markers need not be tokens: a template given with --chat-template may bring its own.
_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class Frame:
    """
    header:    opens an assistant turn, as in `<|im_start|>assistant\\n`
    prefill:   what the generation prompt has after the header, such as `<think>\\n`
    text_end:  finds the marker that ends a turn after its text
    call_end:  finds the marker that ends a turn after a tool call
    """

    def __init__(self, template: Template, added_tokens: Iterable[str]) -> None:
        self._template = template
        chats = [
            [PROBE_USER, PROBE_ANSWER],
            [PROBE_USER, PROBE_ANSWER, _LATER_USER, _LATER_ANSWER],
            [PROBE_USER, _REASONED],
        ]
        texts = [template.probe(chat) for chat in chats]
        called = template.probe([PROBE_USER, PROBE_CALL], PROBE_TOOLS)
        answered = template.probe([PROBE_USER, PROBE_CALL, _RESULT, _LATER_ANSWER], PROBE_TOOLS)
        seen = "".join([*texts, called, answered])
        used = sorted((t for t in added_tokens if t.strip() and t in seen), key=len, reverse=True)
        self._marker = re.compile("|".join([*map(re.escape, used), _MARKER]))

        after_last = _between(texts[0], "probeanswer")
        after_earlier = _between(texts[1], "probeanswer", "probelater")
        prompt = self._prompt_after([PROBE_USER])
        lead = prompt
        for text in (*texts, called):
            if own := _OWN_TEXT.search(rest := _between(text, "probeuser")):
                lead = self.shared_start(lead, rest[: own.start()])
        self.header = self._without_user_end(lead, after_earlier)
        self.prefill = prompt[len(lead) :]

        after_last = self._without_prompt(after_last)
        closing = self._markers(self.shared_start(after_last, after_earlier))[-1:]
        ends = closing or self._markers(after_last)[:1] + self._markers(after_earlier)[:1]
        self.text_end = _any_of(ends)
        self.call_end = _any_of(ends + self._call_ends(called, answered, ends))

        # For templates that go on after a tool result with no header.
        self.tool_prompt = self._prompt_after([PROBE_USER, PROBE_CALL, _RESULT])
        self.tool_lead = self.shared_start(
            self.tool_prompt, _between(answered, "proberesult", "probelast")
        )

    def shared_start(self, first: str, second: str) -> str:
        """The common prefix, which never stops inside a marker."""
        size = len(os.path.commonprefix([first, second]))
        for text in (first, second):
            for match in self._marker.finditer(text):
                if match.start() < size < match.end():
                    size = match.start()
        return first[:size]

    def _markers(self, text: str) -> list[str]:
        return self._marker.findall(text)

    def _prompt_after(self, messages: list[Message]) -> str:
        tools = PROBE_TOOLS if PROBE_CALL in messages else None
        return _between(self._template.probe(messages, tools, prompt=True), messages[-1]["content"])

    def _without_user_end(self, lead: str, after_earlier: str) -> str:
        """`lead` runs from a user's text to the assistant's; the header is its second half."""
        unprompted = _between(self._template.probe([PROBE_USER]), "probeuser")
        for ending in (unprompted, after_earlier):
            header = lead[len(self.shared_start(lead, ending)) :]
            if header.strip() and (self._marker.match(header.lstrip()) or not self._markers(lead)):
                return header.lstrip()
        starts = [match.start() for match in self._marker.finditer(lead)]
        closed = len(starts) > 1 and self._markers(after_earlier)[:1] == self._markers(lead)[:1]
        return lead[starts[1] :] if closed else lead.lstrip()

    def _without_prompt(self, tail: str) -> str:
        """Some templates end every chat with a generation prompt, asked for or not."""
        return tail.rpartition(self.header)[0] if self.header and self.header in tail else tail

    def _call_ends(self, called: str, answered: str, text_ends: list[str]) -> list[str]:
        after_last = self._without_prompt(_between(called, "probevalue"))
        markers = self._markers(after_last)
        if set(markers) & set(text_ends):
            return []
        after_earlier = _between(answered, "probevalue", "proberesult")
        if not self._markers(self._without_prompt(self._after_last_answer())):
            # No end token of its own: the next turn's first marker is what stops the model.
            return self._markers(after_earlier[len(after_last.rstrip()) :])[:1]
        return markers[-1:]

    def _after_last_answer(self) -> str:
        return _between(self._template.probe([PROBE_USER, PROBE_ANSWER]), "probeanswer")


def _between(text: str, start: str, end: str | None = None) -> str:
    rest = text.partition(start)[2]
    return rest if end is None else rest.partition(end)[0]


def _any_of(markers: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
