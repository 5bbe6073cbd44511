"""What a model's config says, read without its weights, and which layers a preset means."""

import os
from dataclasses import dataclass
from typing import Any

from hsdump.config import CaptureOptions, Dtype
from hsdump.core.errors import UsageError, first_line
from hsdump.core.options import ModelOptions
from hsdump.core.weights import weights_revision

DFLASH_LAYERS = 5
_DTYPES: dict[str, Dtype] = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@dataclass(frozen=True)
class ModelFacts:
    name: str  # a hub name, or a folder's absolute path
    revision: str | None
    num_layers: int
    hidden_size: int
    vocab_size: int
    max_positions: int | None
    dtype: Dtype
    multimodal: bool = False


def read_model_facts(options: ModelOptions) -> ModelFacts:
    try:
        whole = _load_config(options)
        text = whole.get_text_config()
        sizes = text.num_hidden_layers, text.hidden_size, text.vocab_size
    except Exception as error:  # the hub client and the config classes raise many kinds
        cause = first_line(error)
        custom = "trust_remote_code" in str(error)
        remedy = "Pass --trust-remote-code if you trust it" if custom else "Check --model"
        raise UsageError(f"cannot load the model {options.model!r}: {cause}. {remedy}") from None
    dtype = str(text.dtype or whole.dtype).removeprefix("torch.")
    return ModelFacts(
        os.path.abspath(options.model) if os.path.isdir(options.model) else options.model,
        weights_revision(options.model, options.revision),
        *sizes,
        getattr(text, "max_position_embeddings", None),
        _DTYPES.get(dtype, "bf16"),
        multimodal=text is not whole or hasattr(whole, "vision_config"),
    )


def _load_config(options: ModelOptions) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

    if options.model.startswith((".", "/")) and not os.path.isdir(options.model):
        raise FileNotFoundError("there is no such folder")
    values, _ = PretrainedConfig.get_config_dict(options.model, revision=options.revision)
    if values.get("model_type") in (None, *CONFIG_MAPPING) or "auto_map" in values:
        return AutoConfig.from_pretrained(
            options.model, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    # vLLM often knows an architecture before the installed Transformers does.
    whole = PretrainedConfig(**_plain_values(values))
    if isinstance(text := values.get("text_config"), dict):
        whole.text_config = PretrainedConfig(**_plain_values(text))
    return whole


def _plain_values(values: dict[str, Any]) -> dict[str, Any]:
    """The base class would check the others against what it knows."""
    return {name: value for name, value in values.items() if isinstance(value, int | str)}


def resolve_layers(spec: str, num_layers: int) -> tuple[int, ...]:
    """Turn --layers into ascending ids."""
    spec = spec.strip().lower()
    if spec == "final":
        return ()
    if spec == "eagle3":
        layers = [2, num_layers // 2, num_layers - 3]
    elif spec == "dflash":  # evenly spaced from layer 2 to layer L - 2
        gaps = DFLASH_LAYERS - 1
        layers = [round(1 + i * (num_layers - 4) / gaps) + 1 for i in range(DFLASH_LAYERS)]
    else:
        try:
            layers = [int(part) for part in spec.replace(",", " ").split() or [""]]
        except ValueError:
            raise UsageError(
                f"--layers {spec!r}: expected eagle3, dflash, final, or ids such as 2,15,27"
            ) from None
    if outside := [layer for layer in layers if not 0 <= layer <= num_layers]:
        raise UsageError(
            f"--layers {spec}: layer {outside[0]} is out of range; this model has 0 to {num_layers}"
        )
    if len(set(layers)) < len(layers):
        raise UsageError(
            f"--layers {spec} repeats a layer ({layers} of {num_layers}): name distinct ids"
        )
    return tuple(sorted(layers))


def captured_layers(options: CaptureOptions, num_layers: int) -> tuple[int, ...]:
    layers = resolve_layers(options.layers, num_layers)
    if options.no_final_state and not layers:
        raise UsageError("--layers final with --no-final-state leaves nothing to dump")
    return layers
