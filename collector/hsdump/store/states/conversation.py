"""A tokenized conversation, and the rows of a shard that hold its hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from hsdump.common.wire import Int32Array, Uint8Array

UNPLANNED = -1  # the index of a conversation that has no place in a plan yet

Ranges = list[tuple[int, int]]  # (first row, number of rows), in token order


@dataclass(frozen=True)
class Image:
    """An image of a conversation, and the tokens that stand for it."""

    hash: str  # XXH3-128 of its file's bytes, in hex
    num_bytes: int
    start: int  # the position of its first token
    count: int  # the number of its tokens
    grid: tuple[int, ...] = ()  # time, height and width in patches, if the model has M-RoPE

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + self.count)


@dataclass(frozen=True, eq=False)
class ImagePrompt:
    """The prompt that vLLM is sent for a conversation with images. vLLM expands it itself."""

    token_ids: Int32Array  # with one placeholder for each image
    images: tuple[Image, ...]


ReadImage = Callable[[Image], bytes]  # raises RowError if the image is gone or has changed
GatherImages = Callable[[Sequence[Image]], ReadImage]  # prepares to read these images


@dataclass(frozen=True, eq=False)
class Conversation:
    """Token ids and their loss mask, as they pass from the encoder through the plan to a writer."""

    index: int  # its permanent number in the dump, or UNPLANNED
    id: str
    input_ids: Int32Array
    loss_mask: Uint8Array  # unshifted: entry i is about token i
    image_prompt: ImagePrompt | None = None
    notes: tuple[str, ...] = ()  # the encoder's; a plan keeps them in its ledger instead

    def __len__(self) -> int:
        return len(self.input_ids)

    def numbered(self, index: int, id: str) -> "Conversation":
        """Return the same tokens under this index and id."""
        return Conversation(index, id, self.input_ids, self.loss_mask, self.image_prompt)

    def tail(self, start: int) -> "Conversation":
        """Return the suffix from `start`. It drops its image data, so it must share no rows."""
        if start == 0:
            return self
        return Conversation(self.index, self.id, self.input_ids[start:], self.loss_mask[start:])

    @property
    def images(self) -> tuple[Image, ...]:
        return self.image_prompt.images if self.image_prompt else ()

    @property
    def keys(self) -> np.ndarray:
        return sharing_keys(self.input_ids, self.images)

    @property
    def token_hash(self) -> bytes:
        big_endian_ids = self.input_ids.astype(">i4").tobytes()
        return token_hash(big_endian_ids, self.loss_mask.tobytes(), self.images)


def token_hash(big_endian_ids: bytes, mask: bytes, images: Sequence[Image]) -> bytes:
    """Hash a conversation's tokens, mask and images. The plan's ledger stores this hash."""
    return xxhash.xxh3_128_digest(big_endian_ids + mask + "".join(i.hash for i in images).encode())


def sharing_keys(input_ids: np.ndarray, images: Sequence[Image]) -> np.ndarray:
    """Return a key per token. Two conversations have equal states as far as their keys are equal.

    A text token's key is its id. Images of one size have the same ids, so an image's tokens get a
    negative key that is made from its hash.
    """
    keys = input_ids.astype(np.int64) if images else input_ids
    for image in images:
        keys[image.tokens] = ~(int(image.hash[:16], 16) >> 1)
    return keys


def contents_hash(conversations: Sequence[Conversation]) -> str:
    """Hash the ids and tokens of these conversations, in order, for the file that holds them."""
    parts = (c.token_hash + c.id.encode(errors="surrogatepass") for c in conversations)
    return xxhash.xxh3_64_hexdigest(b"".join(parts))


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """Return the length of the prefix that two arrays have in common."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def assign_rows(conversations: Sequence[Conversation], share: bool) -> tuple[list[Ranges], int]:
    """Return each conversation's rows in a shard, and the shard's number of rows.

    With `share`, a conversation reuses the rows of the prefix that it has in common with the one
    before it. The plan sorts a unit by `keys`, so that this finds every shared prefix.
    """
    assigned: list[Ranges] = []
    num_rows = 0
    for position, conversation in enumerate(conversations):
        ranges: Ranges = []
        num_shared = 0
        if share and position:
            num_shared = common_prefix(conversations[position - 1].keys, conversation.keys)
            ranges = slice_ranges(assigned[-1], 0, num_shared)
        num_new = len(conversation) - num_shared
        if num_new and ranges and sum(ranges[-1]) == num_rows:  # they continue the last range
            ranges[-1] = ranges[-1][0], ranges[-1][1] + num_new
        elif num_new:
            ranges.append((num_rows, num_new))
        num_rows += num_new
        assigned.append(ranges)
    return assigned, num_rows


def slice_ranges(ranges: Ranges, start: int, stop: int) -> Ranges:
    """Return the part of `ranges` that holds tokens `start` to `stop`."""
    sliced = []
    for row, count in ranges:
        low, high = max(start, 0), min(stop, count)
        if low < high:
            sliced.append((row + low, high - low))
        start, stop = start - count, stop - count
    return sliced
