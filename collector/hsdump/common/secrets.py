"""Keeping keys out of messages that quote what the user typed."""

import re
from collections.abc import Sequence

HIDDEN = "***"

_CREDENTIALS = re.compile(r"(?<=:/)(/?)[^\s'\"]*@")  # of a URL, whose // a Path has made one /
_SECRET_FLAG = re.compile(r"-[\w-]*(key|token|secret|password)", re.IGNORECASE)
_SECRET_OVERRIDE = re.compile(
    r"\b(\w+\.(?:wandb_key|swanlab_key|\w*_token))=[^\s']+"
)  # of trainers


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(rf"\1{HIDDEN}@", text)


def is_secret_flag(word: str) -> bool:
    return bool(_SECRET_FLAG.fullmatch(word.partition("=")[0]))


def without_keys(text: str, words: Sequence[str]) -> str:
    """Hide the values that a command line gives to flags like --api-key, mistyped ones too."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if is_secret_flag(word) and (key := word.partition("=")[2] or following):
            text = re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", HIDDEN, text)
    return without_credentials(_SECRET_OVERRIDE.sub(rf"\1={HIDDEN}", text))
