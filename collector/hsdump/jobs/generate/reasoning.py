"""Telling a reply's chain of thought from its answer, by the markers of the model's template."""

import re
from dataclasses import dataclass
from typing import Self

from hsdump.prepare.chat.template import (
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_TOOLS,
    PROBE_USER,
    Template,
)
from hsdump.prepare.chat.tokenized import shared_length

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# Some templates never print a chain. Their markers are a pair of tags, such as <think></think>.
_TAG = re.compile(r"<[\w:]*(?:think|thought|reason)\w*>|\[THINK\]|<\|channel>")


@dataclass(frozen=True)
class ReplyParts:
    chain: str
    answer: str
    closed: bool = True  # False only if a chain of thought began and never ended


@dataclass(frozen=True)
class ChainMarkers:
    """What a model writes around its chain of thought and its answer."""

    opening: str = "<think>"
    closing: str = "</think>"
    after_chain: str = ""  # between `closing` and the answer, such as the header of a new message
    without_chain: str = ""  # before an answer that has no chain
    after_answer: tuple[str, ...] = ()

    @classmethod
    def of(cls, template: Template) -> Self:
        """Learn the markers from a template whose thinking is on."""

        def after_user(*answers: dict, tools: list | None = None) -> str:
            text = template.probe([PROBE_USER, *answers], tools, prompt=not answers)
            return text.partition("probeuser")[2]

        prompt, plain, reason = after_user(), after_user(PROBE_ANSWER), "probereason"
        reasoned = after_user(PROBE_ANSWER | {"reasoning_content": reason})
        is_printed = reason in reasoned
        if not is_printed:  # some templates print it only before a tool call
            reasoned = after_user(PROBE_CALL | {"reasoning_content": reason}, tools=PROBE_TOOLS)
        lead, _, rest = reasoned.partition(reason)
        middle = rest.partition("probeanswer")[0]
        opening = lead[shared_length(lead, prompt) :].strip()
        openings, closing = [opening] if opening else _MARKER.findall(lead), _MARKER.search(middle)
        if not (openings and closing):
            return cls()
        header, _, end = plain.partition("probeanswer")
        return cls(
            openings[-1],
            closing[0],
            middle[closing.end() :].strip() if is_printed else "",
            header[len(prompt) :].strip() if header.startswith(prompt) else "",
            tuple(_MARKER.findall(end)),
        )

    @property
    def gap(self) -> str:
        """What stands between `closing` and an answer that follows at once."""
        return self.after_chain or ("\n\n" if self.closing == "</think>" else "")

    def split(self, prompt: str, reply: str) -> ReplyParts:
        """Split a reply's text, which lacks its end token. The prompt may open the chain."""
        start = reply.lstrip()
        opened = next(reversed(_MARKER.findall(prompt[-64:])), "")
        opened = opened if prompt.rstrip().endswith(opened) else ""
        tag = _TAG.fullmatch(opened) or _TAG.match(start)
        if prompt.rstrip().endswith(self.opening) or start.startswith(self.opening):
            opening, closing = self.opening, self.closing
        elif tag:
            opening, closing = tag[0], _closing_tag(tag[0])
        else:
            has_header = self.without_chain and start.startswith(self.without_chain)
            answer = start.removeprefix(self.without_chain) if has_header else reply
            return ReplyParts("", self._without_end(answer))
        chain, end, answer = start.removeprefix(opening).partition(closing)
        answer = answer.lstrip("\n").removeprefix(self.after_chain)
        return ReplyParts(chain.strip("\n"), self._without_end(answer), bool(end))

    def _without_end(self, answer: str) -> str:
        for marker in reversed(self.after_answer):
            answer = answer.removesuffix(marker)
        return answer


def _closing_tag(tag: str) -> str:
    return f"<{tag[2:-1]}|>" if tag.startswith("<|") else f"{tag[0]}/{tag[1:]}"
