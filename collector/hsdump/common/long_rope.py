"""LongRoPE, which Phi models use. It has short factors, and long ones for a longer context.

A vLLM server whose --max-model-len exceeds the model's original length uses the long factors for
every token. Any other uses the short ones, and that is the default. The states differ much.
"""

from collections.abc import Mapping
from typing import Any

from hsdump.common.errors import UsageError

_FACTORS, _ORIGINAL = "LongRoPE's factors", "LongRoPE's original context"  # an engine's conditions


def original_length(config: Any) -> int | None:
    """Return the context up to which the short factors are used, or None without LongRoPE."""
    text, key = config.get_text_config(), "original_max_position_embeddings"
    rope = _parameters(config)
    return (getattr(text, key, None) or rope.get(key)) if "long_factor" in rope else None


def condition(original: int | None, max_model_len: int) -> dict[str, str]:
    """Say which factors a server with this limit uses, if the model has LongRoPE."""
    if not original:
        return {}
    return {_FACTORS: "long" if max_model_len > original else "short", _ORIGINAL: str(original)}


def require_factors(name: str, conditions: Mapping[str, str], max_seq_len: int) -> None:
    """Refuse an engine that uses other factors than a dump with this limit stands for."""
    original = int(conditions.get(_ORIGINAL, 0))
    if not condition(original, max_seq_len + 1).items() <= conditions.items():
        raise UsageError(
            f"{name} uses the {conditions[_FACTORS]} LongRoPE factors, and the dump's "
            f"--max-seq-len of {max_seq_len} stands for the others, which give other states. The "
            f"long ones are for a context over {original}: give both the one that you will serve"
        )


def server_flags(conditions: Mapping[str, str], max_seq_len: int) -> dict[str, str]:
    """Give the flag without which a server would not use this engine's factors."""
    if conditions.get(_FACTORS) != "long":
        return {}
    return {"--max-model-len": str(max(max_seq_len, int(conditions[_ORIGINAL]) + 1))}


def as_served(config: Any, max_seq_len: int) -> Any:
    """Make Transformers use a server's factors. By itself it chooses by each batch's length."""
    original, rope = original_length(config), _parameters(config)
    if original and max_seq_len >= original:
        rope |= {
            f"short_{n}": rope[f"long_{n}"] for n in ("factor", "mscale") if f"long_{n}" in rope
        }
    return config


def _parameters(config: Any) -> dict[str, Any]:
    return getattr(config.get_text_config(), "rope_scaling", None) or {}
