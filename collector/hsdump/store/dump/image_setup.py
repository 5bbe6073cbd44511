"""What decides the tokens and pixels that an image becomes. A plan and its engines must agree."""

import json
from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import BaseModel

from hsdump.common.options import ModelOptions
from hsdump.common.text import decode

_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")


class ImageSetup(BaseModel):
    processor: str  # a hash of its files, since the loaded one differs between libraries' versions
    kwargs: dict[str, Any] = {}

    @classmethod
    def of(cls, model: ModelOptions, kwargs: dict[str, Any]) -> Self:
        texts = [_read(model, name) for name in _FILES]
        return cls(processor=xxhash.xxh3_64_hexdigest(json.dumps(texts).encode()), kwargs=kwargs)

    def __str__(self) -> str:
        kwargs = json.dumps(self.kwargs, sort_keys=True)
        return f"the image processor {self.processor} with --mm-processor-kwargs {kwargs}"


def _read(model: ModelOptions, name: str) -> list[str]:
    """Read a processor's file as a list of words, so that its spacing does not matter."""
    from transformers.utils import cached_file

    path = cached_file(
        model.model, name, revision=model.revision, _raise_exceptions_for_missing_entries=False
    )
    return decode(Path(path).read_bytes()).split() if path else []
