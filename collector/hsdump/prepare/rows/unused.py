"""Finding what went unused: fields that could have changed a row's tokens, and column flags.

A leftover text is reported if the conversation does not already contain it and it is long enough.
The field's name sets the length: one word is enough under `system_prompt`, while `source` may hold
a long title. A field that is named like a mask is reported unless it says that the row is trained.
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

SpareField = tuple[str, Any]  # a field's path, such as "metadata.reasoning", and its value


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The words in a field's name that show what kind of value it holds.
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
_MIN_WORDS_OF_TEXT, _MIN_WORDS_OF_METADATA = 4, 30
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
# Chinese and Japanese have no spaces, and about two characters a word.
_WORD = re.compile(r"[\u2e80-\u9fff]{1,2}|[^\s\u2e80-\u9fff]+")


def columns_found(data: dict[str, Any], flags: Mapping[str, str]) -> list[str]:
    """Return the column flags whose column has a value in this row."""
    if not flags:
        return []
    columns = Fields(data)
    return [name for name, column in flags.items() if columns.get(column) is not None]


def report_unused(unused: Iterable[str], flags: Mapping[str, str], *, strict: bool) -> None:
    """Warn of column flags that matched no row, or with `strict` raise HsdumpError."""
    named = ", ".join(f"{flag(name)} {flags[name]!r}" for name in unused)
    if named:
        message = f"no row has the column of {named}. Correct the name, or drop the flag"
        if strict:
            raise HsdumpError(f"{message} (an error under --strict)")
        log(f"warning: {message}")


@functools.lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    """Classify a field by its name. The last word counts most: `prompt_id` is an id."""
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


def unused_fields(spare: Iterable[SpareField], used: Any) -> list[str]:
    """Return the paths of the fields to report. `used` holds all the conversation's texts."""
    candidates = [
        each for path, value in spare for each in _candidates(path, path.rpartition(".")[2], value)
    ]
    used_text = "\n".join(map(str, leaves(used))) if candidates else ""
    return [
        path
        for path, texts in candidates
        if texts is None or any(t not in used_text for t in texts)
    ]


def _candidates(path: str, name: str, value: Any) -> Iterator[tuple[str, list[str] | None]]:
    """Yield each path that may be reported, with its texts, or with None if it always is."""
    kind = _kind(name)
    if kind == "never":
        return
    value = unpacked(value)
    if value in (None, "", [], {}):
        return

    if is_about_the_mask(name):
        harmless = {"mask": True, "inverse mask": False}.get(kind, "neither")
        if truth(value) is not harmless:
            yield path, None
    elif kind == "text":
        yield path, [str(leaf).strip() for leaf in leaves(value)]
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _candidates(f"{path}.{key}", key, item)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, str | dict | list):
                yield from _candidates(path, name, item)
    elif isinstance(value, str):
        min_words = _MIN_WORDS_OF_METADATA if kind == "metadata" else _MIN_WORDS_OF_TEXT
        if next(itertools.islice(_WORD.finditer(value), min_words - 1, None), None):
            yield path, [value.strip()]
