"""From a row, in any known shape, to its id and its conversation."""

import json
import reprlib
from typing import Any

import numpy as np

from hsdump.inputs.conversation import Chat, RowError, Tokens, is_answer, unsupported
from hsdump.inputs.options import InputOptions
from hsdump.inputs.turns import fields, read_tools, read_turn, read_turns, refuse_media, unpacked

__all__ = ["Chat", "RowError", "Tokens", "parse_row", "row_id"]

_PAIR = ("user", "assistant")


class _Columns:
    """A row's values by column name, in any letter case."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data
        self.found = fields(data)

    def get(self, chosen: str | None, *usual: str) -> Any:
        """The value in the column that a flag chose, or else in the first usual one in use."""
        if chosen is not None:
            value = self.found.get(chosen.strip().lower())
            return value if value is None else self._data.get(chosen, value)
        for name in usual:
            if self.found.get(name, "") not in ("", []):
                return self.found[name]
        return next((self.found[name] for name in usual if name in self.found), None)


def row_id(data: dict[str, Any], options: InputOptions) -> str | None:
    columns = _Columns(data)
    names = [options.id_column] if options.id_column else ["conversation_id", "uuid", "id"]
    value = next((value for value in map(columns.get, names) if value is not None), None)
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a column of integers with gaps comes back from pandas as floats
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()


def parse_row(
    data: dict[str, Any],
    options: InputOptions,
    *,
    need_answer: bool = True,
    use_ids: bool = True,
) -> Chat | Tokens:
    """Given token ids win over messages, unless `use_ids` is off. Raises RowError."""
    columns = _Columns(data)
    named_text = options.messages_column or options.prompt_column or options.response_column
    if use_ids and (options.input_ids_column or not named_text):
        ids = unpacked(columns.get(options.input_ids_column, "input_ids"))
        if ids not in (None, "", []):
            return _tokens(ids, unpacked(columns.get(options.loss_mask_column, "loss_mask")))
    messages = _messages(columns, options)
    if not messages:
        raise RowError(
            "empty",
            f"no turns or tokens in the columns {reprlib.repr(list(data))}; name the right ones "
            "with --messages-column, or --prompt-column and --response-column",
        )
    refuse_media(columns.found, "the row")
    system = columns.get(options.system_column, "system", "system_prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, _turn("system", system))
    if need_answer and not any(map(is_answer, messages)):
        raise RowError(
            "no_assistant",
            "no assistant turn has text or a tool call; `hsdump generate` can write the answers",
        )
    return Chat(messages, read_tools(columns.get(options.tools_column, "tools", "functions")))


def _messages(columns: _Columns, options: InputOptions) -> list[dict[str, Any]]:
    if options.messages_column or not (options.prompt_column or options.response_column):
        turns = columns.get(options.messages_column, "messages", "conversations", "conversation")
        if turns not in (None, "", []):
            return read_turns(turns)
        if options.messages_column and not options.prompt_column:
            return []
    prompt = columns.get(options.prompt_column, "prompt", "instruction")
    answer = columns.get(options.response_column, "response", "completion", "output")
    if prompt is None or prompt == []:
        return []
    messages = _side("user", prompt)
    if prompt is columns.found.get("instruction"):  # Alpaca, and Dolly with its context
        extra = _turn("user", columns.get(None, "input", "context") or "")["content"]
        texts = (messages[-1]["content"], extra)
        messages[-1]["content"] = "\n\n".join(text for text in texts if text.strip())
    earlier = _history(unpacked(columns.found.get("history")) or [])
    return earlier + messages + ([] if answer is None else _side("assistant", answer))


def _history(history: Any) -> list[dict[str, Any]]:
    """Earlier turns, as such or as pairs of a prompt and its answer."""
    if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        return [_turn(role, pair[at]) for pair in history for at, role in enumerate(_PAIR)]
    return read_turns(history)


def _side(role: str, value: Any) -> list[dict[str, Any]]:
    """A prompt or a response is a text or, as TRL writes them, a list of turns."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and fields(first).keys() & {"role", "from"}:
        return read_turns(value if isinstance(value, list) else [value])
    return [_turn(role, value)]


def _turn(role: str, content: Any) -> dict[str, Any]:
    return read_turn({"role": role, "content": content}, f"the {role} text")


def _tokens(ids: Any, mask: Any) -> Tokens:
    input_ids = _integers(ids, "input_ids", 2**31 - 1, kinds="iuf").astype(np.int32)
    if mask is None:
        return Tokens(input_ids, None)
    loss_mask = _integers(mask, "loss_mask", 1, kinds="iufb").astype(np.uint8)
    if len(loss_mask) != len(input_ids):
        raise unsupported(
            f"loss_mask has {len(loss_mask)} entries for {len(input_ids)} input_ids; "
            "give one for each token"
        )
    return Tokens(input_ids, loss_mask)


def _integers(value: Any, name: str, most: int, *, kinds: str) -> np.ndarray:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # a batch of one, as tokenizers return it
    # Checked first: NumPy would widen every entry to the longest string among them.
    if isinstance(value, list) and set(map(type, value)) <= {int, float, bool}:
        array = np.array(value)
        if array.dtype.kind in kinds and np.all(
            (array >= 0) & (array <= most) & (array == np.floor(array))
        ):
            return array
    raise unsupported(f"{name} must be a list of whole numbers from 0 to {most}; mend the row")
