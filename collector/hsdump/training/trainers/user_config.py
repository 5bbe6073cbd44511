"""Reads the flags and the config file that a user gives a trainer, without importing it."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from hsdump.common.errors import UsageError, first_line
from hsdump.common.text import yaml_problem
from hsdump.dataset.teacher.weight_files import find_file, reading


def take_flags(
    words: Sequence[str], *names: str, lists: Sequence[str] = (), switches: Sequence[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """Split off the named flags. Return their values by argparse's names, and the other words.

    A name such as `--config/-c` gives two spellings. Flags in `lists` take several values,
    and `switches` none.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in (*names, *lists):
        count = "+" if name in lists else None
        parser.add_argument(*name.split("/"), nargs=count, default=argparse.SUPPRESS)  # type: ignore[arg-type]
    for name in switches:
        parser.add_argument(*name.split("/"), action="store_true", default=argparse.SUPPRESS)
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


def is_on(value: Any) -> bool:
    """Whether a switch is on, as a config file or an override gives it."""
    return str(value).lower() in ("true", "1", "yes", "on")


def number(value: Any, setting: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise UsageError(f"{setting}: expected a number, not {value!r}") from None


def read_json(source: str, name: str = "config.json") -> dict[str, Any]:
    """Read a JSON file of a checkpoint, in a folder or on the hub. A missing one is empty."""
    with reading(source):
        path = find_file(source, name)
        return dict(json.loads(path.read_bytes())) if path else {}
