"""Which engines a run gets: running servers, vLLM on each group of GPUs, or Transformers."""

import contextlib
import os
import resource
import socket
from collections.abc import AsyncIterator, Sequence
from functools import partial

from hsdump.capture.channel import Channel, ServerInfo
from hsdump.config import RunConfig
from hsdump.core.errors import UsageError
from hsdump.core.model_facts import ModelFacts, captured_layers, read_model_facts
from hsdump.core.terminal import log
from hsdump.dump.settings import DumpSettings
from hsdump.engines.base import Engine
from hsdump.engines.plugin_setup import PluginSetup
from hsdump.engines.vllm_engine import VllmEngine
from hsdump.servers.owned import OwnedServer, RunningServer
from hsdump.servers.vllm_command import cpu_build, gpus_per_engine, vllm_installed

Served = tuple[RunningServer, Channel]


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    named = os.getenv("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(number) for number in range(count)]


def uses_vllm(config: RunConfig) -> bool:
    if config.engine != "auto":
        return config.engine == "vllm"
    if config.base_url or config.vllm_args or config.regenerate:
        chosen, why = True, "the flags ask for it"
    elif not vllm_installed():
        chosen, why = False, "vLLM is not installed"
    else:
        chosen = bool(visible_gpus())
        why = "it is installed and there is a GPU" if chosen else "there is no GPU"
    log(f"Engine: {'vllm' if chosen else 'transformers'}, since {why}.")
    return chosen


def gpu_groups(gpus: Sequence[str], size: int, wanted: int | None) -> list[Sequence[str]]:
    """The GPUs of each engine. An empty group leaves the choice of devices to the engine."""
    if not gpus or size > len(gpus):  # on the CPU, or across nodes
        return [[]] * (wanted or 1)
    groups = [gpus[start : start + size] for start in range(0, len(gpus) - size + 1, size)]
    if wanted and wanted > len(groups):
        raise UsageError(f"--num-engines {wanted} needs {wanted * size} GPUs; {len(gpus)} are here")
    return groups[:wanted]


@contextlib.asynccontextmanager
async def open_servers(config: RunConfig) -> AsyncIterator[list[Served]]:
    """The run's vLLM servers, not yet started. Those of our own are stopped on the way out."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # every request in flight holds a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    async with contextlib.AsyncExitStack() as stack:
        served: list[Served] = []
        for url in dict.fromkeys(config.base_url):
            served.append(
                (await stack.enter_async_context(RunningServer(url, config)), Channel.of(config))
            )
        if not config.base_url:
            size = gpus_per_engine(config.vllm_args)
            gpus = [] if cpu_build() else visible_gpus()
            groups, facts = gpu_groups(gpus, size, config.num_engines), read_model_facts(config)
            for number, group in enumerate(groups):
                server, channel = _own_server(config, facts, number, group)
                served.append((await stack.enter_async_context(server), channel))
        yield served


def _own_server(config: RunConfig, facts: ModelFacts, number: int, gpus: Sequence[str]) -> Served:
    folder = OwnedServer.new_folder()
    setup = PluginSetup(
        layers=captured_layers(config, facts.num_layers),
        final_state=not config.no_final_state,
        skip_blocks=config.no_final_state and not config.regenerate,
        channel=folder / "channel",
        host_buffer=config.host_buffer,
    )
    longest = min(config.max_seq_len, facts.max_positions or config.max_seq_len)
    # vLLM wants room for the sampled token too, though that token never enters the model.
    defaults = [*setup.default_flags(), "--max-model-len", str(longest + 1)]
    env = setup.environment()
    if longest == facts.max_positions:
        env["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    if facts.multimodal:  # the other towers stay unloaded; such a model may need its tokenizer
        defaults += ["--language-model-only"]
    elif not config.regenerate:
        defaults += ["--skip-tokenizer-init"]
    if gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    log_name = f"vllm-{socket.gethostname()}-{os.getpid()}-{number}.log"
    server = OwnedServer(
        config,
        config,
        default_args=defaults,
        required_args=setup.required_flags(config.vllm_args),
        env=env,
        log_file=config.output_dir / "logs" / log_name,
        folder=folder,
    )
    return server, Channel(setup.channel)


def make_engines(config: RunConfig, settings: DumpSettings, served: list[Served]) -> list[Engine]:
    """An engine per server; with no server, an embedded one per GPU."""
    if served:
        return [
            VllmEngine(server, channel, partial(check_server, server.client.name, settings))
            for server, channel in served
        ]
    from hsdump.engines.transformers_engine import TransformersEngine

    devices = [f"cuda:{number}" for number in range(len(visible_gpus()))]
    groups = gpu_groups(devices, 1, config.num_engines)
    return [TransformersEngine(config, settings, group[0] if group else "cpu") for group in groups]


def check_server(name: str, settings: DumpSettings, info: ServerInfo) -> None:
    if info.revision and settings.revision:
        same_model = info.revision == settings.revision
    else:
        same_model = os.path.realpath(info.model) == os.path.realpath(settings.model)
    shape = settings.num_layers, settings.hidden_size
    if not same_model or (info.num_layers, info.hidden_size) != shape:
        raise UsageError(
            f"{name} serves {info.model} (revision {info.revision}), but the dump is of "
            f"{settings.model} (revision {settings.revision}): check --model and --base-url"
        )
    if not set(settings.layers) <= set(info.layers):
        wanted = ",".join(map(str, settings.layers))
        raise UsageError(
            f"{name} captures layers {list(info.layers)}, but the dump needs "
            f"{list(settings.layers)}: start it with `hsdump serve --layers {wanted}`"
        )
    if settings.final_state and not info.final_state:
        raise UsageError(f"{name} runs with --no-final-state, but the dump needs the final state")
    if settings.lora and info.adapter_revision != settings.lora:
        raise UsageError(f"{name} has another adapter under that name: {info.adapter}")
