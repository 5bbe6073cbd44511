"""Rows with a prompt and its response, Alpaca's among them."""

from typing import Any

from hsdump.inputs.forms.base import Columns, RowForm, Turns
from hsdump.inputs.options import InputOptions
from hsdump.inputs.turns import fields, read_turns, text_turn, unpacked

_PAIR = ("user", "assistant")


class PromptForm(RowForm):
    name, rank = "prompt", 30

    def read(self, columns: Columns, options: InputOptions) -> Turns | None:
        if options.messages_column and not options.prompt_column:
            return None
        prompt = columns.get(options.prompt_column, "prompt", "instruction")
        answer = columns.get(options.response_column, "response", "completion", "output")
        if prompt is None or prompt == []:
            return None
        messages = _side("user", prompt)
        if prompt is columns.found.get("instruction"):  # Alpaca, and Dolly with its context
            extra = text_turn("user", columns.get(None, "input", "context") or "")["content"]
            texts = (messages[-1]["content"], extra)
            messages[-1]["content"] = "\n\n".join(text for text in texts if text.strip())
        earlier = _history(unpacked(columns.found.get("history")) or [])
        return earlier + messages + ([] if answer is None else _side("assistant", answer))


def _history(history: Any) -> list[dict[str, Any]]:
    """Earlier turns, as such or as pairs of a prompt and its answer."""
    if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        return [text_turn(role, pair[at]) for pair in history for at, role in enumerate(_PAIR)]
    return read_turns(history)


def _side(role: str, value: Any) -> list[dict[str, Any]]:
    """A prompt or a response is a text or, as TRL writes them, a list of turns."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and fields(first).keys() & {"role", "from"}:
        return read_turns(value if isinstance(value, list) else [value])
    return [text_turn(role, value)]
