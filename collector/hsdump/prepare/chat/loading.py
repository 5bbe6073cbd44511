"""Loading a model's tokenizer, and a chat template from a file."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.globs import matching_in
from hsdump.common.options import ModelOptions
from hsdump.common.text import decode

_VOCABULARY_FILES = ("*token*", "vocab*", "*.model", "tekken.json")


def load_tokenizer(model: ModelOptions, *, for_jinja: bool = False) -> Any | None:
    """Load the tokenizer that vLLM would use, or return None for a model folder without one.

    With `for_jinja`, a mistral-common tokenizer is replaced by one that can render a template.
    """
    folder = Path(model.model)
    has_vocabulary = any(matching_in(folder, name) for name in _VOCABULARY_FILES)
    if (folder / "config.json").is_file() and not has_vocabulary:
        return None  # Transformers 5 would make up an empty one
    from transformers import AutoTokenizer

    try:
        source = model.model_dump(include={"revision", "trust_remote_code"})
        tokenizer = AutoTokenizer.from_pretrained(model.model, **source)
        # vLLM takes Mistral's own tokenizer only beside Mistral's own weights, as on the hub.
        has_mistral_weights = bool(matching_in(folder, "consolidated*"))
        is_converted = (folder / "tokenizer.json").is_file() and not has_mistral_weights
        if is_mistral_common(tokenizer) and (is_converted or for_jinja):
            return _without_mistral_common(model, tokenizer)
        return tokenizer
    except Exception as error:  # the hub, tokenizers and remote code share no base class
        remedy = "check --model and --revision"
        if "trust_remote_code" in str(error):
            remedy = "if you trust its code, add --trust-remote-code"
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"cannot load the tokenizer of {model.model} ({cause}); {remedy}"
        ) from error


def is_mistral_common(tokenizer: Any) -> bool:
    """Whether this is mistral-common's tokenizer, which has no Jinja, offsets or added tokens."""
    return type(tokenizer).__name__.startswith("MistralCommon")


def added_tokens(tokenizer: Any) -> Collection[str]:
    if not is_mistral_common(tokenizer):
        return tokenizer.get_added_vocab()
    inner = tokenizer.tokenizer.instruct_tokenizer.tokenizer  # Transformers 4 does not list them
    return [inner.id_to_piece(token) for token in inner.special_ids]


def _without_mistral_common(model: ModelOptions, tokenizer: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    if Path(model.model, "tokenizer.json").is_file():
        return PreTrainedTokenizerFast.from_pretrained(model.model)
    from transformers.integrations.mistral import convert_tekken_tokenizer

    return convert_tekken_tokenizer(str(tokenizer._tokenizer_path))


def read_template_file(path: Path) -> str:
    """Read a Jinja file, or a JSON file with a `chat_template` key, with plain line ends."""
    try:
        source = decode(path.read_bytes()).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read --chat-template {path}: {error}") from None
    try:
        document = json.loads(source)
    except ValueError:
        return source
    if not isinstance(document, dict) or not isinstance(document.get("chat_template"), str):
        raise UsageError(f"--chat-template {path} is JSON with no chat_template; give a Jinja file")
    return document["chat_template"]
