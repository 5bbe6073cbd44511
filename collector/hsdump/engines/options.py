"""The options that choose a worker's engines and set them up."""

from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt

from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts
from hsdump.common.options import ModelOptions, Options
from hsdump.engines.capture_options import CaptureOptions, ChannelOptions
from hsdump.engines.vllm.options import ServerOptions
from hsdump.prepare.chat.options import LengthOptions, ProcessorOptions
from hsdump.store.dump.image_setup import ImageSetup


class EngineOptions(Options):
    help_group = "Engines"

    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """auto takes vLLM where it is installed and there is a GPU."""
    num_engines: PositiveInt | None = None
    """Engines to start. Default: as many as fit on the GPUs."""


def require_one_engine(choice: EngineOptions, servers: ServerOptions) -> None:
    if choice.engine == "transformers" and (servers.base_url or servers.vllm_args):
        raise ValueError("--engine transformers takes neither --base-url nor vLLM's flags")


class ProofOptions(Options):
    help_group = "Engines"

    skip_proofs: bool = False
    """Do not check each engine's states at its start. The dump records that."""


class ServedImageOptions(ProcessorOptions):
    """Image options for `serve` and `feed`, which have no plan to take them from."""

    help_group = "Images"

    images: bool = False
    """Also take conversations with images."""

    def image_setup(self, model: ModelOptions, facts: ModelFacts) -> ImageSetup | None:
        if not self.images:
            return None
        if not facts.takes_images:
            raise UsageError(f"{model.model} takes no images: drop --images")
        return ImageSetup.of(model, self.mm_processor_kwargs)


@dataclass(frozen=True)
class EngineSettings:
    choice: EngineOptions
    model: ModelOptions
    capture: CaptureOptions
    length: LengthOptions
    servers: ServerOptions
    channel: ChannelOptions
    proofs: ProofOptions
