"""A unit's conversations, and which rows of a shard hold each of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from hsdump.common.wire import Int32Array, Uint8Array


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


Ranges = list[tuple[int, int]]  # (first row, number of rows), in token order


@dataclass(frozen=True, eq=False)
class Conversation:
    index: int  # its permanent place in the dump
    id: str
    input_ids: Int32Array
    loss_mask: Uint8Array
    image_prompt: ImagePrompt | None = None

    def __len__(self) -> int:
        return len(self.input_ids)

    def tail(self, start: int) -> "Conversation":
        """A true tail knows nothing of images, and so must share rows with no other."""
        ids, mask = self.input_ids[start:], self.loss_mask[start:]
        return Conversation(self.index, self.id, ids, mask) if start else self

    @property
    def images(self) -> tuple[Image, ...]:
        return self.image_prompt.images if self.image_prompt else ()

    @property
    def keys(self) -> np.ndarray:
        return sharing_keys(self.input_ids, self.images)

    @property
    def token_hash(self) -> bytes:
        return token_hash(
            self.input_ids.astype(">i4").tobytes(), self.loss_mask.tobytes(), self.images
        )


def token_hash(big_endian_ids: bytes, mask: bytes, images: Sequence[Image]) -> bytes:
    """A conversation's identity, as the plan's ledger has it."""
    return xxhash.xxh3_128_digest(big_endian_ids + mask + "".join(i.hash for i in images).encode())


def sharing_keys(input_ids: np.ndarray, images: Sequence[Image]) -> np.ndarray:
    """A number for each token. Conversations have the same states as far as these agree.

    Two images of one size have the same ids, so their tokens get a negative number from the hash.
    """
    keys = input_ids.astype(np.int64) if images else input_ids
    for image in images:
        keys[image.tokens] = ~(int(image.hash[:16], 16) >> 1)
    return keys


def contents_hash(conversations: Sequence[Conversation]) -> str:
    """For the stamp of a file that holds these, in this order."""
    parts = (c.token_hash + c.id.encode(errors="surrogatepass") for c in conversations)
    return xxhash.xxh3_64_hexdigest(b"".join(parts))


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def assign_rows(conversations: Sequence[Conversation], share: bool) -> tuple[list[Ranges], int]:
    """Return each conversation's ranges and the number of rows.

    With `share`, a conversation reuses the rows of the prefix that it has in common with the one
    before it. In the order of their keys, as the plan has them, that finds every shared prefix.
    """
    assigned: list[Ranges] = []
    num_rows = 0
    for position, conversation in enumerate(conversations):
        ranges: Ranges = []
        shared = 0
        if share and position:
            shared = common_prefix(conversations[position - 1].keys, conversation.keys)
            ranges = slice_ranges(assigned[-1], 0, shared)
        if own := len(conversation) - shared:
            if ranges and sum(ranges[-1]) == num_rows:
                ranges[-1] = ranges[-1][0], ranges[-1][1] + own
            else:
                ranges.append((num_rows, own))
            num_rows += own
        assigned.append(ranges)
    return assigned, num_rows


def slice_ranges(ranges: Ranges, start: int, stop: int) -> Ranges:
    """The rows of tokens `start` to `stop`."""
    sliced = []
    for row, count in ranges:
        low, high = max(start, 0), min(stop, count)
        if low < high:
            sliced.append((row + low, high - low))
        start, stop = start - count, stop - count
    return sliced
