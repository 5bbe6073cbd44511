"""Converting the many ways to write tools and tool calls to OpenAI's."""

import contextlib
import reprlib
from typing import Any

from hsdump.prepare.rows.conversation import Message, unsupported
from hsdump.prepare.rows.fields import Fields, check_unicode, unpacked
from hsdump.prepare.rows.records import parse_json
from hsdump.prepare.rows.unused import is_metadata
from hsdump.store.dump.notes import UNUSED_CONTEXT, field_note

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")


def read_calls(value: Any, where: str, notes: list[str]) -> list[dict[str, Any]]:
    """Read tool calls. A key that is left over may be an argument, so it adds to `notes`."""
    value = unpacked(value) or []
    return [_call(call, where, notes) for call in (value if isinstance(value, list) else [value])]


def _call(given: Any, where: str, notes: list[str]) -> dict[str, Any]:
    call = Fields(given)
    function = Fields(call.take("function")) if "function" in call.found else call
    name = function.take("name")
    if not isinstance(name, str) or not name.strip():
        raise unsupported(f"{where} has a tool call without a function name; add it")
    arguments = _arguments(function.take(None, "arguments", "parameters", "args", "input"))
    left = {key for key, value in (call.left | function.left).items() if value not in ("", [], {})}
    paths = (f"turn.tool_calls.{key}" for key in left if not is_metadata(key))
    notes += (field_note(UNUSED_CONTEXT, path) for path in paths)
    call_id = call.get(None, "id", "call_id")
    with_id = {} if call_id is None else {"id": str(call_id)}
    return with_id | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(given: Any) -> Any:
    """Return a call's arguments as an object, or as given if they hold none."""
    value = given
    with contextlib.suppress(ValueError):
        while isinstance(value, str) and value.lstrip().startswith('"'):  # encoded more than once
            value = parse_json(value)
    value = unpacked(value)
    if value in (None, ""):
        return {}
    return value if isinstance(value, dict) else given


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Read tool definitions. The order of keys is kept, since templates print a tool as JSON."""
    value = unpacked(value)
    if not value:
        return None
    tools = []
    for tool in map(unpacked, value if isinstance(value, list) else [value]):
        function = unpacked(tool.get("function", tool)) if isinstance(tool, dict) else None
        if not isinstance(function, dict):
            raise unsupported(f"the tool {reprlib.repr(tool)} is not a JSON schema; give an object")
        schema = next((key for key in _SCHEMA_KEYS if function.get(key) is not None), None)
        if schema:  # it becomes `parameters`, in the same position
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


def drop_null_properties(tools: list[dict[str, Any]], messages: list[Message]) -> None:
    """Remove the nulls with which a table pads each tool and call to the keys of all others."""
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    for function in (tool["function"] for tool in tools if "function" in tool):
        its_calls = [call for call in calls if call["name"] == function.get("name")]
        schema = function.get("parameters")
        for call in its_calls:
            call["arguments"] = _clean_arguments(call["arguments"], schema)
        if schema:
            function["parameters"] = _clean_schema(schema)


def _clean_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    cleaned = schema | ({"items": _clean_schema(schema["items"])} if "items" in schema else {})
    properties = schema.get("properties")
    if isinstance(properties, dict):
        cleaned["properties"] = {
            k: _clean_schema(v) for k, v in properties.items() if v is not None
        }
    return cleaned


def _clean_arguments(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_clean_arguments(item, schema.get("items")) for item in value]
    properties = schema.get("properties")
    if not isinstance(value, dict) or not isinstance(properties, dict):
        return value
    return {
        key: _clean_arguments(item, properties.get(key))
        for key, item in value.items()
        if item is not None or properties.get(key, {}) is not None
    }
