"""Command-line flags and YAML keys, both derived from an Options class."""

import argparse
import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic.fields import FieldInfo

from hsdump.cli.config_file import read_config_file
from hsdump.core.errors import UsageError
from hsdump.core.options import Options, flag

T = TypeVar("T", bound=Options)


def add_flags(
    parser: argparse.ArgumentParser,
    options: type[Options],
    *,
    aliases: Mapping[str, str] | None = None,
    positional: str | None = None,
) -> None:
    """Add `--config` and a flag per field; `aliases` gives fields a second spelling."""
    fields = dict(options.model_fields)
    if fields.pop("vllm_args", None):
        parser.set_defaults(vllm_args=[])
        parser.epilog = "vLLM's own flags follow --."
    if positional:
        parser.add_argument(positional, help=fields.pop(positional).description)
    for name, field in sorted(fields.items(), key=lambda item: not item[1].is_required()):
        names = [aliases[name], flag(name)] if aliases and name in aliases else [flag(name)]
        parser.add_argument(*names, dest=name, default=argparse.SUPPRESS, **_describe(field))
    parser.add_argument("--config", type=Path, help="A YAML file with these names; flags win.")


def read_flags(args: argparse.Namespace, options: type[T]) -> T:
    """Build the settings from the config file, if any, and the flags over it."""
    values = read_config_file(args.config, options.model_fields) if args.config else {}
    given = {name: value for name, value in vars(args).items() if name in options.model_fields}
    if "vllm_args" in given:  # vLLM takes the last of a repeated flag, so flags win here too
        given["vllm_args"] = [*values.get("vllm_args", []), *given["vllm_args"]]
    try:
        return options(**values | given)
    except UsageError as error:
        raise UsageError(f"{error} (with {args.config})" if args.config else error) from None


def _describe(field: FieldInfo) -> dict[str, Any]:
    kind = _bare(field.annotation)
    text = field.description or ""
    if field.is_required():
        text += " Required."
    elif field.default and kind is not bool:
        text += f" Default: {field.default}."
    spec: dict[str, Any] = {"help": text.replace("%", "%%")}
    if kind is bool:
        return spec | {"action": "store_true"}
    origin = typing.get_origin(kind)
    if origin is Literal:
        return spec | {"metavar": "|".join(typing.get_args(kind))}
    if origin is dict:
        return spec | {"type": _json_object, "metavar": "JSON"}
    spec["metavar"] = {int: "N", float: "X", Path: "PATH"}.get(kind, "VALUE")
    return spec | {"action": "append"} if origin is list else spec


def _bare(kind: Any) -> Any:
    """The type without its `| None` and its annotations."""
    while typing.get_origin(kind) in (typing.Union, types.UnionType, Annotated):
        kind = typing.get_args(kind)[0]
    return kind


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON ({error})") from None
