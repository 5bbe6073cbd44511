"""A caller's request for states, and the checks of a request that has images."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hsdump.dataset.feed_protocol import ImageRequest
from hsdump.prepare.images.bytes import check_bytes, image_hash, open_image
from hsdump.store.states.conversation import Conversation, Image, ImagePrompt, ReadImage

_HASH = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Request:
    conversation: Conversation
    files: Mapping[str, bytes] = field(default_factory=dict)  # of its images, by hash

    @classmethod
    def of(
        cls, input_ids: np.ndarray, prompt: ImagePrompt | None = None, **files: bytes
    ) -> "Request":
        mask = np.zeros(len(input_ids), np.uint8)
        return cls(Conversation(0, "request", input_ids, mask, prompt), files)

    def gather_images(self, images: Sequence[Image]) -> ReadImage:
        return lambda image: self.files[image.hash]


def with_images(given: ImageRequest, image_token: int | None) -> Request:
    """Check a request with images, and raise ValueError or RowError if it is inconsistent.

    Other callers may be served its cached states, so every hash and position is verified.
    `image_token` is None when the states come from a dump, and then no image files are needed.
    """
    ids, images = given.input_ids, given.prompt.images
    is_covered, end = np.zeros(len(ids), bool), 0
    for image in images:
        if not (_HASH.fullmatch(image.hash) and end <= image.start < image.tokens.stop <= len(ids)):
            raise ValueError("expected images with a hash, in order and within the tokens")
        is_covered[image.tokens], end = True, image.tokens.stop
    if image_token is None:
        return Request.of(ids, given.prompt)
    edges = [at for image in images for at in (image.start, image.tokens.stop - 1)]
    if not images or (ids[edges] != image_token).any() or image_token in ids[~is_covered]:
        raise ValueError("the images' places are not those of the model's image tokens")
    files = {name: data.tobytes() for name, data in given.files.items()}
    if files.keys() != {image.hash for image in images}:
        raise ValueError("expected a file for each image")
    for name, data in files.items():
        check_bytes(data, len(data))
        if image_hash(data) != name:
            raise ValueError("an image's file has another hash than it is sent under")
        open_image(data, "an image")
    return Request.of(ids, given.prompt, **files)
