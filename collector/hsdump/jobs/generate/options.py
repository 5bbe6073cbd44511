"""The settings for sampling replies. This module imports little, since `run` uses it too."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import xxhash
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from hsdump.common.errors import UsageError
from hsdump.common.options import Options, flag, split_at_commas
from hsdump.common.terminal import is_secret_flag
from hsdump.engines.vllm.flags import normalise

PLAIN_SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
NO_PENALTIES: dict[str, Any] = {
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
THINKING_SAMPLING: dict[str, Any] = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.0}
ROW_SAMPLING = (*PLAIN_SAMPLING, "max_tokens")  # what a row can set for itself

Temperatures = Annotated[
    tuple[Annotated[float, Field(ge=0, le=2)], ...],  # vLLM refuses more than 2
    BeforeValidator(split_at_commas),
    Field(min_length=1),
]


class SamplingOptions(Options):
    help_group = "Sampling"

    temperature: Temperatures | None = None
    """0 is greedy. A list such as 0.6,1 is dealt to the rows. Default: the model's own."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Default: the model's own."""
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """0 or -1 is off. Default: the model's own."""
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Default: the model's own."""
    max_tokens: PositiveInt | None = None
    """The most tokens in one reply. Default: the model's own, else the room after the prompt."""
    seed: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    """Sample j of row i gets this + i * n + j. Default: 17 with --thinking, else unseeded."""
    n: Annotated[int, Field(ge=1, le=1024)] = 1
    """Samples per row."""
    thinking: bool | None = None
    """Turn the template's thinking on or off. Default: as the template has it."""

    def sampling(self, generation_config: Mapping[str, Any]) -> dict[str, Any]:
        """Return every sampling value. Flags override $THINK_*, which override the model's own."""
        own = {k: v for k, v in generation_config.items() if v is not None}
        values = {k: own[k] for k in own.keys() & {*PLAIN_SAMPLING, *NO_PENALTIES}}
        if self.thinking:
            values = (values or THINKING_SAMPLING) | _from_environment()
        defaults = PLAIN_SAMPLING | NO_PENALTIES | {"max_tokens": own.get("max_new_tokens")}
        return defaults | values | self.given_sampling()

    def given_sampling(self) -> dict[str, Any]:
        given = self.model_dump(include=set(ROW_SAMPLING), exclude_none=True)
        if len(self.temperature or ()) == 1:
            (given["temperature"],) = given["temperature"]
        return given

    def dealt(self, values: Mapping[str, Any], row: int) -> dict[str, Any]:
        """Replace each list among the values by the one that the seed deals to this row."""

        def deal(name: str, choices: Sequence[Any]) -> Any:
            chance = xxhash.xxh3_64_intdigest(f"{name} {row}".encode(), self.seed or 0)
            return choices[chance % len(choices)]

        return {k: deal(k, v) if isinstance(v, tuple) else v for k, v in values.items()}

    def seed_for(self, row: int, sample: int) -> int | None:
        base = 17 if self.seed is None and self.thinking else self.seed
        return None if base is None else base + row * self.n + sample

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self.n > 1 and 0 in (self.temperature or ()):
            raise ValueError("--n above 1 needs a temperature above 0, or the samples are the same")
        return self


class RewriteOptions(SamplingOptions):
    help_group = "Sampling"

    seed: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    """Chooses a --sample or --token-budget, deals lists to the rows, and seeds the replies."""
    reasoning_effort: Annotated[tuple[str, ...], BeforeValidator(split_at_commas)] = ()
    """For the template, such as high. A list such as low,high is dealt to the rows."""
    drop_unfinished: bool = False
    """Leave out generated rows whose reply was cut by length or whose chain never closed."""


def _as_line(words: Any) -> Any:
    return shlex.join(map(str, words)) if isinstance(words, list) else words


class RegenerateOptions(RewriteOptions):
    help_group = "Sampling"

    regenerate: bool = False
    """First rewrite the assistant turns with the model, as `hsdump generate` does."""
    regenerate_args: Annotated[str, BeforeValidator(_as_line)] = ""
    """vLLM's flags for that stage alone, in quotes. They override those after --."""

    @property
    def regenerate_flags(self) -> list[str]:
        return normalise(shlex.split(self.regenerate_args))

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        for name, setting in RegenerateOptions.model_fields.items():
            if getattr(self, name) != setting.default and not self.regenerate and name != "seed":
                raise ValueError(f"{flag(name)} has no effect without --regenerate")
        for word in self.regenerate_flags:
            if is_secret_flag(word) or word == "--trust-remote-code":
                raise ValueError(
                    f"--regenerate-args is stored, so give {word.split('=')[0]} after --"
                )
        return self


def _from_environment() -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name in THINKING_SAMPLING:
        variable = f"THINK_{name.upper()}"
        if text := os.getenv(variable):
            try:
                values |= SamplingOptions.pick({name: text}).given_sampling()
            except UsageError as error:
                raise UsageError(f"${variable} is not a valid {error}") from None
    return values
