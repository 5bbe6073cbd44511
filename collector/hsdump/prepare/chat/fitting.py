"""Fitting a chat to its template, so that nothing is printed twice or under no name."""

import functools
import itertools
import re
from dataclasses import replace

from hsdump.prepare.chat.sentinels import no_mask
from hsdump.prepare.chat.template import (
    MOST_TEMPLATES,
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_RESULT,
    PROBE_TOOLS,
    PROBE_USER,
    Template,
)
from hsdump.prepare.rows.conversation import Chat, Message, unsupported

# The opening tag may be missing, where the generation prompt supplied it.
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*|((?:(?!<think>).)*?)</think>\n\s*", re.S)
_OPENING = re.compile(r"\s*<think>\n?")
_TAGGED = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_]+\])(.*)(<[^<>\s]+>|\[/[A-Z_]+\])\s*", re.S)


def fit(template: Template, chat: Chat) -> tuple[Chat, list[str]]:
    """The chat to render, and notes on what was changed."""
    if chat.is_plain:
        return chat, []
    messages, notes = fit_results(template, chat.messages)
    one_block = _habits(template).with_one_think_block
    messages = [one_block(m) if m["role"] == "assistant" else m for m in messages]
    return replace(chat, messages=messages), notes


def fit_results(template: Template, given: list[Message]) -> tuple[list[Message], list[str]]:
    messages, notes = [], []
    for message in _linked(given):
        if message["role"] == "tool" and (bare := _habits(template).untagged(message["content"])):
            message, notes = message | {"content": bare}, ["tagged_result"]
        messages.append(message)
    return messages, notes


def _linked(messages: list[Message]) -> list[Message]:
    """A result that names no call answers the first one that is still open."""
    linked, calls = [], []
    for message in messages:
        if message["role"] != "tool":
            calls = list(message.get("tool_calls", ()))
        elif calls:
            own = message.get("tool_call_id"), message.get("name")
            by_id = (c for c in calls if c.get("id", "") == own[0])
            by_name = (c for c in calls if c["function"]["name"] == own[1])
            calls.remove(call := next(itertools.chain(by_id, by_name, calls)))
            if own == (None, None):
                link = {"tool_call_id": call["id"]} if "id" in call else {}
                message = message | {"name": call["function"]["name"]} | link
        linked.append(message)
    return linked


class _Habits:
    """What a template adds of its own to reasoning and results, learned from probe chats."""

    def __init__(self, template: Template) -> None:
        def answer(**fields: str) -> str:
            return template.probe([PROBE_USER, PROBE_ANSWER | fields]).partition("probeuser")[2]

        self._prints_reasoning = "probereason" in answer(reasoning_content="probereason")
        inline = answer(content="<think>\nprobereason\n</think>\n\nprobeanswer")
        self._opens_a_block = "<think>" in answer()
        self._doubles_opening = inline.count("<think>") > 1
        self._doubles_block = inline.count("</think>") > 1
        answered = template.probe([PROBE_USER, PROBE_CALL, PROBE_RESULT], PROBE_TOOLS)
        before, _, self._after_result = answered.partition("proberesult")
        self._before_result = re.split("probeuser|probevalue", before)[-1]

    def with_one_think_block(self, message: Message) -> Message:
        chain, content = message.get("reasoning_content", ""), message["content"]
        if "think>" in chain:
            chain = _OPENING.sub("", chain, count=1) if _OPENING.match(chain) else chain
            chain = chain.rstrip().removesuffix("</think>").strip("\n")
            message = _with_reasoning(message, chain)
        if "</think>" not in content:
            if self._opens_a_block and _OPENING.match(content):
                raise unsupported(
                    "an answer's <think> is never closed, so the template would add a second one; "
                    "mend or remove the row"
                )
            return message
        if not (block := _THINK_BLOCK.match(content)):
            return message
        inline = (block[1] or block[2] or "").strip("\n")
        if self._doubles_block or (self._prints_reasoning and (chain or self._doubles_opening)):
            chains = [chain, inline] if inline.strip() not in chain else [chain]
            return _with_reasoning(_from(message, block.end()), "\n".join(filter(None, chains)))
        if chain.strip() in inline:
            message = _with_reasoning(message, "")
        opening = _OPENING.match(content)
        return _from(message, opening.end()) if opening and self._doubles_opening else message

    def untagged(self, result: str) -> str | None:
        """The result without its outer tags, if those are the ones that the template adds."""
        match = _TAGGED.fullmatch(result)
        if match and match[1] in self._before_result and match[3] in self._after_result:
            return match[2].strip("\n")
        return None


_habits = functools.lru_cache(maxsize=MOST_TEMPLATES)(_Habits)


def _with_reasoning(message: Message, chain: str) -> Message:
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"reasoning_content": chain} if chain.strip() else rest


def _from(message: Message, start: int) -> Message:
    """The message without the first characters of its content."""
    ranges = [[first - start, end - start] for first, end in message.get("untrained", ())]
    if ranges and ranges[0][0] < 0:
        raise no_mask("a range that is not to be trained lies in a think block")
    return (
        message
        | {"content": message["content"][start:]}
        | ({"untrained": ranges} if ranges else {})
    )
