"""The settings of `run` and `plan`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from hsdump.core.deadline import DeadlineOptions
from hsdump.core.options import ModelOptions, Options, flag
from hsdump.generation.options import RewriteOptions
from hsdump.inputs.options import InputOptions
from hsdump.servers.options import ServerOptions
from hsdump.tokens.options import TokenOptions

Format = Literal["shards", "modelopt", "speculators", "specforge", "specforge-dflash", "eagle"]
Dtype = Literal["bf16", "fp16", "fp32", "fp8"]


def _join_ids(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


Layers = Annotated[str, BeforeValidator(_join_ids)]
Size = Annotated[ByteSize, Field(gt=0, validate_default=True)]
MIN_HOST_BUFFER = 1 << 20


class ChannelOptions(Options):
    channel_dir: Path | None = None
    """A private folder that client and server share. Default: one under /tmp."""
    meta_channel_id: str | None = None
    """A name that keeps several servers' meta files apart."""

    @model_validator(mode="after")
    def _id_is_a_plain_name(self) -> Self:
        if self.meta_channel_id and not re.fullmatch(r"\w[\w.-]{0,99}", self.meta_channel_id):
            raise ValueError("--meta-channel-id takes letters, digits, '.', '_' and '-'")
        return self


class CaptureOptions(Options):
    layers: Layers = "eagle3"
    """eagle3, dflash, final, or ids such as 2,15,27. Layer k is the state after k blocks."""
    no_final_state: bool = False
    """Keep only --layers, and skip the blocks after the last of them."""
    host_buffer: Annotated[Size, Field(ge=MIN_HOST_BUFFER)] = "2GiB"  # type: ignore[assignment]
    """Host memory, per engine, for states on their way to the disk."""


class ShareOptions(Options):
    num_shards: PositiveInt = 1
    """Split the work into this many shares."""
    shard_id_begin: NonNegativeInt = 0
    """The first share that this process takes."""
    shard_id_step: PositiveInt = 1
    """It takes every Nth share from there."""

    @property
    def shard_ids(self) -> range:
        return range(self.shard_id_begin, self.num_shards, self.shard_id_step)

    @model_validator(mode="after")
    def _has_a_share(self) -> Self:
        if not self.shard_ids:
            raise ValueError("--shard-id-begin must be below --num-shards")
        return self


class DriverOptions(DeadlineOptions):
    max_restarts: NonNegativeInt = 5
    """How often in a row an engine may die before the run gives it up."""
    grace: NonNegativeFloat = 20
    """Seconds that units in flight get to finish after Ctrl-C, SIGTERM or SIGUSR1."""


class MetricsOptions(Options):
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Serve the whole job's progress for Prometheus on this port."""
    metrics_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address that the metrics are served on."""


class RunConfig(
    MetricsOptions,
    RewriteOptions,
    DriverOptions,
    ShareOptions,
    ChannelOptions,
    ServerOptions,
    CaptureOptions,
    TokenOptions,
    InputOptions,
    ModelOptions,
):
    """The flags of `hsdump run`, with underscores."""

    output_dir: Path
    """The dump's folder."""
    format: Format = "shards"
    """hsdump's shards, or one trainer's own files."""
    dtype: Dtype | None = None
    """How the states are stored. Default: the model's type."""
    shard_size: Size = "2GiB"  # type: ignore[assignment]
    """The states in a unit: the most work that a kill can lose, per unit in flight."""
    no_shared_prefixes: bool = False
    """Compute and store each conversation in full, also in shards."""
    limit: PositiveInt | None = None
    """Take only the first N input rows, as a trial."""
    strict: bool = False
    """Exit with 1 when any row is invalid."""
    ignore_free_space: bool = False
    """Start even when the dump seems not to fit."""
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """auto takes vLLM where it is installed and there is a GPU."""
    num_engines: PositiveInt | None = None
    """Engines on this machine, or on Ray. Default: one per tensor-parallel group of GPUs."""
    launcher: Literal["local", "ray"] = "local"
    """Where the engines run: on this machine, or as actors on a Ray cluster."""
    ray_address: str | None = None
    """A Ray cluster's HOST:PORT. Default: $RAY_ADDRESS, else a running cluster, else a new one."""
    regenerate: bool = False
    """First rewrite the assistant turns with the model, as `hsdump generate` does."""

    @model_validator(mode="after")
    def _engine_fits(self) -> Self:
        if self.engine == "transformers" and (self.base_url or self.vllm_args):
            raise ValueError("--engine transformers takes neither --base-url nor vLLM's flags")
        if self.regenerate and (self.engine == "transformers" or self.num_shards > 1):
            raise ValueError("--regenerate needs vLLM and a single process: run `generate` first")
        if self.launcher == "ray" and self.regenerate:
            raise ValueError("--regenerate needs a single process: run `generate` first")
        if self.launcher == "ray" and self.base_url:
            raise ValueError("Ray's actors start their own engines: drop --base-url or --launcher")
        if self.ray_address and self.launcher != "ray":
            raise ValueError("--ray-address has no effect without --launcher ray")
        for name, field in RewriteOptions.model_fields.items():
            if getattr(self, name) != field.default and not self.regenerate:
                raise ValueError(f"{flag(name)} has no effect without --regenerate")
        return self
