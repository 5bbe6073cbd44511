"""The rows that got no answer in the latest run, and those that have killed a server."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hsdump.common.commit import storage_errors
from hsdump.jobs.generate.output_files import append_line, errors_path, require_own_lines
from hsdump.jobs.generate.rows import Row, json_line

KILLED_THE_SERVER = "the server died of this row alone"


class ErrorsFile:
    """A killer's line stays until the row has another outcome, so that reruns get past it."""

    def __init__(self, output: Path) -> None:
        self.path = errors_path(output)
        require_own_lines(self.path, "file", "row")
        self._killers = {
            (line["file"], line["row"]): line
            for line in self._lines()
            if str(line.get("reason")).startswith(KILLED_THE_SERVER)
        }

    def is_killer(self, row: Row) -> bool:
        """Whether the row killed a server in an earlier run."""
        return (row.file, row.record.row) in self._killers

    def start_run(self, killers: Iterable[Row]) -> None:
        """Forget all but these, the killers that are still to be answered."""
        places = ((row.file, row.record.row) for row in killers)
        self._killers = {place: self._killers[place] for place in places}
        self._write(list(self._killers.values()))

    def forget(self, row: Row) -> None:
        if line := self._killers.get((row.file, row.record.row)):
            self._write([other for other in self._lines() if other != line])

    def add(self, row: Row, status: str, reason: str) -> None:
        place = {"file": row.file, "row": row.record.row, "id": row.id}
        append_line(self.path, place | {"status": status, "reason": reason})

    def _lines(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # cut short
                    yield json.loads(line)

    def _write(self, lines: list[dict[str, Any]]) -> None:
        with storage_errors(self.path):
            if lines:
                self.path.write_bytes(b"".join(map(json_line, lines)))
            else:
                self.path.unlink(missing_ok=True)
