"""The settings for sampling replies. This module imports little, since `run` uses it too."""

import os
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from hsdump.common.errors import UsageError
from hsdump.common.options import Options, flag

# Sent with every request: what is left out comes from the model's generation_config.json.
PLAIN_SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
THINKING_SAMPLING: dict[str, Any] = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.0}


class SamplingOptions(Options):
    help_group = "Sampling"

    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """0 is greedy. Default: 1, or 0.6 with --thinking."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Default: 1, or 0.95 with --thinking."""
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """0 or -1 is off. Default: off, or 20 with --thinking."""
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Default: 0."""
    max_tokens: PositiveInt | None = None
    """The most tokens in one reply. Default: the room that the prompt leaves."""
    seed: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    """Sample j of row i gets this + i * n + j. Default: 17 with --thinking, else unseeded."""
    n: Annotated[int, Field(ge=1, le=1024)] = 1
    """Samples per row."""
    thinking: bool = False
    """Turn the template's thinking on, and sample with the defaults for thinking."""

    def sampling(self) -> dict[str, Any]:
        """Return a request's sampling fields. Flags override $THINK_*, which override defaults."""
        values = PLAIN_SAMPLING
        if self.thinking:
            values = THINKING_SAMPLING | _from_environment()
        given = {name: getattr(self, name) for name in values}
        return values | {k: v for k, v in given.items() if v is not None} | NO_PENALTIES

    def sampling_settings(self) -> dict[str, Any]:
        """Return the sampling settings that must not change when a job resumes."""
        own = self.model_dump(include={"max_tokens", "n", "thinking"})
        return self.sampling() | own | {"seed": self.seed_for(0, 0)}

    def seed_for(self, row: int, sample: int) -> int | None:
        base = 17 if self.seed is None and self.thinking else self.seed
        return None if base is None else base + row * self.n + sample

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self.n > 1 and self.sampling()["temperature"] == 0:
            raise ValueError("--n above 1 needs a temperature above 0, or the samples are the same")
        return self


class RewriteOptions(SamplingOptions):
    help_group = "Sampling"

    drop_unfinished: bool = False
    """Leave out generated rows whose reply was cut by length or whose chain never closed."""


class RegenerateOptions(RewriteOptions):
    help_group = "Sampling"

    seed: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    """Chooses a --sample or --token-budget (default: 0). With --regenerate, as for `generate`."""
    regenerate: bool = False
    """First rewrite the assistant turns with the model, as `hsdump generate` does."""

    @model_validator(mode="after")
    def _flags_have_an_effect(self) -> Self:
        for name, setting in RewriteOptions.model_fields.items():
            if getattr(self, name) != setting.default and not self.regenerate and name != "seed":
                raise ValueError(f"{flag(name)} has no effect without --regenerate")
        return self


def _from_environment() -> dict[str, Any]:
    values = {}
    for name in THINKING_SAMPLING:
        variable = f"THINK_{name.upper()}"
        if text := os.getenv(variable):
            try:
                given: dict[str, Any] = {name: text}
                values[name] = getattr(SamplingOptions(**given), name)
            except UsageError as error:
                raise UsageError(f"${variable} is not a valid {error}") from None
    return values
