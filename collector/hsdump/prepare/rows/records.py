"""One row as its file holds it. `Record.load` parses it, so that worker processes can do that."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hsdump.prepare.rows.conversation import RowError

MAX_ROW_CHARS = 32 * 2**20
MAX_DEPTH = 64
_BINARY_FIELDS = ("image", "images", "bytes")  # in any other field, bytes are decoded as text

# JSON text, a row of an Arrow table, or why the row could not be read.
Payload = str | dict[str, Any] | RowError

# Not strict: a raw tab in a string has only one meaning.
DECODER = json.JSONDecoder(strict=False)


class JsonObject(dict[str, Any]):
    """An object that a table holds as JSON text. Unlike those of a struct, its nulls are meant."""


class CsvRow(dict[str, Any]):
    """The cells of a CSV record that are not empty, by column."""

    header: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Record:
    row: int  # from 0, among the non-blank rows of its source
    payload: Payload
    place: tuple[Path, int] = Path(), 0  # its file and its row there: a dataset has several files

    @property
    def size(self) -> int:
        """The characters of a JSON row, or the bytes of the images in a table's row."""
        return len(self.payload) if isinstance(self.payload, str) else _num_bytes(self.payload)

    @property
    def table_columns(self) -> Sequence[str]:
        """The columns of a table's row, with the empty ones that `load` omits."""
        if isinstance(self.payload, CsvRow):
            return self.payload.header
        return list(self.payload) if isinstance(self.payload, dict) else ()

    def load(self) -> dict[str, Any]:
        """Return the row as a dict. Raises RowError."""
        if isinstance(self.payload, RowError):
            raise self.payload
        if isinstance(self.payload, dict):
            return _from_arrow(self.payload)
        try:
            data = parse_json(self.payload)
        except ValueError as error:
            raise RowError("bad_json", f"not JSON ({error}); mend or remove the row") from None
        if not isinstance(data, dict):
            raise RowError("bad_json", 'not a JSON object; a row looks like {"messages": [...]}')
        return data


def _num_bytes(value: Any) -> int:
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, list) and value and isinstance(value[0], dict | bytes):
        return sum(map(_num_bytes, value))
    return sum(map(_num_bytes, value.values())) if isinstance(value, dict) else 0


def too_large() -> RowError:
    return RowError("too_large", f"over {MAX_ROW_CHARS:,} characters; split or remove the row")


def _too_deep() -> RowError:
    return RowError("too_large", f"nested over {MAX_DEPTH} levels deep; flatten or remove the row")


def parse_json(text: str) -> Any:
    """Parse JSON. Raises ValueError if it is none, and RowError if it is nested too deep."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise _too_deep() from None
    if text.count("{") + text.count("[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [item for parent in level for item in _children(parent)]
        if level:
            raise _too_deep()
    return value


def _children(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict | list)]


def _from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    """Make a table's row like a JSON row, within the same limits.

    Null fields are dropped, because Arrow gives every struct the keys of all others in its column.
    """
    chars = 0

    def clean(value: Any, depth: int, name: str = "") -> Any:
        nonlocal chars
        if isinstance(value, str | bytes):
            chars += len(value)
            if isinstance(value, str) or name.strip().lower() in _BINARY_FIELDS:
                return value
            return value.decode(errors="surrogateescape")
        if isinstance(value, JsonObject):
            chars += len(str(value))
            return dict(value)
        if not isinstance(value, dict | list):
            return value if isinstance(value, int | float | None) else str(value)
        if depth > MAX_DEPTH:
            raise _too_deep()
        chars += len(value)
        if isinstance(value, list):
            if set(map(type, value)) <= {int, float, bool}:
                return value
            if not isinstance(value[0], tuple):
                return [clean(item, depth + 1, name) for item in value]
            value = {str(key): item for key, item in value}  # a map arrives as pairs
        return {
            key: clean(item, depth + 1, key)
            for key, item in value.items()
            if item is not None
            or (depth == 1 and key in _BINARY_FIELDS)  # a null image is an error
        }

    cleaned = clean(row, 1)
    if chars > MAX_ROW_CHARS:
        raise too_large()
    return cleaned
