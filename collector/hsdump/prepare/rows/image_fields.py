"""Reading the images that a row names, and pairing them with the placeholders in its turns."""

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
from hsdump.store.dump.notes import UNUSED, field_note

IMAGE_PARTS = ("image", "image_url", "input_image")
MAX_IMAGES = 256  # in a row
PLACEHOLDER = "<image>"
_SLOT = re.compile(f"{IMAGE_MARK}|{PLACEHOLDER}")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data")
_HARMLESS_KEYS = {"detail", "index", "media_type", "mime_type", "uuid", "cache_control"}


def text_only(where: str, what: str) -> RowError:
    return unsupported(
        f"{where} has {what}, but this model or command takes only text; remove the row"
    )


def take_images(owner: Fields, where: str, is_allowed: bool) -> list[ImageSource]:
    """Take the images that a row or a turn lists in a field beside its text."""
    name = owner.name_of(None, *IMAGE_KEYS)
    given = unpacked(owner.take(name))
    if not given or given is True:
        return []
    if not is_allowed:
        raise text_only(where, repr(name))
    owner.take("image_url")  # beside the image itself, it only says where that came from
    return list(filter(None, map(_source, given if isinstance(given, list) else [given])))


def take_part(part: Fields, notes: list[str]) -> ImageSource | None:
    """Take an image part's source. None if the part only marks the place of a listed image."""
    source = _source(part.take(None, *_SOURCE_KEYS, "value"))
    left, part.left = part.left, {}
    # Other keys may change the image, as Qwen's max_pixels does in Qwen's own tools.
    notes += [
        field_note(UNUSED, f"turn.content.{key}")
        for key, value in left.items()
        if value not in EMPTY and key not in {*_HARMLESS_KEYS, *_SOURCE_KEYS}
    ]
    return source


def _source(value: Any) -> ImageSource | None:
    while isinstance(value, dict):
        value = Fields(value).get(None, *_SOURCE_KEYS)
    if not isinstance(value, str | bytes | None):
        raise bad_image(f"an image is {reprlib.repr(value)}; give a path, a data URL or bytes")
    return (value.strip() if isinstance(value, str) else value) or None


def add_to_turn(message: Message, sources: list[ImageSource]) -> None:
    """Put a turn's listed images at its placeholders, or before its text if it has none."""
    if not _SLOT.search(message["content"]):
        message["content"] = "\n".join([*[PLACEHOLDER] * len(sources), message["content"]])
    _fill_slots([message], sources)


def pair_images(messages: list[Message], listed: list[ImageSource] | None) -> list[ImageSource]:
    """Remove the turns' `images` keys, and return all the row's images in the text's order.

    `listed` is the row's column of images, which fill the empty placeholders. If the row has no
    such column, `listed` is None and PLACEHOLDER is ordinary text.
    """
    turns_have_images = any("images" in message for message in messages)
    if listed is None and not turns_have_images:
        return []
    if listed or not turns_have_images:
        _fill_slots(messages, listed or [])
    sources = [source for message in messages for source in message.pop("images", ())]
    if None in sources:
        raise _count_mismatch(len(sources), len(sources) - sources.count(None))
    if len(sources) > MAX_IMAGES:
        raise bad_image(f"{len(sources)} images, over the limit of {MAX_IMAGES}; split the row")
    if any(IMAGE_MARK in m["content"] and "untrained" in m for m in messages):
        raise unsupported("an answer has both an image and untrained ranges; split the answer")
    return sources


def _fill_slots(messages: list[Message], listed: list[ImageSource]) -> None:
    slots = [list(_slots(message)) for message in messages]
    num_empty = sum(turn_slots.count(None) for turn_slots in slots)
    if num_empty != len(listed):
        raise _count_mismatch(num_empty, len(listed))
    remaining = iter(listed)
    for message, turn_slots in zip(messages, slots, strict=True):
        if turn_slots:
            message["images"] = [source or next(remaining) for source in turn_slots]
            message["content"] = _SLOT.sub(IMAGE_MARK, message["content"])


def _slots(message: Message) -> Iterator[ImageSource | None]:
    """Yield the image at each of a turn's placeholders, or None where it has none yet."""
    images = iter(message.get("images", ()))
    for slot in _SLOT.findall(message["content"]):
        yield next(images, None) if slot == IMAGE_MARK else None


def _count_mismatch(places: int, images: int) -> RowError:
    return bad_image(
        f"{images} image(s) for {places} placeholder(s); give the text one {PLACEHOLDER}, or one "
        "part of type image, for each"
    )
