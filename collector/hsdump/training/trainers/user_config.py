"""Reads the flags and the config file that a user gives a trainer, without importing it."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from hsdump.common.errors import UsageError, first_line
from hsdump.common.text import yaml_problem


def take_flags(
    words: Sequence[str], *names: str, lists: Sequence[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """Split off the named flags. Return their values by argparse's names, and the other words.

    A name such as `--config/-c` gives two spellings. Flags in `lists` take several values.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in (*names, *lists):
        count = "+" if name in lists else None
        parser.add_argument(*name.split("/"), nargs=count, default=argparse.SUPPRESS)  # type: ignore[arg-type]
    try:
        values, others = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UsageError(f"the trainer's {error}") from None
    return vars(values), others


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Return the values of the words of the form `a.b=value`, by dotted name."""
    found: dict[str, Any] = {}
    for name, equals, text in (word.partition("=") for word in words):
        if equals and not name.startswith("-"):
            try:
                value = yaml.safe_load(text)
            except yaml.YAMLError:
                value = text
            if not isinstance(value, list | dict | bool):
                value = text
            found |= flatten({name: value})
    return found


def read_config(path: str | None) -> dict[str, Any]:
    """Read a trainer's YAML or JSON config. Without a path, the config is empty."""
    try:
        document = yaml.safe_load(Path(path).read_bytes()) if path else None
    except (OSError, yaml.YAMLError) as error:
        why = yaml_problem(error) if isinstance(error, yaml.MarkedYAMLError) else first_line(error)
        raise UsageError(f"cannot read the trainer's config {path}: {why}") from None
    if not isinstance(document, dict | None):
        raise UsageError(f"the trainer's config {path} must map names to values")
    return document or {}


def flatten(document: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested config's values by dotted name, leaving out the empty ones."""
    flat: dict[str, Any] = {}
    for name, value in document.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        elif value not in (None, "", []):
            flat[f"{prefix}{name}"] = value
    return flat


def data_setting_error(setting: str) -> UsageError:
    return UsageError(f"leave out {setting}: the trainer reads the dump that `hsdump train` names")
