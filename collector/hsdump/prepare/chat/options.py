"""Options for chat templates, tokenizing and loss masks."""

import datetime
import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveInt, model_validator

from hsdump.common.options import Options


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class TemplateOptions(Options):
    help_group = "Tokens and masks"

    chat_template: Path | None = None
    """A Jinja file to use in place of the model's own template."""
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}
    """JSON passed to the template, such as '{"enable_thinking": false}'."""
    template_date: datetime.date | None = None
    """The date that the template prints, as YYYY-MM-DD. Default: the day of the first run."""


class LengthOptions(Options):
    help_group = "Tokens and masks"

    max_seq_len: PositiveInt | None = None
    """The most tokens in a conversation. Default: as many as the model reads."""


class TurnOptions(Options):
    help_group = "Tokens and masks"

    per_turn: bool | None = None
    """A conversation for each answer, as the model saw and wrote it. Default: where they differ."""


class ProcessorOptions(Options):
    help_group = "Images"

    mm_processor_kwargs: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}
    """JSON for the model's image processor, such as '{"max_pixels": 1003520}'."""


class TokenOptions(ProcessorOptions, TurnOptions, LengthOptions, TemplateOptions):
    help_group = "Tokens and masks"

    train_on: Literal["assistant", "last", "all"] = "assistant"
    """What the loss mask covers: every assistant turn, the last one, or every token."""
    on_too_long: Literal["skip", "truncate"] = "skip"
    """What happens to a longer conversation."""

    @model_validator(mode="after")
    def _trains_turns(self) -> Self:
        if self.per_turn and self.train_on == "all":
            raise ValueError("--per-turn trains one turn at a time: drop it, or --train-on all")
        return self
