"""What a template prints around an assistant turn, learned once by rendering probe chats.

A "marker" is an added token, or any text like `<|end|>` or `[INST]`.
"""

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
_ASSISTANT_TEXT = re.compile("probe(?:answer|reason|call|0001)")
# Markers need not be tokens: a template given with --chat-template may bring its own.
_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class Frame:
    """The header that opens an assistant turn, and the markers that end one."""

    header: str  # opens an assistant turn, as "<|im_start|>assistant\n" does
    prefill: str  # what the generation prompt has after the header, such as "<think>\n"
    text_end: re.Pattern[str]  # the marker that ends a turn after its text
    call_end: re.Pattern[str]  # the marker that ends a turn after a tool call
    tool_prompt: str  # what the generation prompt has after a tool's result
    tool_lead: str  # the start of `tool_prompt` that is still printed once the answer follows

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

        # `lead` becomes what every kind of answer has between the user's text and its own.
        lead = prompt = _between(probe([PROBE_USER], prompt=True), "probeuser")
        for text in (single, double, reasoned, called):
            after_user = _between(text, "probeuser")
            if answer := _ASSISTANT_TEXT.search(after_user):
                lead = self.shared_start(lead, after_user[: answer.start()])
        after_earlier = _between(double, "probeanswer", "probelater")
        unprompted = _between(probe([PROBE_USER]), "probeuser")
        self.header = self._header(lead, unprompted, after_earlier)
        self.prefill = prompt[len(lead) :]

        after_last = _between(single, "probeanswer")
        self._trailing_prompt = ""
        if lead.startswith(unprompted):
            self._trailing_prompt = self._unasked_prompt(unprompted, after_last, after_earlier)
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
        """Return the common prefix of two texts, shortened so that it ends inside no marker."""
        size = shared_length(first, second)
        for text in (first, second):
            for match in self._marker.finditer(text):
                if match.start() < size < match.end():
                    size = match.start()
        return first[:size]

    def prompt_length(self, text: str) -> int:
        """Return how much of `text`, from its header on, the generation prompt supplies."""
        size = len(self.header)
        return size + len(self.shared_start(self.prefill, text[size:])) if self.prefill else size

    def _markers(self, text: str) -> list[str]:
        return self._marker.findall(text)

    def _header(self, lead: str, unprompted: str, after_earlier: str) -> str:
        """Return `lead` without the part that closes the user's turn."""
        header = lead[len(self.shared_start(lead, unprompted)) :].lstrip()
        if header:
            return header
        # The template prints the header whether or not a generation prompt is asked for.
        closing = self._marker.search(lead)
        if closing and self._markers(after_earlier)[:1] == [closing[0]]:
            return lead[closing.end() :].lstrip() or lead.lstrip()
        return lead.lstrip()

    def _unasked_prompt(self, unprompted: str, after_last: str, after_earlier: str) -> str:
        """Return the generation prompt, if the template ends every chat with it unasked, or ""."""
        shared = len(unprompted) - shared_length(unprompted[::-1], after_last[::-1])
        first = self._marker.search(unprompted, shared)
        if not first or unprompted[first.start() :].strip() in after_earlier:
            return ""
        closes_the_user = not self._markers(unprompted[: first.start()])
        return unprompted[first.end() if closes_the_user else first.start() :]

    def _without_prompt(self, tail: str) -> str:
        """Remove a generation prompt that the template has added to the end of a chat unasked."""
        if self._trailing_prompt.strip() and tail.endswith(self._trailing_prompt):
            return tail.removesuffix(self._trailing_prompt)
        return tail.rpartition(self.header)[0] if self.header and self.header in tail else tail

    def _text_ends(self, after_last: str, after_earlier: str) -> list[str]:
        """Return the markers that end an answer, from what follows a last and an earlier one."""
        closing = self._markers(self.shared_start(after_last, after_earlier))
        if closing:
            return closing[-1:]
        earlier = self._markers(after_earlier)
        if len(earlier) == 1 and earlier[0] not in self._tokens:
            earlier = []  # the user's header, which can stop the model only as a single token
        return self._markers(after_last)[:1] + earlier[:1]


def _between(text: str, start: str, end: str | None = None) -> str:
    """Return the text after `start`, up to `end` if that is given."""
    rest = text.partition(start)[2]
    return rest if end is None else rest.partition(end)[0]


def _any_of(markers: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
