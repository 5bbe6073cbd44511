"""Reading `--config FILE.yaml`.

A value reaches the settings as it was typed, like a flag's. YAML's own guesses would turn the
revision 1.10 into 1.1 and the dataset config `no` into false.
"""

import difflib
import json
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from hsdump.common.errors import UsageError
from hsdump.common.text import decode_yaml, yaml_problem

_MAX_BYTES = 2**20
_PATH_KEY = re.compile(r"model|chat_template|.*_(dir|file)")
_FLAG_AND_VALUE = re.compile(r"--?[A-Za-z][\w.-]*\s")


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and not isinstance(node, yaml.ScalarNode):  # nested, these grow without bound
            raise ValueError("an alias may stand only for a single value; write the rest out")
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
        return node


def _refuse_repeats(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"line {line} has a key that is not a name")
        if (name := _name(key.value)) in lines:
            raise ValueError(f"{key.value!r} is set on lines {lines[name]} and {line}; keep one")
        lines[name] = line


def _name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_").lower()


def read_config_file(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Return the settings by field name. A key with no value is left out."""
    try:
        values = _read(path)
    except RecursionError:
        raise UsageError(f"cannot read {path}: it is nested too deep") from None
    except UnicodeError as error:
        raise UsageError(f"cannot read {path}: {error}; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"cannot read {path}: {yaml_problem(error)}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "see --help for the names"
            shown = re.sub(r"(?s)\W.*", "...", key)  # with its colon mistyped, a value follows
            raise UsageError(f"{path}: unknown key {shown!r}; {hint}")
    return {key: value for key, value in values.items() if value is not None}


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        raw = file.read(_MAX_BYTES + 1)
    if len(raw) > _MAX_BYTES:
        raise ValueError("it is over 1 MiB; is it a settings file?")
    loader = _Loader(decode_yaml(raw))
    document = loader.get_single_node()
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ValueError("it must hold settings as `name: value` lines")
    values = {}
    for key, node in document.value:
        name = _name(key.value)
        if name == "vllm_args":
            values[name] = _vllm_args(loader, node)
        elif name == "trainer_args" and isinstance(node, yaml.ScalarNode):
            values[name] = _split_line(loader, node)
        else:
            values[name] = _value(loader, node, is_path=bool(_PATH_KEY.fullmatch(name)))
    return values


def _value(loader: _Loader, node: yaml.Node, *, is_path: bool = False) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item, is_path=is_path) for item in node.value]
    if isinstance(node, yaml.MappingNode):  # a template or vLLM gets this as JSON, with its types
        return json.loads(json.dumps(loader.construct_object(node, deep=True), default=str))
    if node.tag.endswith(":null"):
        return None
    return os.path.expanduser(node.value) if is_path else node.value  # as a shell would have


def _split_line(loader: _Loader, node: yaml.Node) -> list[str]:
    text = _value(loader, node) or ""
    if "\xa0" in text:  # it would join a flag to its value
        raise ValueError(f"line {node.start_mark.line + 1} has a no-break space; type a plain one")
    return shlex.split(text)


def _vllm_args(loader: _Loader, node: yaml.Node) -> list[str]:
    """Read vLLM's flags from one line, a list of words, or a mapping of flags to values."""
    if isinstance(node, yaml.ScalarNode):
        return _split_line(loader, node)
    if isinstance(node, yaml.SequenceNode):
        return [word for item in node.value for word in _listed_words(loader, item)]
    words = []
    for key, item in node.value:
        flag = key.value if key.value.startswith("-") else "--" + key.value.replace("_", "-")
        if item.tag.endswith(":bool"):
            words.append(flag if loader.construct_object(item) else "--no-" + flag.lstrip("-"))
        else:
            words += [flag, *_words(_value(loader, item))]
    return words


def _listed_words(loader: _Loader, node: yaml.Node) -> list[str]:
    value = _value(loader, node)
    is_pair = isinstance(value, dict) and any(key.startswith("-") for key in value)
    if is_pair or (isinstance(value, str) and _FLAG_AND_VALUE.match(value)):
        line = node.start_mark.line + 1
        raise ValueError(f"line {line} has a flag and its value in one item; give each its own")
    return _words(value)


def _words(value: Any) -> list[str]:
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    return [] if value is None else [value if isinstance(value, str) else json.dumps(value)]
