"""`hsdump serve`: the command line of a vLLM server with the plugin set up."""

import json
import os
from pathlib import Path
from typing import Self

from pydantic import model_validator

from hsdump.common.listening import OpenPortOptions, address_towards, is_loopback
from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.common.weights import hashes_of
from hsdump.engines.capture_options import CaptureOptions, ChannelOptions
from hsdump.engines.options import ServedImageOptions
from hsdump.engines.vllm.channel import Channel
from hsdump.engines.vllm.client import KEY_VARIABLE
from hsdump.engines.vllm.command import serve_command, serve_environment
from hsdump.engines.vllm.flags import flag_value, normalise
from hsdump.engines.vllm.plugin_setup import PluginSetup
from hsdump.engines.vllm.topology import Topology

KEYED_ROUTES = "hsdump_vllm.keyed_routes.OnlyKeyedRoutes"


class ServeConfig(
    OpenPortOptions, ServedImageOptions, ChannelOptions, CaptureOptions, ModelOptions
):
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
    flags = normalise(config.vllm_args)
    flags += _guard_port(config, flags)
    facts = read_model_facts(config)
    setup = PluginSetup(
        layers=config.layer_ids(facts.num_layers),
        final_state=not config.no_final_state,
        skip_blocks=config.no_final_state,
        channel=Channel.of(config).folder,
        host_buffer=config.host_buffer,
        legacy_meta_file=config.legacy_meta_file and config.legacy_meta_file.absolute(),
        topology=Topology.of(flags),
        images=config.image_setup(config, facts),
        weight_hashes=hashes_of(config.model),
    )
    if config.mm_processor_kwargs and not config.images:  # it is vLLM's flag too
        flags += ["--mm-processor-kwargs", json.dumps(config.mm_processor_kwargs)]
    args = [*setup.default_flags(), *flags, *setup.required_flags(flags, facts)]
    env = serve_environment(args) | setup.environment()
    if setup.topology.nodes > 1 and "VLLM_HOST_IP" not in env:  # else vLLM tries a public address
        env["VLLM_HOST_IP"] = address_towards(flag_value(flags, "--master-addr") or "127.0.0.1")
    return serve_command(config, args), env


def _guard_port(config: ServeConfig, flags: list[str]) -> list[str]:
    """Refuse to listen on the network without a key. With one, return flags that enforce it."""
    host = flag_value(flags, "--host")
    has_no_port = any(flag_value(flags, name) is not None for name in ("--uds", "--headless"))
    if host is None or has_no_port or is_loopback(host):
        return []
    key = flag_value(flags, "--api-key")
    if key is None:  # even an empty flag hides the variable from vLLM
        key = os.getenv(KEY_VARIABLE)
    if key:
        return ["--middleware", KEYED_ROUTES]
    config.allow_without_key(host, KEY_VARIABLE)
    return []
