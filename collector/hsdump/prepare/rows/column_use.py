"""Noticing a column flag that names a column of no row, as a typing error does."""

from collections.abc import Iterable, Mapping
from typing import Any

from hsdump.common.errors import HsdumpError
from hsdump.common.options import flag
from hsdump.common.terminal import log
from hsdump.prepare.rows.fields import Fields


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
