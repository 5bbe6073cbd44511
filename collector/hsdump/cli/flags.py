"""Command-line flags and YAML keys, both derived from an Options class."""

import argparse
import json
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic.fields import FieldInfo

from hsdump.cli.config_file import read_config_file
from hsdump.common.errors import UsageError
from hsdump.common.options import OneOf, Options, as_list, flag
from hsdump.engines.vllm.flags import flag_value, normalise

T = TypeVar("T", bound=Options)
FIRST_GROUP = "Main settings"
PASSED_ON = {"vllm_args": "vLLM's", "trainer_args": "the trainer's"}  # the words after --


class _Switch(argparse.Action):
    """`--x` and `--no-x`, so that a flag can undo what a config file has set."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, option == self.option_strings[0])


def add_flags(
    parser: argparse.ArgumentParser,
    options: type[Options],
    *,
    aliases: Mapping[str, str] | None = None,
    positional: str = "",
    unlisted: Collection[str] = (),
) -> None:
    """Add `--config` and a flag per field.

    `aliases` gives fields a second spelling. The help leaves out the `unlisted` fields and groups.
    """
    fields = dict(options.model_fields)
    usage = ["%(prog)s"]
    for name in positional.split():
        field = fields.pop(name)
        spec: dict[str, Any] = {"help": field.description, "default": argparse.SUPPRESS}
        if typing.get_origin(_bare(field.annotation)) is list:
            spec["nargs"], shown = "+", f"{name} [more ...]"
        elif field.is_required():
            shown = name
        else:
            spec["nargs"], shown = "?", f"[{name}]"
        parser.add_argument(name, **spec)
        usage.append(shown)
    required = [name for name, field in fields.items() if field.is_required()]
    usage += [f"{flag(name)} {_describe(fields[name])['metavar']}" for name in required]
    usage.append("[flags]")
    for name, whose in PASSED_ON.items():
        if fields.pop(name, None):
            parser.set_defaults(passed_on=name, **{name: []})
            parser.epilog = f"After -- come {whose} own flags."
            usage.append(f"[-- {whose} flags]")
    parser.usage = " ".join(usage)
    groups: dict[str, list[str]] = {FIRST_GROUP: [*required, *options.first_flags]}
    for name in fields:
        if name not in groups[FIRST_GROUP]:
            groups.setdefault(_help_group(options, name), []).append(name)
    for title, names in groups.items():
        group = parser.add_argument_group(title)
        for name in dict.fromkeys(names):
            spec = _describe(fields[name])
            if name in unlisted or title in unlisted:
                spec["help"] = argparse.SUPPRESS
            spellings = [aliases[name], flag(name)] if aliases and name in aliases else [flag(name)]
            if spec.get("action") is _Switch:
                spellings.append(flag(name[3:] if name.startswith("no_") else f"no_{name}"))
            group.add_argument(*spellings, dest=name, default=argparse.SUPPRESS, **spec)
        if title == FIRST_GROUP:
            text = "A YAML file with these names; flags win."
            group.add_argument("--config", type=Path, metavar="PATH", help=text)


def _help_group(options: type[Options], name: str) -> str:
    """Return a flag's heading in the help: that of the most basic class that has the field."""
    classes = (kind for kind in reversed(options.__mro__) if "help_group" in vars(kind))
    owners = (kind for kind in classes if issubclass(kind, Options) and name in kind.model_fields)
    return next(owners, Options).help_group


def read_flags(args: argparse.Namespace, options: type[T]) -> T:
    """Build the settings from the config file, if any, and the flags over it."""
    values = read_config_file(args.config, options.model_fields) if args.config else {}
    given = {name: value for name, value in vars(args).items() if name in options.model_fields}
    # The last of a repeated flag counts, so the command line wins here too.
    for name in PASSED_ON.keys() & given:
        given[name] = [*values.get(name, []), *given[name]]
    if flag_value(normalise(given.get("vllm_args", [])), "--trust-remote-code") is not None:
        values["trust_remote_code"] = True  # hsdump loads the same config and tokenizer
    try:
        return options(**values | given)
    except UsageError as error:
        raise UsageError(f"{error} (with {args.config})" if args.config else error) from None


def _describe(field: FieldInfo) -> dict[str, Any]:
    kind = _bare(field.annotation)
    text = field.description or ""
    if field.is_required():
        text += " Required."
    elif field.default and kind is not bool and "Default" not in text:
        text += f" Default: {','.join(map(str, as_list(field.default)))}."
    spec: dict[str, Any] = {"help": text.replace("%", "%%")}
    if kind is bool:
        return spec | {"action": _Switch, "nargs": 0}
    origin = typing.get_origin(kind)
    if choices := _choices(field):
        return spec | {"metavar": "|".join(choices)}
    if origin is dict:
        return spec | {"type": _json_object, "metavar": "JSON"}
    spec["metavar"] = {int: "N", float: "X", Path: "PATH"}.get(kind, "VALUE")
    return spec | {"action": "append"} if origin is list else spec


def _choices(field: FieldInfo) -> Sequence[str]:
    kind = _bare(field.annotation)
    if typing.get_origin(kind) is Literal:
        return typing.get_args(kind)
    optional = getattr(next(iter(typing.get_args(field.annotation)), None), "__metadata__", ())
    return next((m.choices for m in (*field.metadata, *optional) if isinstance(m, OneOf)), ())


def _bare(kind: Any) -> Any:
    """Return the type without its `| None` and its annotations."""
    while typing.get_origin(kind) in (typing.Union, types.UnionType, Annotated):
        kind = typing.get_args(kind)[0]
    return kind


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON ({error})") from None
