"""Adapting a chat to its template, so that no tag is printed twice and every result has a call."""

import functools
import itertools
import re
from dataclasses import replace

from hsdump.prepare.chat.sentinels import no_mask
from hsdump.prepare.chat.template import (
    MAX_CACHED_TEMPLATES,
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
_THINK_OPENING = re.compile(r"\s*<think>\n?")
_TAGGED = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_]+\])(.*)(<[^<>\s]+>|\[/[A-Z_]+\])\s*", re.S)


def fit(template: Template, chat: Chat) -> tuple[Chat, list[str]]:
    """Return the chat to render, and notes on what was changed."""
    if chat.is_plain:
        return chat, []
    messages, notes = fit_results(template, chat.messages)
    one_block = _quirks(template).with_one_think_block
    messages = [one_block(m) if m["role"] == "assistant" else m for m in messages]
    return replace(chat, messages=messages), notes


def fit_results(template: Template, given: list[Message]) -> tuple[list[Message], list[str]]:
    """Like `fit`, but only for tool results: link them to calls, and remove doubled tags."""
    messages, notes = [], []
    for message in _link_results(given):
        if message["role"] == "tool":
            untagged = _quirks(template).untagged(message["content"])
            if untagged:
                message, notes = message | {"content": untagged}, ["tagged_result"]
        messages.append(message)
    return messages, notes


def _link_results(messages: list[Message]) -> list[Message]:
    """Give each result that names no call the name and id of the first unanswered call."""
    linked, open_calls = [], []
    for message in messages:
        if message["role"] != "tool":
            open_calls = list(message.get("tool_calls", ()))
        elif open_calls:
            call_id, name = message.get("tool_call_id"), message.get("name")
            by_id = (c for c in open_calls if c.get("id", "") == call_id)
            by_name = (c for c in open_calls if c["function"]["name"] == name)
            call = next(itertools.chain(by_id, by_name, open_calls))
            open_calls.remove(call)
            if call_id is None and name is None:
                link = {"tool_call_id": call["id"]} if "id" in call else {}
                message = message | {"name": call["function"]["name"]} | link
        linked.append(message)
    return linked


class _TemplateQuirks:
    """The tags that a template itself adds to reasoning and results, learned from probe chats."""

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
        """Return an answer in the form for which the template prints one <think> block."""
        reasoning, content = message.get("reasoning_content", ""), message["content"]
        if "think>" in reasoning:
            reasoning = (
                _THINK_OPENING.sub("", reasoning, count=1)
                if _THINK_OPENING.match(reasoning)
                else reasoning
            )
            reasoning = reasoning.rstrip().removesuffix("</think>").strip("\n")
            message = _with_reasoning(message, reasoning)
        if "</think>" not in content:
            if self._opens_a_block and _THINK_OPENING.match(content):
                raise unsupported(
                    "an answer's <think> is never closed, so the template would add a second one; "
                    "mend or remove the row"
                )
            return message
        block = _THINK_BLOCK.match(content)
        if not block:
            return message
        inline = (block[1] or block[2] or "").strip("\n")
        if self._doubles_block or (self._prints_reasoning and (reasoning or self._doubles_opening)):
            texts = [reasoning, inline] if inline.strip() not in reasoning else [reasoning]
            return _with_reasoning(
                _drop_start(message, block.end()), "\n".join(filter(None, texts))
            )
        if reasoning.strip() in inline:
            message = _with_reasoning(message, "")
        opening = _THINK_OPENING.match(content)
        return _drop_start(message, opening.end()) if opening and self._doubles_opening else message

    def untagged(self, result: str) -> str | None:
        """Return the result without its outer tags if the template adds those too, else None."""
        match = _TAGGED.fullmatch(result)
        if match and match[1] in self._before_result and match[3] in self._after_result:
            return match[2].strip("\n")
        return None


_quirks = functools.lru_cache(maxsize=MAX_CACHED_TEMPLATES)(_TemplateQuirks)


def _with_reasoning(message: Message, reasoning: str) -> Message:
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"reasoning_content": reasoning} if reasoning.strip() else rest


def _drop_start(message: Message, start: int) -> Message:
    """Return the message without the first `start` characters of its content."""
    shortened = message | {"content": message["content"][start:]}
    ranges = [[first - start, end - start] for first, end in message.get("untrained", ())]
    if ranges:
        if ranges[0][0] < 0:
            raise no_mask("a range that is not to be trained lies in a think block")
        shortened["untrained"] = ranges
    return shortened
