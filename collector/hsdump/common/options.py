"""The base class of all settings, and the settings that several packages share.

A field is at once a Python argument, a flag and a YAML key. Each component declares its own
Options. A command's config inherits those that it needs, which makes one flat set of names, and
`split` hands each component its part again.
"""

import datetime
import math
import os
import re
import time
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
)

from hsdump.common.errors import UsageError
from hsdump.common.terminal import without_credentials

_URL_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):(/|$)")
_MAY_HOLD_KEYS = re.compile("key|url|vllm_args")

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*([smhd])\s*")
_EARLIEST_TIME = 1e9  # September 2001: a smaller number is a duration that lacks its unit
_TIME_FORMS = "expected a duration (90m, 1h30m), an ISO time (2030-01-31T18:00) or a Unix time"


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def split_at_commas(value: Any) -> Any:
    """Accept `3,1` as well as a list."""
    parts = (item.split(",") if isinstance(item, str) else [item] for item in as_list(value))
    return [each.strip() if isinstance(each, str) else each for part in parts for each in part]


def local_path(path: Any) -> Any:
    """Refuse a URL. As a Path, s3://bucket would become a local folder named `s3:`."""
    if match := _URL_SCHEME.match(str(path)):
        raise ValueError(
            f"hsdump writes to a file system, not to {match[1]}://. Write to a disk, and copy the "
            "result when it is done"
        )
    return path


class OneOf:
    """`Annotated[str, OneOf(names)]` is a setting that takes one of the names."""

    def __init__(self, names: Iterable[str]) -> None:
        self.choices = sorted(names)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return AfterValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def _check(self, name: str) -> str:
        if name not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}")
        return name


Kind = TypeVar("Kind", bound="Options")
Bundle = TypeVar("Bundle")
PathLike = str | os.PathLike[str]
OutputPath = Annotated[Path, AfterValidator(local_path)]
Size = Annotated[ByteSize, Field(gt=0, validate_default=True)]
Name = Annotated[str, BeforeValidator(_as_text)]  # a path, or a name on a hub
Names = Annotated[list[Name], BeforeValidator(as_list)]  # a repeatable flag


class Options(BaseModel):
    """Settings that are frozen, and checked on construction. A field's docstring is its help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,  # a command uses few of these classes, and --help none
    )

    help_group: ClassVar[str] = "Other settings"  # the heading of this class's flags
    first_flags: ClassVar[tuple[str, ...]] = ()  # shown on top, beside the required ones

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError("; ".join(map(_explain, error.errors()))) from None

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build this class from the values that it has fields for, and ignore the others."""
        return cls(**{name: value for name, value in values.items() if name in cls.model_fields})

    def part(self, kind: type[Kind]) -> Kind:
        return kind.pick(given_values(self))


def split(kind: type[Bundle], values: Mapping[str, Any]) -> Bundle:
    """Fill a dataclass whose fields are Options, or further such dataclasses, from flat values."""
    parts = {
        name: part.pick(values) if issubclass(part, Options) else split(part, values)
        for name, part in typing.get_type_hints(kind).items()
    }
    return kind(**parts)


def given_values(settings: Any) -> dict[str, Any]:
    """Flatten Options, or a dataclass of them, into the values that were set explicitly."""
    if isinstance(settings, Options):
        return {name: getattr(settings, name) for name in settings.model_fields_set}
    parts = map(given_values, vars(settings).values())
    return {name: value for part in parts for name, value in part.items()}


def _explain(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return str(message)
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"{flag(name)} is required"
    if problem["type"] == "extra_forbidden":
        return f"{name!r} is not a setting (see --help)"
    value = "" if _MAY_HOLD_KEYS.search(name) else f" {problem['input']!r}"
    return without_credentials(f"{flag(name)}{value}: {message}")


class LoadOptions(Options):
    help_group = "Model"

    revision: str | None = None
    """Branch, tag or commit of the model."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""


class ModelOptions(LoadOptions):
    model: Name
    """Target model: a Hugging Face name or a folder."""


def _check_lora(value: str) -> str:
    name, _, path = value.partition("=")
    if not name or not path:
        raise ValueError("expected NAME=PATH")
    return value


class LoraOptions(Options):
    help_group = "Model"

    lora: Annotated[Name, AfterValidator(_check_lora)] | None = None
    """NAME=PATH of a LoRA adapter to apply."""

    @property
    def lora_name(self) -> str | None:
        return self.lora.partition("=")[0] if self.lora else None

    @property
    def lora_path(self) -> str | None:
        return self.lora.partition("=")[2] if self.lora else None


def _unix_time(value: Any) -> float:
    if isinstance(value, datetime.timedelta):
        return time.time() + value.total_seconds()
    text = str(value).strip()
    if re.fullmatch(f"(?:{_DURATION.pattern})+", text):
        parts = _DURATION.findall(text)
        return time.time() + sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    try:
        seconds = float(text)
    except ValueError:
        try:
            seconds = datetime.datetime.fromisoformat(text).timestamp()
        except (ValueError, OverflowError):
            raise ValueError(_TIME_FORMS) from None
    if not _EARLIEST_TIME <= seconds < math.inf:
        raise ValueError(_TIME_FORMS)
    return seconds


class DeadlineOptions(Options):
    help_group = "Stopping and restarts"

    deadline: Annotated[float, BeforeValidator(_unix_time)] | None = None
    """Start nothing new after this: a duration (90m), an ISO time or a Unix time."""

    @property
    def past_deadline(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline
