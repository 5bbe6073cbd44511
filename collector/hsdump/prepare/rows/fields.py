"""Reading the fields of a row, turn or part, however they were saved, and tracking those used."""

import ast
import json
import math
import re
import warnings
from typing import Any

from hsdump.prepare.rows.conversation import RowError, unsupported
from hsdump.prepare.rows.records import parse_json

IMAGE_KEYS = ("images", "image", "image_url")
MEDIA_KEYS = (*IMAGE_KEYS, "audio", "audios", "video", "videos")
EMPTY: tuple[Any, ...] = (None, "", [])
_MAX_PYTHON_CHARS = 2**21  # Python's parser takes about 500 bytes for an item of a list
_SURROGATE = re.compile("[\ud800-\udfff]")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_TRUTH_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def fields(data: dict[str, Any]) -> dict[str, Any]:
    """Return the fields under lower-case names, without nulls. NaN is pandas' null."""
    found: dict[str, Any] = {}
    for key, value in data.items():
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            name = key.strip().lower()
            if name == key or name not in found:
                found[name] = value
    return found


class Fields:
    """An object's values by name, in any letter case. `left` has those that were not taken.

    Lookups take `chosen`, a name that the user gave with a flag, and the `usual` names to try if
    it is None.
    """

    def __init__(self, data: Any) -> None:
        if not isinstance(data, dict):
            data = unpacked(data)
        self._data = data if isinstance(data, dict) else {}
        self.found = fields(self._data)
        self.left = self.found.copy()

    def name_of(self, chosen: str | None, *usual: str) -> str | None:
        """Return the name to read, or None. Among the usual names, one with content wins."""
        if chosen is not None:
            name = chosen.strip().lower()
            return name if name in self.found else None
        first_empty = None
        for name in usual:
            if name in self.found:
                if self.found[name] not in EMPTY:
                    return name
                first_empty = first_empty or name
        return first_empty

    def get(self, chosen: str | None, *usual: str) -> Any:
        name = self.name_of(chosen, *usual)
        return None if name is None else self._data.get(chosen, self.found[name])

    def take(self, chosen: str | None, *usual: str) -> Any:
        """Like `get`, and mark the field as used."""
        name = self.name_of(chosen, *usual)
        if name is None:
            return None
        self.left.pop(name, None)
        return self._data.get(chosen, self.found[name])

    def has_column(self, *names: str) -> bool:
        """Whether any of these names is a key, even with a null value."""
        return any(key.strip().lower() in names for key in self._data)

    def rename(self, name: str, new: str) -> None:
        self.left[new] = self.found[new] = self.found.pop(name)
        del self.left[name]

    def refuse_media(self, where: str) -> None:
        """Raise RowError if an image, audio or video field has not been taken."""
        for key in MEDIA_KEYS:
            if key in self.left and self.left[key] and self.left[key] is not True:
                raise unsupported(
                    f"{where} has {key!r}, but only text and a chat's images can be dumped; "
                    "remove the row"
                )


def unpacked(value: Any) -> Any:
    """Parse a list, object or null that was saved as JSON or Python text. Keep anything else."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text in ("null", "None"):
        return None
    if not text.startswith(("[", "{")):
        return value
    try:
        return parse_json(text)
    except ValueError:
        return _from_python(text) or value
    except RowError:  # nested too deep to be anything but text
        return value


def _from_python(text: str) -> Any:
    if len(text) > _MAX_PYTHON_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return parse_json(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, RowError):
        return None


def name_words(name: str) -> list[str]:
    return [word.lower() for word in _NAME_WORD.findall(name)]


def truth(value: Any) -> bool | None:
    """Read a boolean or a number, also one saved as text, as a boolean. None for anything else."""
    if isinstance(value, str):
        try:
            return float(value) > 0
        except ValueError:
            return _TRUTH_WORDS.get(value.strip().lower())
    return value > 0 if isinstance(value, int | float) else None


def leaves(value: Any) -> list[Any]:
    """Return all the strings, numbers and booleans in a value, at any depth."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [] if value is None else [value]


def check_unicode(value: Any, where: str) -> None:
    """Raise RowError if any text in a value has a lone surrogate, which no tokenizer takes."""
    if isinstance(value, str):
        if not value.isascii() and (match := _SURROGATE.search(value)):
            raise unsupported(
                f"{where} has the lone surrogate {match[0]!a}: half a character, or a byte "
                "that is not UTF-8; mend the text, or save the file as UTF-8"
            )
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_unicode(item, where)
