"""What OpenAI's and Dynamo's batch files share: a base class, and a check of all rows up front."""

import contextlib
from itertools import islice
from typing import Any

from hsdump.common.errors import UsageError
from hsdump.common.text import decode_chunks
from hsdump.jobs.generate.answerer import Answerer
from hsdump.jobs.generate.rows import Row, read_rows
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.fields import check_unicode
from hsdump.prepare.rows.ids import Ids, database
from hsdump.prepare.rows.sources import Source

_REQUEST_FIELDS = {"custom_id": str, "method": str, "url": str, "body": dict}
# Whole lines, which read well in a job's log file.
_BAR = "{desc}: {percentage:3.0f}% Completed | {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]\n"  # noqa: E501


class BatchAnswerer(Answerer):
    bar_style = {"desc": "Running batch", "unit": "req", "mininterval": 5, "bar_format": _BAR}
    keeps_progress_log = False


def inspect_batch(source: Source) -> tuple[bool, int]:
    """Return whether the rows are Dynamo's, and their digest. One bad row refuses the file."""
    is_dynamo, digest = None, 0
    with database() as connection:
        ids = Ids(connection)
        for row in read_rows([source]):
            try:
                if row.error:
                    raise row.error
                data = row.data
                if is_dynamo is None:
                    is_dynamo = "text" in data and not data.keys() >= {"url", "body"}
                if is_dynamo:
                    _check_text(data)
                else:
                    _check_request(data, ids, row.index)
            except RowError as error:
                raise UsageError(
                    f"{_place_of(source, row)}: {error.detail}. Nothing was sent"
                ) from None
            digest ^= row.digest
    if is_dynamo is None:
        raise UsageError(f"{source.name} has no rows")
    return is_dynamo, digest


def _check_text(data: dict[str, Any]) -> None:
    if not isinstance(data.get("text"), str):
        raise RowError("bad_row", '"text" must be a string, as in the first row')
    check_unicode(data["text"], "the text")


def _check_request(data: dict[str, Any], ids: Ids, index: int) -> None:
    for key, kind in _REQUEST_FIELDS.items():
        if not isinstance(data.get(key), kind):
            raise RowError(
                "bad_row",
                f'"{key}" must be {"a string" if kind is str else "an object"}; a row has '
                'custom_id, method, url and body, or else every row has "text"',
            )
    check_unicode(data, "the row")
    if ids.take(data["custom_id"], 0, index):
        raise RowError("bad_row", f"custom_id {data['custom_id'][:100]!r} is used twice")


def _place_of(source: Source, row: Row) -> str:
    """Return the row's file and line number, or its row number if the file is not plain JSONL."""
    payload = next(islice(source.records(), row.row, None)).payload
    with contextlib.suppress(OSError), open(row.file, "rb") as file:
        lines = (decode_chunks([line], strict=False) for line in file)
        filled = ((n, text) for n, line in enumerate(lines, 1) if (text := "".join(line).strip()))
        with contextlib.suppress(UnicodeError):
            for number, text in islice(filled, row.row, row.row + 1):
                if isinstance(payload, str) and text[:20] == payload[:20]:
                    return f"{row.file}, line {number}"
    return f"{row.place} (from 0, blank lines aside)"
