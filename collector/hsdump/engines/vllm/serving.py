"""`hsdump serve`: the command line of a vLLM server with the plugin set up."""

import json
from pathlib import Path
from typing import Self

from pydantic import model_validator

from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.engines.capture_options import CaptureOptions, ChannelOptions
from hsdump.engines.options import ServedImageOptions
from hsdump.engines.vllm.channel import Channel
from hsdump.engines.vllm.command import serve_command, serve_environment
from hsdump.engines.vllm.flags import flag_count, normalise
from hsdump.engines.vllm.plugin_setup import PluginSetup


class ServeConfig(ServedImageOptions, ChannelOptions, CaptureOptions, ModelOptions):
    first_flags = ("layers", "no_final_state")

    legacy_meta_file: Path | None = None
    """Also dump requests without a key, as this file of ModelOpt's protocol says."""
    vllm_args: list[str] = []
    """vLLM's own flags."""

    @model_validator(mode="after")
    def _modelopt_needs_the_final_state(self) -> Self:
        if self.legacy_meta_file and self.no_final_state:
            raise ValueError("--legacy-meta-file needs the final state: drop --no-final-state")
        return self


def server_process(config: ServeConfig) -> tuple[list[str], dict[str, str]]:
    """Return the server's command and environment."""
    flags, facts = normalise(config.vllm_args), read_model_facts(config)
    setup = PluginSetup(
        layers=config.layer_ids(facts.num_layers),
        final_state=not config.no_final_state,
        skip_blocks=config.no_final_state,
        channel=Channel.of(config).folder,
        host_buffer=config.host_buffer,
        legacy_meta_file=config.legacy_meta_file and config.legacy_meta_file.absolute(),
        num_ranks=flag_count(flags, "--data-parallel-size"),
        images=config.image_setup(config, facts),
    )
    if config.mm_processor_kwargs and not config.images:  # it is vLLM's flag too
        flags += ["--mm-processor-kwargs", json.dumps(config.mm_processor_kwargs)]
    args = [*setup.default_flags(), *flags, *setup.required_flags(flags, facts)]
    return serve_command(config, args), serve_environment(args) | setup.environment()
