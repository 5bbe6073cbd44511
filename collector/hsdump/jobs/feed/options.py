"""The settings of `hsdump feed`."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, SecretStr, model_validator

from hsdump.common.layers import Layers
from hsdump.common.options import LoadOptions, Name, Options, Size, flag
from hsdump.engines.capture_options import CaptureOptions, ChannelOptions
from hsdump.engines.options import (
    EngineOptions,
    ProofOptions,
    ServedImageOptions,
    require_one_engine,
)
from hsdump.engines.vllm.options import ServerOptions
from hsdump.jobs.options import DriverOptions
from hsdump.prepare.chat.options import LengthOptions
from hsdump.store.codecs import CodecName


class FeedOptions(Options):
    help_group = "Serving"

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """The port to listen on."""
    api_key: SecretStr | None = None
    """The key that callers must send. Default: $HSDUMP_FEED_KEY, else none. Never stored."""
    memory: Size = "8GiB"  # type: ignore[assignment]
    """The most states held at once; callers wait when it is full. Half of --memory-dir, if less."""
    memory_dir: Path = Path("/dev/shm")
    """Where they are held: a file system in memory, which the engines share."""
    dtype: CodecName | None = None
    """How the states are held and sent. Default: the model's type, or as the dump reads."""
    no_shared_prefixes: bool = False
    """Compute each conversation in full."""


class FeedConfig(
    FeedOptions,
    ServedImageOptions,
    DriverOptions,
    ChannelOptions,
    CaptureOptions,
    ServerOptions,
    ProofOptions,
    EngineOptions,
    LengthOptions,
    LoadOptions,
):
    first_flags: ClassVar[tuple[str, ...]] = ("model", "layers", "port", "memory")

    dump: Path | None = None
    """A dump or a view, whose states are served in place of a model's."""
    model: Name | None = None
    """Target model: a Hugging Face name or a folder."""
    layers: Layers = "eagle3"
    """As for `run`. A dump is served with all its layers, unless this names fewer."""

    @model_validator(mode="after")
    def _has_one_backend(self) -> Self:
        if (self.dump is None) == (self.model is None):
            raise ValueError("give either --model, or the folder of a dump")
        own = {*FeedOptions.model_fields, *DriverOptions.model_fields, "dump", "layers"}
        given = {name for name in self.model_fields_set - own if getattr(self, name)}
        if self.dump and given:
            raise ValueError(f"a dump is served with no engine: drop {flag(min(given))}")
        if self.mm_processor_kwargs and not self.images:
            raise ValueError("--mm-processor-kwargs has no effect without --images")
        require_one_engine(self, self)
        return self
