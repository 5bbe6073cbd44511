"""Reading `--config FILE.yaml`."""

import difflib
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from hsdump.errors import UsageError


def read_config_file(path: Path, known: Collection[str]) -> dict[str, Any]:
    try:
        document = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not isinstance(document, dict):
        raise UsageError(f"{path} must hold settings as `name: value` lines")
    values = {str(key).replace("-", "_"): value for key, value in document.items()}
    for key in values.keys() - set(known):
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "see --help for the names"
        raise UsageError(f"{path}: unknown key {key!r}; {hint}")
    if isinstance(values.get("vllm_args"), str):
        values["vllm_args"] = shlex.split(values["vllm_args"])
    return values
