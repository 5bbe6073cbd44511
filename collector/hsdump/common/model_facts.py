"""What a model's config says, read without its weights."""

from dataclasses import dataclass
from typing import Any

from hsdump.common.dtypes import element_name
from hsdump.common.errors import UsageError, first_line
from hsdump.common.long_rope import original_length
from hsdump.common.options import ModelOptions
from hsdump.common.outages import is_folder
from hsdump.common.weights import absolute_model, weights_revision

UNSTATED_POSITIONS = 2**20  # the length limit for a model whose config has none


@dataclass(frozen=True)
class ModelFacts:
    name: str  # a hub name, or a folder's absolute path
    named_revision: str | None  # --revision
    num_layers: int
    hidden_size: int
    vocab_size: int
    max_positions: int | None
    dtype: str  # bf16, fp16 or fp32
    multimodal: bool = False
    architecture: str = ""
    image_token: int | None = None  # the id of an image's placeholder tokens
    short_rope_length: int | None = None  # see long_rope.py

    @property
    def revision(self) -> str | None:
        """The identity of the weights. The first use may have to hash them."""
        return weights_revision(self.name, self.named_revision)

    @property
    def takes_images(self) -> bool:
        return self.image_token is not None

    def length_limit(self, max_seq_len: int | None) -> int:
        """Turn --max-seq-len into a new dump's limit. By default it is all that a server reads."""
        short = self.short_rope_length
        if short and max_seq_len in (None, short):
            return short - 1  # vLLM counts the sampled token, and must stay with the short factors
        return max_seq_len or self.max_positions or UNSTATED_POSITIONS

    def longest(self, max_seq_len: int) -> int:
        """Give the longest conversation that both the user's limit and the model allow."""
        return min(max_seq_len, self.max_positions or max_seq_len)


def read_model_facts(options: ModelOptions) -> ModelFacts:
    try:
        config = load_config(options)
        text = config.get_text_config()
        sizes = text.num_hidden_layers, text.hidden_size, text.vocab_size
    except Exception as error:  # the hub client and the config classes raise many kinds
        raise model_load_error(options.model, error, "Check --model") from None
    dtype = element_name(text.dtype or config.dtype)
    multimodal = text is not config or hasattr(config, "vision_config")
    image_token = getattr(config, "image_token_id", getattr(config, "image_token_index", None))
    return ModelFacts(
        absolute_model(options.model),
        options.revision,
        *sizes,
        getattr(text, "max_position_embeddings", None),
        dtype if dtype in ("fp16", "fp32") else "bf16",
        multimodal=multimodal,
        architecture=next(iter(getattr(config, "architectures", None) or []), ""),
        image_token=image_token if multimodal else None,
        short_rope_length=original_length(config),
    )


def model_load_error(model: str | None, error: Exception, remedy: str) -> UsageError:
    if "trust_remote_code" in str(error):
        remedy = "Pass --trust-remote-code if you trust it"
    return UsageError(f"cannot load the model {model!r}: {first_line(error)}. {remedy}")


def load_config(options: ModelOptions) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

    if options.model.startswith((".", "/")) and not is_folder(options.model):
        raise FileNotFoundError("there is no such folder")
    values, _ = PretrainedConfig.get_config_dict(options.model, revision=options.revision)
    if values.get("model_type") in (None, *CONFIG_MAPPING) or "auto_map" in values:
        return AutoConfig.from_pretrained(
            options.model, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    # vLLM often knows an architecture before the installed Transformers does.
    config = PretrainedConfig(**_plain_values(values), architectures=values.get("architectures"))
    if isinstance(text := values.get("text_config"), dict):
        config.text_config = PretrainedConfig(**_plain_values(text))
    return config


def _plain_values(values: dict[str, Any]) -> dict[str, Any]:
    """Keep only numbers and text, since PretrainedConfig would validate nested values."""
    return {name: value for name, value in values.items() if isinstance(value, int | str)}
