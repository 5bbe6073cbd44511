"""What a user has told a trainer, in its flags and its config file, read without the trainer."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from hsdump.common.errors import UsageError, first_line
from hsdump.common.text import yaml_problem


def take_flags(
    words: Sequence[str], *names: str, lists: Sequence[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """These flags' values by argparse's names, and the other words. `a/b` is two spellings."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in (*names, *lists):
        count = "+" if name in lists else None
        parser.add_argument(*name.split("/"), nargs=count, default=argparse.SUPPRESS)  # type: ignore[arg-type]
    try:
        values, others = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UsageError(f"the trainer's {error}") from None
    return vars(values), others


def overrides_among(words: Sequence[str]) -> dict[str, Any]:
    """Those of the form a.b=value, by dotted name."""
    found: dict[str, Any] = {}
    for name, equals, text in (word.partition("=") for word in words):
        if equals and not name.startswith("-"):
            try:
                value = yaml.safe_load(text)
            except yaml.YAMLError:
                value = text
            found |= dict(_dotted({name: value if isinstance(value, list | dict | bool) else text}))
    return found


def read_config(path: str | None) -> dict[str, Any]:
    """A trainer's file of YAML or JSON."""
    try:
        document = yaml.safe_load(Path(path).read_bytes()) if path else None
    except (OSError, yaml.YAMLError) as error:
        why = yaml_problem(error) if isinstance(error, yaml.MarkedYAMLError) else first_line(error)
        raise UsageError(f"cannot read the trainer's config {path}: {why}") from None
    if not isinstance(document, dict | None):
        raise UsageError(f"the trainer's config {path} must map names to values")
    return document or {}


def dotted(document: dict[str, Any]) -> dict[str, Any]:
    """Its values that are set, by dotted name."""
    return dict(_dotted(document))


def refuse_data_setting(setting: str) -> UsageError:
    return UsageError(f"leave out {setting}: the trainer reads the dump that `hsdump train` names")


def _dotted(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        elif value not in (None, "", []):
            yield f"{prefix}{name}", value
