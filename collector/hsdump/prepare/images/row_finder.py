"""Reading given rows of a file again, long after it was planned."""

import itertools
import threading
from array import array
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hsdump.prepare.rows.files import arrow_rows_at, file_rows
from hsdump.prepare.rows.records import MAX_ROW_CHARS, Payload


class RowFinder:
    """Parquet, Arrow and plain JSON Lines are read at the row's place.

    Any other file is read on from the last row that was asked for, or else from its start.
    """

    def __init__(self, path: Path, columns: Collection[str]) -> None:
        self._path, self._columns = path, columns
        self._lock = threading.Lock()
        self._line_ends = array("q", [0])  # entry n + 1 is that of row n
        self._has_more_lines = True
        self._stream: Iterator[Payload] | None = None
        self._next_row = 0

    def payloads(self, rows: Sequence[int]) -> Iterator[Payload]:
        """For ascending rows. It ends early if the file does."""
        if (found := arrow_rows_at(self._path, rows)) is not None:
            yield from found
            return
        with self._lock:
            for row in rows:
                if (payload := self._line(row) or self._read_on(row)) is None:
                    return
                yield payload

    def _line(self, row: int) -> str | None:
        """Rows are lines for as long as each line looks like one whole object."""
        ends = self._line_ends
        with self._path.open("rb") as file:
            file.seek(ends[-1])
            while self._has_more_lines and len(ends) <= row + 1:
                text = (line := file.readline(MAX_ROW_CHARS)).strip()
                if text.startswith(b"{") and text.endswith(b"}") and b"\r" not in text:
                    ends.append(file.tell())
                elif text or not line:
                    self._has_more_lines = False
            if len(ends) <= row + 1:
                return None
            file.seek(ends[row])
            return file.read(ends[row + 1] - ends[row]).decode(errors="surrogateescape")

    def _read_on(self, row: int) -> Payload | None:
        stream, self._stream = self._stream, None  # one that has raised is not used again
        if stream is None or row < self._next_row:
            stream, self._next_row = file_rows(self._path, self._columns), 0
        payload = next(itertools.islice(stream, row - self._next_row, None), None)
        self._stream, self._next_row = stream, row + 1
        return payload
