"""A caller's request for states, and the checks of a request that has images."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hsdump.dataset.feed_protocol import TOKEN_TYPE, ImageRequest
from hsdump.prepare.images.bytes import check_bytes, image_hash, open_image
from hsdump.store.states.conversation import Conversation, Image, ImagePrompt, Ranges, ReadImage
from hsdump.store.writer.order import Excerpt

_HASH = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Request:
    conversation: Conversation
    files: Mapping[str, bytes] = field(default_factory=dict)  # of its images, by hash
    excerpt_of: Excerpt | None = None

    @classmethod
    def of(
        cls, input_ids: np.ndarray, prompt: ImagePrompt | None = None, **files: bytes
    ) -> "Request":
        mask = np.zeros(len(input_ids), np.uint8)
        return cls(Conversation(0, "request", input_ids, mask, prompt), files)

    def excerpt(self, position_ids: np.ndarray) -> "Request":
        """Ask for only these tokens' states, which a dump can give without the others."""
        whole = self.conversation
        part = Request.of(whole.input_ids[position_ids]).conversation
        return Request(part, excerpt_of=Excerpt(whole, position_ids.astype(np.int32)))

    def gather_images(self, images: Sequence[Image]) -> ReadImage:
        return lambda image: self.files[image.hash]


def split_runs(body: bytes, num_runs: str) -> tuple[Ranges, bytes]:
    """Take a request's runs of positions off its body. Raise ValueError if they are malformed."""
    size = 2 * int(num_runs) * TOKEN_TYPE.itemsize
    if not 0 < size < len(body):
        raise ValueError
    starts, counts = np.frombuffer(body[:size], TOKEN_TYPE).astype(np.int64).reshape(-1, 2).T
    if starts[0] < 0 or counts.min() <= 0 or (starts[1:] < (starts + counts)[:-1]).any():
        raise ValueError
    return list(zip(starts.tolist(), counts.tolist(), strict=True)), body[size:]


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
