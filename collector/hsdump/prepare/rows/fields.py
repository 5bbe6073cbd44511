"""An object's fields, however they were saved, and which of them have been used."""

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
_TRUTH_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def fields(data: dict[str, Any]) -> dict[str, Any]:
    """Keys in lower case, and no nulls. NaN is how pandas writes a null."""
    found: dict[str, Any] = {}
    for key, value in data.items():
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            name = key.strip().lower()
            if name == key or name not in found:
                found[name] = value
    return found


class Fields:
    """Values by name, in any letter case. What is never taken stays in `left`."""

    def __init__(self, data: Any) -> None:
        """Anything but an object, or the text of one, has no fields."""
        is_object = isinstance(data, dict) or isinstance(data := unpacked(data), dict)
        self._data = data if is_object else {}
        self.found = fields(self._data)
        self.left = self.found.copy()

    def name_of(self, chosen: str | None, *usual: str) -> str | None:
        """The field that a flag chose, or else the first usual one in use."""
        if chosen is not None:
            return name if (name := chosen.strip().lower()) in self.found else None
        first = None
        for name in usual:
            if name in self.found:
                if self.found[name] not in EMPTY:
                    return name
                first = first or name
        return first

    def get(self, chosen: str | None, *usual: str) -> Any:
        name = self.name_of(chosen, *usual)
        return None if name is None else self._data.get(chosen, self.found[name])

    def take(self, chosen: str | None, *usual: str) -> Any:
        if (name := self.name_of(chosen, *usual)) is None:
            return None
        self.left.pop(name, None)
        return self._data.get(chosen, self.found[name])

    def has_column(self, *names: str) -> bool:
        """Even one that is null."""
        return any(key.strip().lower() in names for key in self._data)

    def rename(self, name: str, new: str) -> None:
        self.left[new] = self.found[new] = self.found.pop(name)
        del self.left[name]

    def refuse_media(self, where: str) -> None:
        """Call it once the images are taken."""
        for key in MEDIA_KEYS:
            if key in self.left and self.left[key] and self.left[key] is not True:
                raise unsupported(
                    f"{where} has {key!r}, but only text and a chat's images can be dumped; "
                    "remove the row"
                )


def unpacked(value: Any) -> Any:
    """Tables often hold a list, an object or a null as JSON text, or as Python prints it."""
    if not isinstance(value, str):
        return value
    if (text := value.strip()) in ("null", "None"):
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


def truth(value: Any) -> bool | None:
    """What a truth value or a number says, also as text. None for anything else."""
    if isinstance(value, str):
        try:
            return float(value) > 0
        except ValueError:
            return _TRUTH_WORDS.get(value.strip().lower())
    return value > 0 if isinstance(value, int | float) else None


def leaves(value: Any) -> list[Any]:
    """The texts, numbers and truth values in it, at any depth."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [] if value is None else [value]


def check_unicode(value: Any, where: str) -> None:
    if isinstance(value, str):
        if not value.isascii() and (match := _SURROGATE.search(value)):
            raise unsupported(
                f"{where} has the lone surrogate {match[0]!a}: half a character, or a byte "
                "that is not UTF-8; mend the text, or save the file as UTF-8"
            )
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_unicode(item, where)
