"""The settings of `hsdump score`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from hsdump.common.options import (
    LoadOptions,
    Name,
    Names,
    OutputPath,
    PathLike,
    flag,
    split_at_commas,
)
from hsdump.engines.vllm.options import ServerOptions
from hsdump.jobs.generate.config import REPLY_SECONDS
from hsdump.jobs.generate.options import SamplingOptions, Temperatures
from hsdump.jobs.vllm_template import with_vllm_template
from hsdump.prepare.chat.options import TemplateOptions
from hsdump.prepare.rows.options import InputOptions

_FOR_INPUT_FILES = *InputOptions.model_fields, *TemplateOptions.model_fields, "thinking", "dismiss"


class ScoreConfig(ServerOptions, SamplingOptions, TemplateOptions, InputOptions, LoadOptions):
    """The flags of `hsdump score`, with underscores."""

    first_flags = ("input_file", "sample", "max_tokens", "num_speculative_tokens", "speed", "plot")

    drafter: Name
    """A trainer's output folder, any drafter that vLLM loads, or a model with an MTP head."""
    dump: Path | None = None
    """A dump, view or holdout with the prompts. Default: those that the drafter validated on."""
    input_file: Names = []
    """Take the prompts from a file, folder, glob or Hugging Face dataset. Repeatable."""
    dismiss: Names = []
    """Accept a field of the input that hsdump does not use. Repeatable; * stands for any text."""
    sample: PositiveInt = 256
    """The most conversations to score. They are drawn at random."""
    max_tokens: PositiveInt = 512
    """The most tokens in one reply."""
    temperature: Temperatures = (0.0,)
    """0 is greedy, which the proof needs. A list such as 0.6,1 is dealt to the prompts."""
    seed: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    """Chooses the --sample, and seeds the replies."""
    num_speculative_tokens: PositiveInt | None = None
    """Drafts in a round. Default: the drafter's own, else 3."""
    speed: bool = False
    """Also measure tokens a second with and without the drafter. This starts a second server."""
    concurrency: Annotated[
        tuple[PositiveInt, ...], BeforeValidator(split_at_commas), Field(min_length=1)
    ] = (1, 16, 256)
    """For --speed: the numbers of requests at a time."""
    plot: OutputPath | None = None
    """Draw the acceptance by position and source into a .png, .svg or .pdf file."""
    model: Name | None = None
    """The target. Default: the dump's, else the drafter's own."""
    allow_other_target: bool = False
    """Score the drafter on other weights than it was trained for, such as a quantized copy."""
    skip_proofs: bool = False
    """Do not compare the served rounds with the trainer's model."""
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """What computes the replies' states for the proof. auto chooses as `run` does."""
    timeout: PositiveFloat = REPLY_SECONDS
    """Seconds without any reply after which a server counts as hung."""

    if TYPE_CHECKING:  # a path may be given as text, so the fields' types are too narrow here

        def __init__(self, *, drafter: PathLike, **settings: Any) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _take_vllm_template(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_vllm_template(values) if values.get("input_file") else values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.dump and self.input_file:
            raise ValueError("give the prompts as a dump or as --input-file, not both")
        for name in () if self.input_file else _FOR_INPUT_FILES:
            if getattr(self, name) != ScoreConfig.model_fields[name].default:
                raise ValueError(f"{flag(name)} is for --input-file: a dump's prompts are tokens")
        if self.base_url and (self.speed or self.num_speculative_tokens):
            raise ValueError(
                "--speed and --num-speculative-tokens need servers that hsdump starts: drop them "
                "or --base-url"
            )
        if "concurrency" in self.model_fields_set and not self.speed:
            raise ValueError("--concurrency has no effect without --speed")
        return self
