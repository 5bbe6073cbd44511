"""What a chat has and its rendered text lacks, as notes. Templates drop things without an error."""

import re
from collections.abc import Iterator
from typing import Any

from hsdump.prepare.chat.sentinels import CALL, REASONING, TEXT, Located
from hsdump.prepare.chat.spans import turn_runs
from hsdump.prepare.chat.template import Template
from hsdump.prepare.rows.conversation import Chat, native_keys
from hsdump.prepare.rows.fields import leaves
from hsdump.prepare.rows.unused import unused_fields
from hsdump.store.dump.notes import unused_note

_PLAIN_WORD = re.compile("[A-Za-z0-9]+")  # which no way of quoting or escaping changes


def left_out(
    template: Template, chat: Chat, text: str, located: Located, *, is_one_turn: bool
) -> list[str]:
    """With `is_one_turn`, the earlier answers have conversations of their own."""
    shown = {(anchor.turn, anchor.kind) for anchor in located.anchors}
    calls = _call_texts(text, located)
    notes = {*_of_tools(template, chat, text), *_of_native_fields(template, chat, text)}
    for turn, message in enumerate(chat.messages):
        content = message["content"]
        if turn in located.unmarked:
            continue
        if message["role"] == "assistant":
            if is_one_turn and turn < len(chat.messages) - 1:
                continue
            thought, _, content = content.rpartition("</think>")
            has_thought = thought.replace("<think>", "").strip() or "reasoning_content" in message
            if has_thought and (turn, REASONING) not in shown:
                notes.add("dropped_reasoning")
            for number, call in enumerate(message.get("tool_calls", ())):
                notes.update(_of_call(call["function"], calls.get((turn, number))))
        if (turn, TEXT) not in shown and content.strip():
            notes.add("dropped_turn")
    return sorted(notes)


def _call_texts(text: str, located: Located) -> dict[tuple[int, int], str]:
    """By turn and number, the text around each call that is shown, up to the neighbouring turns."""
    runs, texts = turn_runs(located), dict[tuple[int, int], str]()
    for at, run in enumerate(runs):
        if calls := [anchor for anchor in run if anchor.kind == CALL]:
            start = runs[at - 1][-1].position if at else 0
            around = text[start : runs[at + 1][0].position if at + 1 < len(runs) else None]
            texts |= {(call.turn, call.number): around for call in calls}
    return texts


def _of_call(function: dict[str, Any], text: str | None) -> Iterator[str]:
    keys = list(function["arguments"]) if isinstance(function["arguments"], dict) else []
    if text is None:
        yield "dropped_tool_call"
    elif not _has_all(text, [function, keys]):
        yield "dropped_argument"


def _of_tools(template: Template, chat: Chat, text: str) -> Iterator[str]:
    if not chat.tools:
        return
    functions = [tool.get("function", {}) for tool in chat.tools]
    texts = [[function.get("name"), function.get("description")] for function in functions]
    if not _has_all(text, texts) or template.probe(chat.messages) == text:
        yield "dropped_tools"


def _of_native_fields(template: Template, chat: Chat, text: str) -> Iterator[str]:
    """The template knows these names, but may look for them only on another role's turn."""
    for key in {key for message in chat.messages for key in native_keys(message)}:
        for role in {message["role"] for message in chat.messages if key in message}:
            holders = [m for m in chat.messages if m["role"] == role and key in m]
            without = [
                {k: v for k, v in m.items() if k != key} if m["role"] == role else m
                for m in chat.messages
            ]
            if template.probe(without, chat.tools) == text:
                spare = [(f"turn.{key}", message[key]) for message in holders]
                yield from map(unused_note, unused_fields(spare, text))


def _has_all(text: str, values: Any) -> bool:
    """Whether the first and the last word of each string and whole number are in the text."""
    for leaf in leaves(values):
        words = _PLAIN_WORD.findall(str(leaf)) if type(leaf) in (str, int) else []
        if words and not (words[0] in text and words[-1] in text):
            return False
    return True
