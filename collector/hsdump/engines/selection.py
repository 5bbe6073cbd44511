"""Builds a run's engines: on running servers, on a new vLLM per group of GPUs, or Transformers."""

import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from hsdump.common import long_rope
from hsdump.common.errors import UsageError
from hsdump.common.model_facts import ModelFacts, read_model_facts
from hsdump.common.tasks import num_cores
from hsdump.common.terminal import log
from hsdump.common.weights import hashes_of, same_weights
from hsdump.engines.base import Engine
from hsdump.engines.capture_options import ChannelOptions
from hsdump.engines.options import EngineSettings
from hsdump.engines.vllm.base import Server
from hsdump.engines.vllm.channel import Channel, ServerInfo
from hsdump.engines.vllm.command import (
    cpu_build,
    needs_tokenizer,
    require_capturable,
    require_model,
    vllm_installed,
)
from hsdump.engines.vllm.engine import VllmEngine
from hsdump.engines.vllm.length import Lengths
from hsdump.engines.vllm.nodes import Node, server_kind
from hsdump.engines.vllm.owned import OwnedServer
from hsdump.engines.vllm.plugin_setup import ENV_NAME, PluginSetup
from hsdump.engines.vllm.topology import Topology
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.settings import DumpSettings

CORES_PER_FRONT_END, MAX_FRONT_ENDS = 3, 8
IMAGE_FLAGS = "--limit-mm-per-prompt", '{"video": 0, "audio": 0}', "--mm-processor-cache-gb", "1"
_CHANNEL = "channel"  # a subfolder of an owned server's private folder


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    named = os.getenv("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(number) for number in range(count)]


def uses_vllm(settings: EngineSettings) -> bool:
    if settings.choice.engine != "auto":
        return settings.choice.engine == "vllm"
    if settings.servers.base_url or settings.servers.vllm_args:
        chosen, why = True, "the flags ask for it"
    elif not vllm_installed():
        chosen, why = False, "vLLM is not installed"
    else:
        chosen = bool(visible_gpus())
        why = "it is installed and there is a GPU" if chosen else "there is no GPU"
    log(f"Engine: {'vllm' if chosen else 'transformers'}, since {why}.")
    return chosen


def check_vllm_flags(settings: EngineSettings) -> None:
    """Refuse what cannot work, before any weights load."""
    flags = settings.servers.vllm_flags
    require_model(flags, settings.model.model)
    require_capturable(flags)
    Topology.of(flags)


def gpu_groups(gpus: Sequence[str], size: int, wanted: int | None) -> list[Sequence[str]]:
    """Return each engine's GPUs. An empty group leaves the choice of devices to the engine."""
    if not gpus or size > len(gpus):  # on the CPU, or across nodes
        return [[]] * (wanted or 1)
    groups = [gpus[start : start + size] for start in range(0, len(gpus) - size + 1, size)]
    if wanted and wanted > len(groups):
        raise UsageError(f"--num-engines {wanted} needs {wanted * size} GPUs; {len(gpus)} are here")
    return groups[:wanted]


def own_servers(
    settings: EngineSettings,
    log_folder: Path | None,
    *,
    images: ImageSetup | None = None,
    node: Node | None = None,
    lengths: Lengths | None = None,
) -> list[OwnedServer]:
    """Set up a server with the plugin for each group of GPUs, without starting it."""
    size = Topology.of(settings.servers.vllm_flags).gpus_per_node
    wanted = 1 if node else settings.choice.num_engines
    groups = gpu_groups([] if cpu_build() else visible_gpus(), size, wanted)
    facts = read_model_facts(settings.model)
    logs = log_files(log_folder) if log_folder else itertools.repeat(None)
    lengths = lengths or Lengths(settings.length.max_seq_len)
    return [
        _own_server(settings, facts, gpus, log_file, images, node, lengths)
        for gpus, log_file in zip(groups, logs, strict=False)
    ]


def log_files(folder: Path, name: str = "vllm") -> Iterator[Path]:
    """Yield a log file's path for each of this process's servers."""
    stem = f"{name}-{socket.gethostname()}-{os.getpid()}"
    return (folder / f"{stem}-{number}.log" for number in itertools.count())


def _own_server(
    settings: EngineSettings,
    facts: ModelFacts,
    gpus: Sequence[str],
    log_file: Path | None,
    images: ImageSetup | None,
    node: Node | None,
    lengths: Lengths,
) -> OwnedServer:
    folder, capture, flags = OwnedServer.new_folder(), settings.capture, settings.servers.vllm_flags
    topology = Topology.of(flags)
    channel_parent = node.folder if node and topology.needs_shared_channel else folder
    setup = PluginSetup(
        layers=capture.layer_ids(facts.num_layers),
        final_state=not capture.no_final_state,
        skip_blocks=capture.no_final_state,
        channel=channel_parent / _CHANNEL,
        topology=topology,
        host_buffer=capture.host_buffer,
        images=images,
        weight_hashes=hashes_of(settings.model.model, settings.servers.lora_path),
    )
    max_model_len = lengths.max_model_len(facts)
    defaults = [*setup.default_flags(), "--max-model-len", max_model_len]
    env = setup.environment()
    if facts.max_positions and max_model_len == str(facts.max_positions + 1):
        env["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    if images:
        defaults += image_flags(0 if node else len(gpus))
    elif facts.multimodal:  # leaves the vision and audio encoders out, but needs the tokenizer
        defaults += ["--language-model-only"]
    elif not needs_tokenizer(flags):
        defaults += ["--skip-tokenizer-init"]
    if gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    server = server_kind(node)(
        settings.model,
        settings.servers,
        default_args=defaults,
        required_args=setup.required_flags(flags, facts),
        env=env,
        log_file=log_file,
        folder=folder,
    )
    server.advise = lengths.advise
    return server


def image_flags(num_gpus: int) -> list[str]:
    """Return vLLM's flags for images. A front end preprocesses on one thread, so use several."""
    cores = num_gpus and num_cores() * num_gpus // len(visible_gpus())
    count = min(cores // CORES_PER_FRONT_END, MAX_FRONT_ENDS)
    return [*IMAGE_FLAGS, *(["--api-server-count", str(count)] if count > 1 else [])]


def channel_of(server: Server, options: ChannelOptions) -> Channel:
    if isinstance(server, OwnedServer):
        return Channel(PluginSetup.model_validate_json(server.env[ENV_NAME]).channel)
    return Channel.of(options)


def make_engines(
    settings: EngineSettings,
    dump: DumpSettings,
    images: ImageSetup | None,
    servers: Sequence[Server],
) -> list[Engine]:
    """Return an engine per server or, without servers, a Transformers engine per GPU."""
    proves = not settings.proofs.skip_proofs
    if servers:
        return [
            VllmEngine(
                server,
                channel_of(server, settings.channel),
                partial(check_server, server.client.name, dump, images),
                proves=proves,
            )
            for server in servers
        ]
    from hsdump.engines.transformers_engine import TransformersEngine

    devices = [f"cuda:{number}" for number in range(len(visible_gpus()))]
    groups = gpu_groups(devices, 1, settings.choice.num_engines)
    make = partial(TransformersEngine, settings.model, settings.servers.lora_path, dump, images)
    return [make(group[0] if group else "cpu", proves) for group in groups]


def check_server(
    name: str, settings: DumpSettings, images: ImageSetup | None, info: ServerInfo
) -> None:
    """Refuse a server that would not produce the states that the dump needs."""
    if info.revision and settings.revision:
        same_model = same_weights(info.revision, settings.revision)
    else:
        same_model = os.path.realpath(info.model) == os.path.realpath(settings.model)
    shape = settings.num_layers, settings.hidden_size
    if not same_model or (info.num_layers, info.hidden_size) != shape:
        raise UsageError(
            f"{name} serves {info.model} (revision {info.revision}), but the dump is of "
            f"{settings.model} (revision {settings.revision}): check --model and --base-url"
        )
    long_rope.require_factors(name, info.record.conditions, settings.max_seq_len)
    if not set(settings.layers) <= set(info.layers):
        wanted = ",".join(map(str, settings.layers))
        raise UsageError(
            f"{name} captures layers {list(info.layers)}, but the dump needs "
            f"{list(settings.layers)}: start it with `hsdump serve --layers {wanted}`"
        )
    if settings.final_state and not info.final_state:
        raise UsageError(f"{name} runs with --no-final-state, but the dump needs the final state")
    if images and not info.images:
        raise UsageError(f"{name} takes no images: start it with `hsdump serve --images`")
    if images and info.images != images:
        raise UsageError(f"{name} has {info.images}, but the dump was planned with {images}")
    if settings.lora and not same_weights(info.adapter_revision, settings.lora):
        raise UsageError(f"{name} has another adapter under that name: {info.adapter}")
