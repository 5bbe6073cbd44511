"""Which of the fields that a row has left over could have changed its text or its mask.

Under any name, running text counts, unless the conversation has it already. A name's words only
move the bar: one word is enough under `system_prompt`, and `source` may hold a long title.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hsdump.common.errors import HsdumpError
from hsdump.common.options import flag
from hsdump.common.terminal import log
from hsdump.prepare.rows.fields import Fields, leaves, truth, unpacked


def columns_found(data: dict[str, Any], flags: Mapping[str, str]) -> list[str]:
    """The flags whose column has a value in this row."""
    columns = Fields(data) if flags else None
    return [name for name, column in flags.items() if columns and columns.get(column) is not None]


def report_unused(unused: Iterable[str], flags: Mapping[str, str], *, strict: bool) -> None:
    named = ", ".join(f"{flag(name)} {flags[name]!r}" for name in unused)
    if message := named and f"no row has the column of {named}. Correct the name, or drop the flag":
        if strict:
            raise HsdumpError(f"{message} (an error under --strict)")
        log(f"warning: {message}")


Spare = tuple[str, Any]  # a field's path, such as "metadata.reasoning", and its value


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TEXT = _words(
    "message conversation dialog dialogue chat turn history prompt instruction input context "
    "question query problem passage document hint system persona human user assistant response "
    "completion output answer reply solution target chosen refusal content text value prefix "
    "suffix reasoning thinking think thought cot rationale analysis explanation tool function "
    "call def argument observation result effort template kwarg"
)
_MASK = _words("mask label loss train training trainable weight learn")
_INVERSE_MASK = _words("masked ignore ignored skip exclude excluded")
_METADATA = _words(
    "id uuid idx index url uri link source dataset origin author title hash path file date time "
    "timestamp at model score rating language lang category topic tag domain subject split agent "
    "name type version country state signature"
)
_NEVER = _words("license licence copyright citation rejected")
_LEAST_WORDS_OF_TEXT, _LEAST_WORDS_OF_METADATA = 4, 30
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
# Chinese and Japanese have no spaces, and about two characters a word.
_WORD = re.compile(r"[\u2e80-\u9fff]{1,2}|[^\s\u2e80-\u9fff]+")


@functools.lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    """A name's last word says what it holds: `prompt_id` is an id."""
    words = [word.lower() for word in _NAME_WORD.findall(name)] or [""]
    last = {words[-1], words[-1].removesuffix("s")}
    every = {*words, *last}
    if every & _NEVER:
        return "never"
    if last & _METADATA:
        return "metadata"
    if name in ("mask", "channel", "recipient") or words[:2] == ["train", "on"]:
        return "switch"  # any value may be meant to change something
    if every & _INVERSE_MASK:
        return "inverse mask"
    if every & _MASK:
        return "mask"
    return "text" if last & _TEXT else "other"


def is_metadata(name: str) -> bool:
    return _kind(name) in ("never", "metadata")


def is_about_the_mask(name: str) -> bool:
    return _kind(name) in ("switch", "inverse mask", "mask")


def unused_fields(spare: Iterable[Spare], used: Any) -> list[str]:
    """The paths of those that matter. `used` holds all the texts of the conversation."""
    suspects = [
        each for path, value in spare for each in _suspects(path, path.rpartition(".")[2], value)
    ]
    said = "\n".join(map(str, leaves(used))) if suspects else ""
    return [path for path, texts in suspects if texts is None or any(t not in said for t in texts)]


def _suspects(path: str, name: str, value: Any) -> Iterator[tuple[str, list[str] | None]]:
    """Each with the texts that the conversation must have to clear it, or None if none can."""
    kind = _kind(name)
    if kind == "never" or (value := unpacked(value)) in (None, "", [], {}):
        return
    if is_about_the_mask(name):
        harmless = {"mask": True, "inverse mask": False}.get(kind, "neither")
        if truth(value) is not harmless:
            yield path, None
    elif kind == "text":
        yield path, [str(leaf).strip() for leaf in leaves(value)]
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _suspects(f"{path}.{key}", key, item)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, str | dict | list):
                yield from _suspects(path, name, item)
    elif isinstance(value, str):
        least = _LEAST_WORDS_OF_METADATA if kind == "metadata" else _LEAST_WORDS_OF_TEXT
        if next(itertools.islice(_WORD.finditer(value), least - 1, None), None):
            yield path, [value.strip()]
