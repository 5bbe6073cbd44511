"""The settings of `verify`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from hsdump.common.layers import Layers
from hsdump.common.options import Name, Options
from hsdump.store.formats import FormatName

Cosine = Annotated[float, Field(gt=0, le=1)]


class VerifyOptions(Options):
    first_flags = ("reference", "teacher", "repair")

    folder: Path
    """A dump, a view, or a folder of a trainer's files that another tool wrote."""
    repair: bool = False
    """Set what is damaged aside, so that the next run redoes it."""
    workers: PositiveInt | None = None
    """Files checked at a time. Default: one per core, up to 16."""
    reference: bool = False
    """Also recompute a sample with Transformers, and compare the states."""
    teacher: bool = False
    """Also check a sample's last states through the LM head alone, for a model of any size."""
    sample: PositiveInt = 16
    """How many conversations --reference and --teacher take, from each dump of a view."""
    sample_only: bool = False
    """With --reference or --teacher: read only the sample, not every file."""
    model: Name | None = None
    """The model for --reference and --teacher. Default: the one that the dump records."""
    revision: str | None = None
    """Branch, tag or commit of the model. Default: the dump's, for the dump's model."""
    lora_path: Name | None = None
    """The adapter for --reference. Default: the one that the dump records."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
    reference_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type that --reference computes in. Lower it for a model that does not fit."""
    device: str | None = None
    """Where --reference computes: cpu, cuda:1, ... Default: the GPUs if there are any."""
    min_cosine: Cosine | None = None
    """The least mean cosine of a layer over the sample. Default: 0.9995, less a codec's loss."""
    min_conversation_cosine: Cosine | None = None
    """The same within one conversation. Default: up to ten times as far from 1 as --min-cosine."""
    max_scale_error: PositiveFloat = 0.02
    """How far a state's magnitude may be from the reference's, as a fraction."""
    format: FormatName | None = None
    """For a folder without dump.json: whose files it holds. Default: told from their names."""
    layers: Layers | None = None
    """For such a folder: the layers it should hold, in hsdump's numbering. Default: eagle3."""

    @model_validator(mode="after")
    def _flags_fit(self) -> Self:
        if self.sample_only and not (self.reference or self.teacher):
            raise ValueError("--sample-only needs --reference or --teacher")
        if self.sample_only and self.repair:
            raise ValueError("--repair must read every file: drop --sample-only")
        return self
