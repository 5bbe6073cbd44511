"""The settings of `hsdump feed`."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveFloat, SecretStr, model_validator

from hsdump.common.layers import Layers
from hsdump.common.listening import OpenPortOptions, feed_key_from_environment
from hsdump.common.options import LoadOptions, Name, Size, flag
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


class FeedOptions(OpenPortOptions):
    help_group = "Serving"

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. One beyond loopback needs a key, or --no-key."""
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
    caller_timeout: PositiveFloat = 30
    """Seconds after which a caller that has stopped sending or reading is dropped."""
    served_model_name: Name | None = None
    """The name at /v1/models, which must be speculators' verifier's. Default: the model's."""

    @property
    def key(self) -> str:
        """The key that callers must send. It is empty if there is none."""
        given = self.api_key and self.api_key.get_secret_value().strip()
        return given or feed_key_from_environment()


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
        own = {*FeedOptions.model_fields, *DriverOptions.model_fields, "dump", "layers", "timeout"}
        given = {name for name in self.model_fields_set - own if getattr(self, name)}
        if self.dump and given:
            raise ValueError(f"a dump is served with no engine: drop {flag(min(given))}")
        if self.mm_processor_kwargs and not self.images:
            raise ValueError("--mm-processor-kwargs has no effect without --images")
        require_one_engine(self, self)
        return self
