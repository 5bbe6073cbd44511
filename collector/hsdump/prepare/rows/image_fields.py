"""The ways in which rows name their images, and pairing those with the turns' placeholders."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from hsdump.prepare.rows.conversation import (
    IMAGE_MARK,
    ImageSource,
    Message,
    RowError,
    bad_image,
    unsupported,
)
from hsdump.prepare.rows.fields import EMPTY, IMAGE_KEYS, Fields, unpacked

IMAGE_PARTS = ("image", "image_url", "input_image")
MAX_IMAGES = 256  # in a row
PLACEHOLDER = "<image>"
_SLOT = re.compile(f"{IMAGE_MARK}|{PLACEHOLDER}")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data")
_NO_EFFECT = {"detail", "index", "media_type", "mime_type", "uuid", "cache_control"}


def text_only(where: str, what: str) -> RowError:
    return unsupported(
        f"{where} has {what}, but this model or command takes only text; remove the row"
    )


def take_images(owner: Fields, where: str, is_allowed: bool) -> list[ImageSource]:
    """Those that a row or a turn lists beside its text."""
    name = owner.name_of(None, *IMAGE_KEYS)
    if not (given := unpacked(owner.take(name))) or given is True:
        return []
    if not is_allowed:
        raise text_only(where, repr(name))
    owner.take("image_url")  # beside the image itself, it only says where that came from
    return list(filter(None, map(_source, given if isinstance(given, list) else [given])))


def take_part(part: Fields, unused: list[str]) -> ImageSource | None:
    """None for a part that only marks the place of one of the row's images."""
    source = _source(part.take(None, *_SOURCE_KEYS, "value"))
    left, part.left = part.left, {}
    # Such as Qwen's max_pixels, which its own tools would apply.
    unused += [
        f"turn.content.{key}"
        for key, value in left.items()
        if value not in EMPTY and key not in {*_NO_EFFECT, *_SOURCE_KEYS}
    ]
    return source


def _source(value: Any) -> ImageSource | None:
    while isinstance(value, dict):
        value = Fields(value).get(None, *_SOURCE_KEYS)
    if not isinstance(value, str | bytes | None):
        raise bad_image(f"an image is {reprlib.repr(value)}; give a path, a data URL or bytes")
    return (value.strip() if isinstance(value, str) else value) or None


def add_to_turn(message: Message, sources: list[ImageSource]) -> None:
    """A turn's own list of images goes to its placeholders, or else before its text."""
    if not _SLOT.search(message["content"]):
        message["content"] = "\n".join([*[PLACEHOLDER] * len(sources), message["content"]])
    _fill([message], sources)


def pair_images(messages: list[Message], listed: list[ImageSource] | None) -> list[ImageSource]:
    """Take the turns' `images` out, and return them in order, with the row's in their places.

    `listed` is None if the row has no column of images. PLACEHOLDER is then ordinary text.
    """
    if listed is None and not any("images" in message for message in messages):
        return []
    if listed or not any("images" in message for message in messages):
        _fill(messages, listed or [])
    sources = [source for message in messages for source in message.pop("images", ())]
    if None in sources:
        raise _miscount(len(sources), len(sources) - sources.count(None))
    if len(sources) > MAX_IMAGES:
        raise bad_image(f"{len(sources)} images, over the limit of {MAX_IMAGES}; split the row")
    if any(IMAGE_MARK in m["content"] and "untrained" in m for m in messages):
        raise unsupported("an answer has both an image and untrained ranges; split the answer")
    return sources


def _fill(messages: list[Message], listed: list[ImageSource]) -> None:
    slots = [list(_slots(message)) for message in messages]
    if (count := sum(own.count(None) for own in slots)) != len(listed):
        raise _miscount(count, len(listed))
    spare = iter(listed)
    for message, own in zip(messages, slots, strict=True):
        if own:
            message["images"] = [source or next(spare) for source in own]
            message["content"] = _SLOT.sub(IMAGE_MARK, message["content"])


def _slots(message: Message) -> Iterator[ImageSource | None]:
    own = iter(message.get("images", ()))
    for slot in _SLOT.findall(message["content"]):
        yield next(own, None) if slot == IMAGE_MARK else None


def _miscount(places: int, images: int) -> RowError:
    return bad_image(
        f"{images} image(s) for {places} placeholder(s); give the text one {PLACEHOLDER}, or one "
        "part of type image, for each"
    )
