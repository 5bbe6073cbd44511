"""From the many ways to write tools and their calls to OpenAI's."""

import contextlib
import reprlib
from typing import Any

from hsdump.prepare.rows.conversation import Message, unsupported
from hsdump.prepare.rows.fields import Fields, check_unicode, unpacked
from hsdump.prepare.rows.records import parse_json
from hsdump.prepare.rows.unused import is_metadata

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")


def read_calls(value: Any, where: str, unused: list[str]) -> list[dict[str, Any]]:
    """A key that is left over may be an argument, so it is added to `unused`."""
    value = unpacked(value) or []
    return [_call(call, where, unused) for call in (value if isinstance(value, list) else [value])]


def _call(given: Any, where: str, unused: list[str]) -> dict[str, Any]:
    call = Fields(given)
    function = Fields(call.take("function")) if "function" in call.found else call
    name = function.take("name")
    if not isinstance(name, str) or not name.strip():
        raise unsupported(f"{where} has a tool call without a function name; add it")
    arguments = _arguments(function.take(None, "arguments", "parameters", "args", "input"))
    left = {key for key, value in (call.left | function.left).items() if value not in ("", [], {})}
    unused += [f"turn.tool_calls.{key}" for key in left if not is_metadata(key)]
    call_id = call.get(None, "id", "call_id")
    own = {} if call_id is None else {"id": str(call_id)}
    return own | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(given: Any) -> Any:
    value = given
    while isinstance(value, str) and value.lstrip().startswith('"'):  # encoded once too often
        with contextlib.suppress(ValueError):
            value = parse_json(value)
            continue
        break
    if (value := unpacked(value)) in (None, ""):
        return {}
    return value if isinstance(value, dict) else given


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
        if schema := next((key for key in _SCHEMA_KEYS if function.get(key) is not None), None):
            function = dict(
                ("parameters", unpacked(item)) if key == schema else (key, item)
                for key, item in function.items()
                if key == schema or key != "parameters"
            )
        if "function" in tool:
            tool = tool | {"function": function}
        elif "name" in tool:
            function = {key: item for key, item in function.items() if key != "type"}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    check_unicode(tools, "the tool list")
    return tools


def drop_filler(tools: list[dict[str, Any]], messages: list[Message]) -> None:
    """A table gives each tool the properties of all others, as nulls, and its calls too."""
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    for function in (tool["function"] for tool in tools if "function" in tool):
        own = [call for call in calls if call["name"] == function.get("name")]
        schema = function.get("parameters")
        for call in own:
            call["arguments"] = _real_arguments(call["arguments"], schema)
        if schema:
            function["parameters"] = _real_schema(schema)


def _real_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    real = schema | ({"items": _real_schema(schema["items"])} if "items" in schema else {})
    if isinstance(properties := schema.get("properties"), dict):
        real["properties"] = {k: _real_schema(v) for k, v in properties.items() if v is not None}
    return real


def _real_arguments(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_real_arguments(item, schema.get("items")) for item in value]
    if not isinstance(value, dict) or not isinstance(properties := schema.get("properties"), dict):
        return value
    return {
        key: _real_arguments(item, properties.get(key))
        for key, item in value.items()
        if item is not None or properties.get(key, {}) is not None
    }
