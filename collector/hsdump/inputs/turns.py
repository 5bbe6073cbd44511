"""From the many ways to write turns and tools to the one that `Chat` holds."""

import json
import math
import re
import reprlib
from itertools import zip_longest
from typing import Any

from hsdump.inputs.conversation import RowError, unsupported
from hsdump.inputs.records import parse_json

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    "system": "system",
    "tool": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_PLAIN_KEYS = frozenset({"role", "content", "from", "value"})
_TURN_KEYS = _PLAIN_KEYS | {"name", "tool_call_id", "weight", *_REASONING_KEYS}
_SURROGATE = re.compile("[\ud800-\udfff]")


def fields(data: dict[str, Any]) -> dict[str, Any]:
    """Keys in lower case, and no nulls. NaN is how pandas writes a null."""
    found: dict[str, Any] = {}
    for key, value in data.items():
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            name = key.strip().lower()
            if name == key or name not in found:
                found[name] = value
    return found


def unpacked(value: Any) -> Any:
    """Tables often hold a list or an object as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return parse_json(value)
        except ValueError:
            pass
    return value


def _object(value: Any) -> dict[str, Any]:
    """The fields of a turn or a call, and none if it is not an object."""
    if not isinstance(value, dict) and not isinstance(value := unpacked(value), dict):
        return {}
    return fields(value)


def refuse_media(found: dict[str, Any], where: str) -> None:
    for key in _MEDIA_KEYS:
        if key in found and found[key] and found[key] is not True:
            raise unsupported(f"{where} has {key!r}, and only text can be dumped; remove the row")


def check_unicode(value: Any, where: str) -> None:
    if isinstance(value, str):
        if not value.isascii() and (match := _SURROGATE.search(value)):
            raise unsupported(
                f"{where} has the lone surrogate {match[0]!a}: half a character, or a byte "
                "that is not UTF-8; mend the text, or save the file as UTF-8"
            )
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_unicode(item, where)


def read_turns(value: Any) -> list[dict[str, Any]]:
    value = unpacked(value)
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        # `datasets` once stored a list of structs as a struct of lists.
        value = [dict(zip(value, turn, strict=True)) for turn in zip_longest(*value.values())]
    if not isinstance(value, list):
        raise RowError("empty", f"the turns are {reprlib.repr(value)}; give them as a list")
    return [read_turn(turn, f"turn {index}") for index, turn in enumerate(value)]


def read_turn(turn: Any, where: str) -> dict[str, Any]:
    if type(turn) is dict and len(turn) == 2:  # the usual turn, without the cost of the rest
        name, text = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if type(text) is str and type(name) is str and name in _ROLES:
            check_unicode(text, where)
            return {"role": _ROLES[name], "content": text}
    found = _object(turn)
    given = found.get("role", found.get("from"))
    role = _ROLES.get(given.strip().lower()) if isinstance(given, str) else None
    if role is None:
        what = "no role" if given is None else f"the role {reprlib.repr(given)}"
        raise RowError("unknown_role", f"{where} has {what}; use system, user, assistant or tool")
    content = found.get("content", found.get("value", found.get("text", "")))
    if role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": role, "content": _text(content, where)}
    if not found.keys() <= _PLAIN_KEYS:
        message |= _extras(found, role, where)
    for value in message.values():
        check_unicode(value, where)
    return message


def _extras(found: dict[str, Any], role: str, where: str) -> dict[str, Any]:
    refuse_media(found, where)
    extras: dict[str, Any] = {
        key: str(found[key]) for key in ("name", "tool_call_id") if found.get(key, "") != ""
    }
    if role == "assistant":
        reasoning = next((found[key] for key in _REASONING_KEYS if found.get(key)), "")
        if (reasoning := _text(reasoning, where)).strip():
            extras["reasoning_content"] = reasoning
        if calls := unpacked(found.get("tool_calls") or found.get("function_call")):
            calls = calls if isinstance(calls, list) else [calls]
            extras["tool_calls"] = [_call(call, where) for call in calls]
        if found.get("weight") == 0:
            extras["weight"] = 0
    has_text = found.keys() & {"content", "value", "text"} or "tool_calls" in extras
    if not has_text and (unknown := sorted(key for key in found.keys() - _TURN_KEYS if found[key])):
        raise unsupported(f"{where} has {unknown[0]!r} but no 'content'; put its text there")
    return extras


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value of its own rather than content parts."""
    return not isinstance(content, str) and not any(
        isinstance(item, dict) and fields(item).keys() & {"type", *_MEDIA_KEYS}
        for item in (content if isinstance(content, list) else [content])
    )


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    return "\n".join(_part(part, where) for part in parts)


def _part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    found = fields(part) if isinstance(part, dict) else {}
    kind = found.get("type", "text")
    if str(kind).lower() not in _TEXT_PARTS:
        raise unsupported(
            f"{where} has a part of type {reprlib.repr(kind)}, and only text can be dumped; "
            "remove the row"
        )
    refuse_media(found, where)
    if not isinstance(found.get("text"), str):
        raise unsupported(f"{where} has {reprlib.repr(part)} in place of text; give a string")
    return found["text"]


def _call(call: Any, where: str) -> dict[str, Any]:
    found = _object(call)
    function = _object(found.get("function", found))
    name = function.get("name")
    if not isinstance(name, str) or not name.strip():
        raise unsupported(f"{where} has a tool call without a function name; add it")
    given = function.get("arguments", function.get("parameters", function.get("args", {})))
    arguments = unpacked(given)
    if not isinstance(arguments, dict):
        arguments = {} if given == "" else given
    call_id = {"id": str(found["id"])} if "id" in found else {}
    return call_id | {"type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Key order is kept: templates print a tool as JSON."""
    value = unpacked(value)
    if not value:
        return None
    tools = []
    for tool in map(unpacked, value if isinstance(value, list) else [value]):
        function = unpacked(tool.get("function", tool)) if isinstance(tool, dict) else None
        if not isinstance(function, dict):
            raise unsupported(f"the tool {reprlib.repr(tool)} is not a JSON schema; give an object")
        if "parameters" in function:
            function = function | {"parameters": unpacked(function["parameters"])}
        if "function" in tool:
            tool = tool | {"function": function}
        elif "name" in tool:
            function = {key: item for key, item in function.items() if key != "type"}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    check_unicode(tools, "the tool list")
    return tools


def text_turn(role: str, content: Any) -> dict[str, Any]:
    return read_turn({"role": role, "content": content}, f"the {role} text")
