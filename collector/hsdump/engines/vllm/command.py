"""Builds the command line and environment of a vLLM server, and refuses flags that cannot work."""

import functools
import json
import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.common.options import ModelOptions
from hsdump.common.terminal import log
from hsdump.engines.vllm.flags import flag_count, flag_value, without_flag

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts

_DRAFTS = "a dump only prefills, and a drafter would take over the layers that it captures"
_BALANCED = "hsdump balances the ranks itself, so use only --data-parallel-size"
_MICRO_BATCHES = "micro-batches are not known to return the layers in order"
_BLOCKS_CAPTURE = {
    "--worker-cls": "that is how hsdump loads its plugin",
    "--speculative-config": _DRAFTS,
    "--spec-method": _DRAFTS,
    "--spec-model": _DRAFTS,
    "--kv-sharing-fast-prefill": "it skips prompt tokens",
    "--enable-dbo": _MICRO_BATCHES,
    "--ubatch-size": _MICRO_BATCHES,
    "--enable-elastic-ep": "the ranks must stay as they start",
    "--data-parallel-external-lb": _BALANCED,
    "--data-parallel-hybrid-lb": _BALANCED,
    "--data-parallel-multi-port-external-lb": _BALANCED,
    "--data-parallel-rank": _BALANCED,
    "--grpc": "hsdump speaks HTTP",
}
_PRIVATE = "a server that hsdump starts listens on a private socket"
_NEEDS_PUBLIC_SERVER = {
    "--api-key": _PRIVATE,  # and vLLM could copy the key into its log
    "--ssl-keyfile": _PRIVATE,
    "--ssl-certfile": _PRIVATE,
    "--headless": "such a node serves nothing; see `submit --nodes-per-task`",
}
_TEMPLATE_FLAGS = {
    "--chat-template": "--chat-template",
    "--default-chat-template-kwargs": "--chat-template-kwargs",
}


def require_capturable(flags: Sequence[str]) -> None:
    """Refuse flags under which the plugin cannot capture every token's states."""
    _refuse(flags, _BLOCKS_CAPTURE)
    if flag_count(flags, "--prefill-context-parallel-size") > 1:
        raise UsageError(
            "hsdump cannot capture with prefill context parallelism: use --tensor-parallel-size, "
            "--pipeline-parallel-size or --data-parallel-size"
        )
    is_headless = flag_value(flags, "--headless") is not None
    if not is_headless:  # on a node that serves, this flag turns on vLLM's hybrid balancer
        _refuse(flags, {"--data-parallel-start-rank": _BALANCED})
    if flag_value(flags, "--runner") not in (None, "auto", "generate"):
        raise UsageError("hsdump needs a model that generates: leave out vLLM's --runner")


def without_drafter(flags: Sequence[str]) -> list[str]:
    """Return the flags without those of speculative decoding."""
    names = ("--speculative-config", *(word for word in flags if word.startswith("--spec-")))
    return functools.reduce(without_flag, names, list(flags))


def require_private(flags: Sequence[str]) -> None:
    """Refuse flags that do not fit a server on hsdump's private socket."""
    _refuse(flags, _NEEDS_PUBLIC_SERVER)


def require_model(flags: Sequence[str], model: str) -> None:
    named = flag_value(flags, "--model")
    if named is not None and os.path.realpath(named) != os.path.realpath(model):
        raise UsageError(f"vLLM's flags name the model {named!r}, but --model is {model!r}")


def warn_of_unused(flags: Sequence[str]) -> None:
    for theirs, ours in _TEMPLATE_FLAGS.items():
        if flag_value(flags, theirs) is not None:
            log(
                f"warning: hsdump tokenizes, so vLLM's {theirs} does nothing. Give {ours} before --"
            )


def _refuse(flags: Sequence[str], reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        if flag_value(flags, name) is not None:
            raise UsageError(f"leave out vLLM's {name}: {reason}")


def vllm_installed() -> bool:
    return util.find_spec("vllm") is not None


def _distribution_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def vllm_release() -> tuple[int, ...] | None:
    """Return (major, minor), or None for a renamed build or a source build, which reports 0.1."""
    release = tuple(map(int, re.findall(r"\d+", _distribution_version() or "")[:2]))
    return release if release >= (0, 2) else None


def cpu_build() -> bool:
    version = _distribution_version()
    return version is None or "cpu" in version


def needs_tokenizer(flags: Sequence[str]) -> bool:
    """Whether a flag needs the tokenizer. vLLM builds its parsers at start-up, even if unused."""
    return any(re.match("--.*(parser|reasoning|tool|structured|tokenizer)", word) for word in flags)


def serve_command(model: ModelOptions, args: Sequence[str]) -> list[str]:
    """Return a `vllm serve` command on loopback. `args` come last, so they override defaults."""
    if not vllm_installed():
        raise UsageError("vLLM is not installed: install hsdump[vllm], or use --base-url")
    require_model(args, model.model)
    # `vllm serve` needs a distribution of that very name, which renamed builds lack.
    is_renamed = _distribution_version() is None
    entry = ["hsdump_vllm.serve"] if is_renamed else ["vllm.entrypoints.cli.main", "serve"]
    command = [sys.executable, "-P", "-m", *entry, model.model, "--host", "127.0.0.1"]
    command += ["--disable-uvicorn-access-log"]
    if model.revision:
        command += ["--revision", model.revision]
    if model.trust_remote_code:
        command += ["--trust-remote-code"]
    if _runs_eagerly(args):
        command += ["--enforce-eager"]  # compiling takes minutes on a CPU
    return [*command, *without_flag(args, "--model")]


def _runs_eagerly(args: Sequence[str]) -> bool:
    return cpu_build() and flag_value(args, "--no-enforce-eager") is None


def serve_environment(args: Sequence[str]) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    backends = "--distributed-executor-backend", "--data-parallel-backend"
    multi_node = (
        flag_count(args, "--nnodes") > 1
        or flag_value(args, "--data-parallel-size-local")
        or any(flag_value(args, name) == "ray" for name in backends)
    )
    if not multi_node:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"  # else vLLM contacts a public address for its own
        # Else the ranks listen for each other on the network, with no key.
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if cpu_build() and flag_value(args, "--kv-cache-memory-bytes") is None:
        defaults["VLLM_CPU_KVCACHE_SPACE"] = "1"  # GiB; else it claims nearly all memory
    if _runs_eagerly(args):  # else vLLM still compiles its sampler, during the proofs
        defaults["TORCH_COMPILE_DISABLE"] = "1"
    # The Rust front end takes no body over 32 MiB, and none of hsdump's middleware.
    return defaults | dict(os.environ) | {"VLLM_USE_RUST_FRONTEND": "0"}


def lora_flags(name: str, path: str) -> list[str]:
    try:
        rank = json.loads(Path(path, "adapter_config.json").read_bytes())["r"]
    except (OSError, ValueError, KeyError):
        raise UsageError(f"--lora: {path} is not a folder with an adapter_config.json") from None
    limit = next((limit for limit in LORA_RANKS if limit >= rank), rank)
    module = json.dumps({"name": name, "path": os.path.abspath(path)})
    return ["--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", module]
