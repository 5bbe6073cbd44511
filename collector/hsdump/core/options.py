"""The base of every command's settings. A field is at once an argument, a flag and a YAML key."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from hsdump.core.errors import UsageError


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Name = Annotated[str, BeforeValidator(_as_text)]  # a path, or a name on a hub
Names = Annotated[list[Name], BeforeValidator(as_list)]  # a repeatable flag


class Options(BaseModel):
    """Frozen and checked on construction. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError("; ".join(map(_explain, error.errors()))) from None


def _explain(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return str(message)
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"{flag(name)} is required"
    if problem["type"] == "extra_forbidden":
        return f"{name!r} is not a setting (see --help)"
    value = "" if "key" in name else f" {problem['input']!r}"
    return f"{flag(name)}{value}: {message}"


class ModelOptions(Options):
    model: Name
    """Target model: a Hugging Face name or a folder."""
    revision: str | None = None
    """Branch, tag or commit of the model."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
