"""Checking that each column flag names a column that some row has."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from hsdump.common.errors import UsageError
from hsdump.common.options import flag
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.fields import Fields
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.sources import Source

_FIRST_ROWS = 100


def require_columns(sources: Sequence[Source], flags: Mapping[str, str]) -> None:
    """Raise UsageError if no row has a flag's column. Reading stops once all are found."""
    missing = dict(flags)
    for record in _likely_rows_first(sources) if missing else ():
        with contextlib.suppress(RowError):
            columns = Fields(record.load())
            missing = {name: it for name, it in missing.items() if columns.get(it) is None}
        if not missing:
            break
    if missing:
        named = ", ".join(f"{flag(name)} {column!r}" for name, column in missing.items())
        raise UsageError(f"no row has the column of {named}. Correct the name, or drop the flag")


def _likely_rows_first(sources: Sequence[Source]) -> Iterator[Record]:
    """Yield the first rows of each source, and then the others."""
    for start, stop in (0, _FIRST_ROWS), (_FIRST_ROWS, None):
        for source in sources:
            yield from itertools.islice(source.records(), start, stop)
