"""What the plugin can serve, and making a model return the layers that it needs."""

import re
import types
from typing import Any

import torch

from hsdump.engines.plugin_setup import PluginSetup

OLDEST_VLLM, NEWEST_VLLM = (0, 26), (0, 35)
EMBEDDED = "use --engine transformers"


class UnsupportedError(RuntimeError):
    """Stops the server at start-up. The launcher finds this line in the log and shows it."""


def check_version(version: str, missing_names: list[str]) -> None:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    from_source = release < (0, 2)  # a build without git tags calls itself 0.1.devN
    if missing_names or not (from_source or OLDEST_VLLM <= release <= NEWEST_VLLM):
        lacks = f" (its model runner has no {', '.join(missing_names)})" if missing_names else ""
        raise UnsupportedError(
            f"hsdump cannot capture on vLLM {version}{lacks}: install vLLM 0.26 to 0.35, "
            f"or {EMBEDDED}"
        )


def check_config(config: Any, setup: PluginSetup) -> None:
    """Refuse the settings under which this worker would not see every token's states."""
    parallel, cache = config.parallel_config, config.cache_config
    passes = config.compilation_config.pass_config
    conflicts = {
        "pipeline parallelism: use --tensor-parallel-size": parallel.pipeline_parallel_size > 1,
        "vLLM's data parallelism: `hsdump run` starts an engine per GPU group by itself": (
            parallel.data_parallel_size > 1
        ),
        "prefill context parallelism: use --tensor-parallel-size": (
            parallel.prefill_context_parallel_size > 1
        ),
        "sequence parallelism: set enable_sp to false in --compilation-config": (
            parallel.tensor_parallel_size > 1 and getattr(passes, "enable_sp", False)  # in 0.26
        ),
        "speculative decoding: leave out --speculative-config": config.speculative_config,
        "--kv-sharing-fast-prefill, which skips prompt tokens": cache.kv_sharing_fast_prefill,
        "a pooling model: use --runner generate": config.model_config.runner_type != "generate",
        "prefix caching and --legacy-meta-file together": (
            setup.legacy_meta_file and cache.enable_prefix_caching
        ),
    }
    for conflict, present in conflicts.items():
        if present:
            raise UnsupportedError(f"hsdump cannot capture with {conflict}")


def capture_layers(model: torch.nn.Module, layers: tuple[int, ...], skip_blocks: bool) -> Any:
    """Make the model return these layers, and return the module that holds its blocks."""
    name = type(model).__name__
    if not hasattr(model, "set_aux_hidden_state_layers"):
        raise UnsupportedError(
            f"vLLM's {name} does not expose its layers: add `-- --model-impl transformers`, "
            f"or {EMBEDDED}"
        )
    exposed: Any = model
    exposed.set_aux_hidden_state_layers(layers)
    holders = [m for m in model.modules() if getattr(m, "aux_hidden_state_layers", None) == layers]
    decoder: Any = holders[-1] if holders else _transformers_decoder(exposed)
    if 0 in layers:
        if not hasattr(decoder, "_maybe_add_hidden_state") or name.startswith("Deepseek"):
            raise UnsupportedError(f"vLLM's {name} has no layer 0: leave it out, or {EMBEDDED}")
        decoder._maybe_add_hidden_state = types.MethodType(_add_copy, decoder)
    if skip_blocks and hasattr(decoder, "end_layer"):
        decoder.end_layer = max(layers[-1], 1)
    return decoder


def _transformers_decoder(model: Any) -> torch.nn.Module:
    inner = getattr(model, "model", model)
    return getattr(inner, "language_model", inner)


def _add_copy(self: Any, found: Any, layer: int, hidden: torch.Tensor, residual: Any) -> Any:
    # Before 0.35 vLLM keeps the embeddings themselves, and the first block then overwrites them.
    hidden = hidden.clone() if residual is None else hidden
    return type(self)._maybe_add_hidden_state(self, found, layer, hidden, residual)


def overrides(config: Any) -> dict[str, str]:
    """vLLM's flags that change the states, beyond what the model's own files say."""
    model = config.model_config
    found = {}
    if model.quantization and not getattr(model.hf_config, "quantization_config", None):
        found["--quantization"] = str(model.quantization)
    if config.cache_config.cache_dtype != "auto":
        found["--kv-cache-dtype"] = str(config.cache_config.cache_dtype)
    if model.hf_overrides:
        found["--hf-overrides"] = str(model.hf_overrides)
    if config.load_config.load_format == "dummy":
        found["--load-format"] = "dummy"
    return found
