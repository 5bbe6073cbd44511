"""Checks that the plugin supports a server, and lists its settings that change the states."""

import os
import re
from typing import Any

import torch

from hsdump.common import long_rope
from hsdump.common.dtypes import element_name
from hsdump.engines.vllm.plugin_setup import PluginSetup

OLDEST_VLLM, NEWEST_VLLM = (0, 26), (0, 36)
USE_TRANSFORMERS = "use --engine transformers"
_QUANTIZED_SSM_TYPES = ("int8", "fp8")
_STATE_ENV_VARS = ("VLLM_KIMI_K3_AUX_ATTN_RES_STREAM",)


class UnsupportedError(RuntimeError):
    """Stops the server at start-up. The launcher finds this line in the log and shows it."""


def check_version(version: str, missing_names: list[str]) -> None:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    from_source = release < (0, 2)  # a build without git tags calls itself 0.1.devN
    if missing_names or not (from_source or OLDEST_VLLM <= release <= NEWEST_VLLM):
        lacks = f" (its model runner has no {', '.join(missing_names)})" if missing_names else ""
        raise UnsupportedError(
            f"hsdump cannot capture on vLLM {version}{lacks}: install vLLM 0.26 to 0.36, "
            f"or {USE_TRANSFORMERS}"
        )


def check_config(config: Any, setup: PluginSetup) -> None:
    """Refuse the settings under which this worker would not see every token's states."""
    parallel, cache, model = config.parallel_config, config.cache_config, config.model_config
    passes = config.compilation_config.pass_config
    conflicts = {
        "other parallel sizes than `hsdump serve` was given": (
            (parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
            != (setup.topology.tensor, setup.topology.stages)
        ),
        "tensor, data, expert and pipeline parallelism all at once: leave one of them out": (
            parallel.pipeline_parallel_size > 1 and parallel.use_sequence_parallel_moe
        ),
        "micro-batches: leave out --enable-dbo": getattr(parallel, "use_ubatching", False),
        "float16, in which vLLM scales this model's layers: use --dtype bfloat16 after --": (
            model.dtype == torch.float16
            and hasattr(model.hf_text_config, "kv_lora_rank")
            and getattr(model.hf_text_config, "routed_scaling_factor", 1) != 1
        ),
        "prefill context parallelism: use --tensor-parallel-size": (
            parallel.prefill_context_parallel_size > 1
        ),
        "sequence parallelism: set enable_sp to false in --compilation-config": (
            parallel.tensor_parallel_size > 1 and getattr(passes, "enable_sp", False)  # in 0.26
        ),
        "speculative decoding: leave out --speculative-config": config.speculative_config,
        "--kv-sharing-fast-prefill, which skips prompt tokens": cache.kv_sharing_fast_prefill,
        "a pooling model: use --runner generate": model.runner_type != "generate",
        "prefix caching and --legacy-meta-file together": (
            setup.legacy_meta_file and cache.enable_prefix_caching
        ),
    }
    for conflict, present in conflicts.items():
        if present:
            raise UnsupportedError(f"hsdump cannot capture with {conflict}")


def is_quantized(config: Any) -> bool:
    return bool(config.model_config.quantization or _quantized_caches(config.cache_config))


def _quantized_caches(cache: Any) -> dict[str, str]:
    found = {}
    if cache.cache_dtype != "auto":
        found["--kv-cache-dtype"] = str(cache.cache_dtype)
    if in_windows := getattr(cache, "sliding_window_cache_dtype", None):  # since 0.36
        found["--kv-cache-dtype of sliding windows"] = str(in_windows)
    if cache.mamba_ssm_cache_dtype in _QUANTIZED_SSM_TYPES:
        found["--mamba-ssm-cache-dtype"] = str(cache.mamba_ssm_cache_dtype)
    return found


def overrides(config: Any) -> dict[str, str]:
    """Return vLLM's flags that change the states by overriding the model's own files."""
    model = config.model_config
    found = _quantized_caches(config.cache_config)
    if model.quantization and not getattr(model.hf_config, "quantization_config", None):
        found["--quantization"] = str(model.quantization)
    if model.hf_overrides:
        found["--hf-overrides"] = str(model.hf_overrides)
    if config.load_config.load_format == "dummy":
        found["--load-format"] = "dummy"
    return found


def conditions(config: Any) -> dict[str, str]:
    """Return what else changes the states: the dtype, quantization details and the environment."""
    model, cache = config.model_config, config.cache_config
    found = {"vLLM's --dtype": element_name(model.dtype)}
    found["--quantization-config"] = str(getattr(model, "quantization_config", None) or "not set")
    if cache.cache_dtype != "auto":
        skipped = " ".join(sorted(cache.kv_cache_dtype_skip_layers))
        found["--kv-cache-dtype-skip-layers"] = skipped or "not set"
    found |= long_rope.condition(long_rope.original_length(model.hf_config), model.max_model_len)
    return found | {name: str(int(os.getenv(name) or 0)) for name in _STATE_ENV_VARS}
