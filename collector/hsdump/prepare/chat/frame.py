"""What a template prints around an assistant turn, learned once from probe chats."""

import re
from collections.abc import Collection

from hsdump.prepare.chat.template import (
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_RESULT,
    PROBE_TOOLS,
    PROBE_USER,
    Template,
)
from hsdump.prepare.chat.tokenized import shared_length

_LATER_USER = {"role": "user", "content": "probelater"}
_LATER_ANSWER = {"role": "assistant", "content": "probelast"}
_REASONED = PROBE_ANSWER | {"reasoning_content": "probereason"}
_OWN_TEXT = re.compile("probe(?:answer|reason|call|0001)")
# Markers need not be tokens: a template given with --chat-template may bring its own.
_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class Frame:
    header: str  # opens an assistant turn, as "<|im_start|>assistant\n" does
    prefill: str  # what the generation prompt has after the header, such as "<think>\n"
    text_end: re.Pattern[str]  # the marker that ends a turn after its text
    call_end: re.Pattern[str]  # the marker that ends a turn after a tool call
    tool_prompt: str  # what the generation prompt has after a tool's result
    tool_lead: str  # the part of that which stays once the answer is there

    def __init__(self, template: Template, added_tokens: Collection[str]) -> None:
        probe = template.probe
        single = probe([PROBE_USER, PROBE_ANSWER])
        double = probe([PROBE_USER, PROBE_ANSWER, _LATER_USER, _LATER_ANSWER])
        reasoned = probe([PROBE_USER, _REASONED])
        called = probe([PROBE_USER, PROBE_CALL], PROBE_TOOLS)
        answered = probe([PROBE_USER, PROBE_CALL, PROBE_RESULT, _LATER_ANSWER], PROBE_TOOLS)
        seen = single + double + reasoned + called + answered
        self._tokens = {token for token in added_tokens if token.strip() and token in seen}
        longest_first = sorted(self._tokens, key=lambda token: (-len(token), token))
        self._marker = re.compile("|".join([*map(re.escape, longest_first), _MARKER]))

        lead = prompt = _between(probe([PROBE_USER], prompt=True), "probeuser")
        for text in (single, double, reasoned, called):
            if own := _OWN_TEXT.search(rest := _between(text, "probeuser")):
                lead = self.shared_start(lead, rest[: own.start()])
        after_earlier = _between(double, "probeanswer", "probelater")
        unprompted = _between(probe([PROBE_USER]), "probeuser")
        self.header = self._header(lead, unprompted, after_earlier)
        self.prefill = prompt[len(lead) :]

        after_last = _between(single, "probeanswer")
        is_open = lead.startswith(unprompted)
        self._opening = self._standing_opening(unprompted, after_last, after_earlier) * is_open
        after_last = self._without_prompt(after_last)
        ends = self._text_ends(after_last, after_earlier)
        self.text_end = _any_of(ends)
        after_call = self._without_prompt(_between(called, "probevalue"))
        if self._markers(after_last):
            markers = self._markers(after_call)
            call_ends = [] if set(markers) & set(ends) else markers[-1:]
        else:  # no end token of its own: the marker that opens the result stops the model
            before_result = _between(answered, "probevalue", "proberesult")
            opening = self._markers(before_result[len(after_call.rstrip()) :])[:1]
            call_ends = [m for m in opening if m in self._tokens] or self._markers(after_call)[-1:]
        self.call_end = _any_of(ends + call_ends)

        asked = probe([PROBE_USER, PROBE_CALL, PROBE_RESULT], PROBE_TOOLS, prompt=True)
        self.tool_prompt = _between(asked, "proberesult")
        after_result = _between(answered, "proberesult", "probelast")
        self.tool_lead = self.shared_start(self.tool_prompt, after_result)

    def shared_start(self, first: str, second: str) -> str:
        """The common prefix, which never stops inside a marker."""
        size = shared_length(first, second)
        for text in (first, second):
            for match in self._marker.finditer(text):
                if match.start() < size < match.end():
                    size = match.start()
        return first[:size]

    def prompt_length(self, text: str) -> int:
        """How much of `text`, which starts with the header, the generation prompt supplies."""
        size = len(self.header)
        return size + len(self.shared_start(self.prefill, text[size:])) if self.prefill else size

    def _markers(self, text: str) -> list[str]:
        return self._marker.findall(text)

    def _header(self, lead: str, unprompted: str, after_earlier: str) -> str:
        """`lead` runs from a user's text to the assistant's: drop what closes the user's turn."""
        if header := lead[len(self.shared_start(lead, unprompted)) :].lstrip():
            return header
        # The template prints the header whether or not a generation prompt is asked for.
        closing = self._marker.search(lead)
        if closing and self._markers(after_earlier)[:1] == [closing[0]]:
            return lead[closing.end() :].lstrip() or lead.lstrip()
        return lead.lstrip()

    def _standing_opening(self, unprompted: str, after_last: str, after_earlier: str) -> str:
        """The start of an assistant turn, if it ends every chat and follows no other turn."""
        shared = len(unprompted) - shared_length(unprompted[::-1], after_last[::-1])
        first = self._marker.search(unprompted, shared)
        if not first or unprompted[first.start() :].strip() in after_earlier:
            return ""
        closes_the_user = not self._markers(unprompted[: first.start()])
        return unprompted[first.end() if closes_the_user else first.start() :]

    def _without_prompt(self, tail: str) -> str:
        """Some templates end every chat with a generation prompt, asked for or not."""
        if self._opening.strip() and tail.endswith(self._opening):
            return tail.removesuffix(self._opening)
        return tail.rpartition(self.header)[0] if self.header and self.header in tail else tail

    def _text_ends(self, after_last: str, after_earlier: str) -> list[str]:
        if closing := self._markers(self.shared_start(after_last, after_earlier)):
            return closing[-1:]
        earlier = self._markers(after_earlier)
        if len(earlier) == 1 and earlier[0] not in self._tokens:
            earlier = []  # the user's header, which can stop the model only as a single token
        return self._markers(after_last)[:1] + earlier[:1]


def _between(text: str, start: str, end: str | None = None) -> str:
    rest = text.partition(start)[2]
    return rest if end is None else rest.partition(end)[0]


def _any_of(markers: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
