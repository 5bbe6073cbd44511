"""What a conversation records of its images. Their pixels stay in the input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hsdump.common.wire import Int32Array


@dataclass(frozen=True)
class Image:
    hash: str  # XXH3-128 of its file's bytes, in hex
    num_bytes: int
    start: int  # the first token that stands for it
    count: int
    grid: tuple[int, ...] = ()  # time, height and width in patches, if the model has M-RoPE

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + self.count)


@dataclass(frozen=True, eq=False)
class ImagePrompt:
    """What vLLM takes in place of the expanded ids."""

    token_ids: Int32Array  # with one placeholder for each image
    images: tuple[Image, ...]


ReadImage = Callable[[Image], bytes]  # raises RowError if it is gone or has changed
GatherImages = Callable[[Sequence[Image]], ReadImage]  # finds them, in as few passes as it can
