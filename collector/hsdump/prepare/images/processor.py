"""The model's image processor, which gives an image's tokens and its pixel inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hsdump.common.errors import UsageError, first_line
from hsdump.common.lazy import torch
from hsdump.common.options import ModelOptions
from hsdump.prepare.images.bytes import decode_image
from hsdump.prepare.rows.conversation import RowError, bad_image, unsupported
from hsdump.store.states.conversation import Conversation, ReadImage

_PROBE_SIZE = 224, 224
_MAX_CACHED_SIZES = 4096


class NoProcessorError(UsageError):
    """The model's files give no processor that hsdump can use."""


@dataclass(frozen=True)
class Expansion:
    """What an image's placeholder expands to."""

    text: str  # the image's tokens, decoded
    grid: tuple[int, ...]


class ImageProcessor:
    def __init__(self, model: ModelOptions, kwargs: dict[str, Any]) -> None:
        self._processor, self._kwargs = _load(model, kwargs), kwargs
        self.placeholder = str(self._processor.image_token)
        self.chat_template = self._processor.chat_template
        self.expand = functools.lru_cache(_MAX_CACHED_SIZES)(self._expand)
        self._check_kwargs()

    def _expand(self, size: tuple[int, int]) -> Expansion:
        """Expand a blank image of this size. Engines check the result with the real image."""
        from PIL import Image

        inputs = self._process([Image.new("RGB", size)])
        ids, tokenizer = inputs["input_ids"][0].tolist(), self._processor.tokenizer
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if tokenizer.encode(text, add_special_tokens=False, verbose=False) != ids:
            raise unsupported("this model's image tokens cannot be written as text; remove the row")
        grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else ()
        return Expansion(text, tuple(grid))

    def model_inputs(self, conversation: Conversation, read: ReadImage) -> dict[str, torch.Tensor]:
        """Return the model's inputs for a conversation, apart from its ids. Raises RowError."""
        images = conversation.images
        inputs = self._process([decode_image(read(each), "an image") for each in images])
        processor_ids, ids = (
            inputs.pop("input_ids"),
            torch.from_numpy(conversation.input_ids).long()[None],
        )
        inputs.pop("attention_mask", None)
        image_token = ids[0, images[0].start]
        made, planned = (processor_ids == image_token).sum(), (ids == image_token).sum()
        if made != planned:
            raise bad_image(f"the processor gives its images {made} tokens, and the plan {planned}")
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = torch.isin(ids, processor_ids[inputs[name] != 0]).long()
        return inputs

    def _process(self, images: Sequence[Any]) -> dict[str, torch.Tensor]:
        try:
            inputs = self._processor(
                text=["\n".join([self.placeholder] * len(images))],
                images=[list(images)],
                add_special_tokens=False,
                return_tensors="pt",
                **self._kwargs,
            )
        except MemoryError:
            raise
        except Exception as error:  # a processor is the model's code and can raise anything
            raise bad_image(
                f"the model's processor refuses an image ({first_line(error)}); resize it"
            ) from error
        return {name: value for name, value in inputs.items() if torch.is_tensor(value)}

    def _check_kwargs(self) -> None:
        """Refuse unknown --mm-processor-kwargs, of which Transformers would only warn."""
        # Older processors have no such listing.
        listing = getattr(self._processor.image_processor, "valid_kwargs", None)
        known = getattr(listing, "__annotations__", self._kwargs)
        if unknown := sorted(self._kwargs.keys() - known.keys()):
            raise UsageError(
                f"--mm-processor-kwargs: the image processor has no {unknown[0]!r}, only "
                + ", ".join(sorted(known))
            )
        try:
            self.expand(_PROBE_SIZE)
        except RowError as error:
            cause = first_line(error.__cause__ or error)
            fault = f"the image processor fails on a plain image ({cause})"
            if self._kwargs:
                raise UsageError(f"{fault}: check --mm-processor-kwargs") from None
            raise NoProcessorError(fault) from None


def _load(model: ModelOptions, kwargs: dict[str, Any]) -> Any:
    """Load the processor. As in vLLM, `kwargs` go here and to each call: some work in only one."""
    from transformers import AutoProcessor

    try:
        source = model.model_dump(include={"revision", "trust_remote_code"})
        processor = AutoProcessor.from_pretrained(model.model, **kwargs | source)
    except ImportError as error:
        raise UsageError(
            f"the image processor of {model.model} needs a package ({first_line(error)}): "
            "install hsdump[images]"
        ) from None
    except Exception as error:  # the hub, processors and remote code share no base class
        raise (UsageError if kwargs else NoProcessorError)(
            f"cannot load the image processor of {model.model} ({first_line(error)})"
        ) from None
    if not all(getattr(processor, name, None) for name in ("image_processor", "image_token")):
        raise NoProcessorError(f"{model.model} has no image processor with a placeholder token")
    return processor
