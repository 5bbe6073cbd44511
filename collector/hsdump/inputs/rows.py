"""From a row, in any known form, to its id and its conversation."""

import json
import reprlib
from typing import Any

from hsdump.inputs.conversation import Chat, RowError, Tokens, is_answer
from hsdump.inputs.forms.base import Columns, ranked_forms
from hsdump.inputs.options import InputOptions
from hsdump.inputs.turns import (
    read_tools,
    refuse_media,
    text_turn,
)


def row_id(data: dict[str, Any], options: InputOptions) -> str | None:
    columns = Columns(data)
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
    columns = Columns(data)
    forms = (form for form in ranked_forms() if use_ids or not form.is_tokenized)
    readings = (form.read(columns, options) for form in forms)
    messages = next((found for found in readings if found is not None), None)
    if isinstance(messages, Tokens):
        return messages
    if not messages:
        raise RowError(
            "empty",
            f"no turns or tokens in the columns {reprlib.repr(list(data))}; name the right ones "
            "with --messages-column, or --prompt-column and --response-column",
        )
    refuse_media(columns.found, "the row")
    system = columns.get(options.system_column, "system", "system_prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, text_turn("system", system))
    if need_answer and not any(map(is_answer, messages)):
        raise RowError(
            "no_assistant",
            "no assistant turn has text or a tool call; `hsdump generate` can write the answers",
        )
    return Chat(messages, read_tools(columns.get(options.tools_column, "tools", "functions")))
