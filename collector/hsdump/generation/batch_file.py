"""What both kinds of batch file share: a check of every row first, and the plain-text bar."""

import contextlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hsdump.core.errors import UsageError
from hsdump.generation.config import BatchConfig
from hsdump.generation.job import Job
from hsdump.generation.rows import Row, id_counter, read_rows
from hsdump.inputs.conversation import RowError
from hsdump.inputs.sources import Source
from hsdump.inputs.turns import check_unicode

_ENVELOPE = {"custom_id": str, "method": str, "url": str, "body": dict}
# Whole lines, which read well in a job's log file.
_BAR = "{desc}: {percentage:3.0f}% Completed | {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]\n"  # noqa: E501


class BatchJob(Job):
    slots = 1024
    keeps_progress_log = False

    def __init__(self, config: BatchConfig, source: Source, output: Path) -> None:
        super().__init__(config, [source], output)

    def bar(self) -> tqdm:
        return tqdm(
            desc="Running batch",
            total=self.summary.rows,
            initial=self.summary.done,
            unit="req",
            mininterval=5,
            bar_format=_BAR,
        )


def inspect_batch(source: Source) -> tuple[bool, int]:
    """Return whether the rows are Dynamo's, and their digest. One bad row refuses the file."""
    is_dynamo, digest = None, 0
    with id_counter() as count:
        for row in read_rows([source]):
            try:
                data = row.record.load()
                if is_dynamo is None:
                    is_dynamo = "text" in data and not data.keys() >= {"url", "body"}
                _check_text(data) if is_dynamo else _check_request(data, count)
            except RowError as error:
                raise UsageError(f"{_line(row)}: {error.detail}. Nothing was sent") from None
            digest ^= row.digest
    if is_dynamo is None:
        raise UsageError(f"{source.name} has no rows")
    return is_dynamo, digest


def _check_text(data: dict[str, Any]) -> None:
    if not isinstance(data.get("text"), str):
        raise RowError("bad_row", '"text" must be a string, as in the first row')
    check_unicode(data["text"], "the text")


def _check_request(data: dict[str, Any], count: Callable[[str], int]) -> None:
    for key, kind in _ENVELOPE.items():
        if not isinstance(data.get(key), kind):
            raise RowError(
                "bad_row",
                f'"{key}" must be {"a string" if kind is str else "an object"}; a row has '
                'custom_id, method, url and body, or else every row has "text"',
            )
    check_unicode(data, "the row")
    if count(data["custom_id"]) > 1:
        raise RowError("bad_row", f"custom_id {data['custom_id'][:100]!r} is used twice")


def _line(row: Row) -> str:
    """The line as an editor counts it, where the file is plain JSONL."""
    payload = row.record.payload
    with (
        contextlib.suppress(OSError),
        open(row.file, encoding="utf-8-sig", errors="surrogateescape") as file,
    ):
        filled = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for number, line in islice(filled, row.record.row, row.record.row + 1):
            if isinstance(payload, str) and line.strip()[:20] == payload[:20]:
                return f"{row.file}, line {number}"
    return f"{row.place} (from 0, blank lines aside)"
