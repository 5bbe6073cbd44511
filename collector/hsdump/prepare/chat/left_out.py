"""Finding the parts of a chat that its template silently leaves out of the rendered text."""

import re
from collections.abc import Iterator
from typing import Any

from hsdump.prepare.chat.sentinels import CALL, REASONING, TEXT, Located
from hsdump.prepare.chat.spans import turn_runs
from hsdump.prepare.chat.template import Template
from hsdump.prepare.rows.conversation import Chat, native_keys, trained_turns
from hsdump.prepare.rows.fields import leaves
from hsdump.prepare.rows.unused import unused_notes
from hsdump.store.dump.notes import DROPPED_REASONING

_PLAIN_WORD = re.compile("[A-Za-z0-9]+")  # no quoting or escaping changes such a word


def left_out(template: Template, chat: Chat, text: str, located: Located) -> list[str]:
    """Return a note for each kind of loss."""
    shown = {(anchor.turn, anchor.kind) for anchor in located.anchors}
    calls = _call_texts(text, located)
    notes = {*_tool_notes(template, chat, text), *_native_field_notes(template, chat, text)}
    # No answer rests on what comes after it.
    last_turn = max(trained_turns(chat.messages), default=len(chat.messages))
    for turn, message in enumerate(chat.messages[: last_turn + 1]):
        content = message["content"]
        if turn in located.unmarked:
            continue
        if message["role"] == "assistant":
            for number, call in enumerate(message.get("tool_calls", ())):
                notes.update(_call_notes(call["function"], calls.get((turn, number))))
            if chat.is_one_turn and turn < last_turn:
                continue  # the model, too, saw no more of its earlier answers than this
            thought, _, content = content.rpartition("</think>")
            has_thought = thought.replace("<think>", "").strip() or "reasoning_content" in message
            if has_thought and (turn, REASONING) not in shown:
                notes.add(DROPPED_REASONING)
        if (turn, TEXT) not in shown and content.strip():
            notes.add("dropped_turn")
    return sorted(notes)


def _call_texts(text: str, located: Located) -> dict[tuple[int, int], str]:
    """Map the turn and number of each rendered call to the text between the turns around it."""
    runs, texts = turn_runs(located), dict[tuple[int, int], str]()
    for at, run in enumerate(runs):
        calls = [anchor for anchor in run if anchor.kind == CALL]
        if calls:
            start = runs[at - 1][-1].position if at else 0
            end = runs[at + 1][0].position if at + 1 < len(runs) else None
            around = text[start:end]
            texts |= {(call.turn, call.number): around for call in calls}
    return texts


def _call_notes(function: dict[str, Any], text: str | None) -> Iterator[str]:
    keys = list(function["arguments"]) if isinstance(function["arguments"], dict) else []
    if text is None:
        yield "dropped_tool_call"
    elif not _has_all(text, [function, keys]):
        yield "dropped_argument"


def _tool_notes(template: Template, chat: Chat, text: str) -> Iterator[str]:
    if not chat.tools:
        return
    functions = [tool.get("function", {}) for tool in chat.tools]
    texts = [[function.get("name"), function.get("description")] for function in functions]
    if not _has_all(text, texts) or template.probe(chat.messages) == text:
        yield "dropped_tools"


def _native_field_notes(template: Template, chat: Chat, text: str) -> Iterator[str]:
    """Yield notes for native fields that the template reads only on another role's turns."""
    for key in {key for message in chat.messages for key in native_keys(message)}:
        for role in {message["role"] for message in chat.messages if key in message}:
            holders = [m for m in chat.messages if m["role"] == role and key in m]
            without = [
                {k: v for k, v in m.items() if k != key} if m["role"] == role else m
                for m in chat.messages
            ]
            if template.probe(without, chat.tools) == text:
                spare = [(f"turn.{key}", message[key]) for message in holders]
                yield from unused_notes(spare, text)


def _has_all(text: str, values: Any) -> bool:
    """Whether the first and the last word of each string and whole number are in the text."""
    for leaf in leaves(values):
        words = _PLAIN_WORD.findall(str(leaf)) if type(leaf) in (str, int) else []
        if words and not (words[0] in text and words[-1] in text):
            return False
    return True
