"""A JSONL output that resumes exactly, whenever its writer was killed.

Beside the output lies its journal: the settings, then a line for each finished input row with the
row's index and digest, and the number and checksum of its output lines. Output that the journal
does not vouch for is cut off and made again. Rows that failed are not in the journal, so a rerun
tries them again; the errors file lists those of the latest run.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Self

import xxhash

from hsdump.core.errors import UsageError
from hsdump.core.options import flag
from hsdump.core.terminal import log
from hsdump.files.commit import storage_errors, sync
from hsdump.generation.rows import Outcome, Row, json_line

VERSION = 1
_AFRESH = "use another --output-file, or --overwrite to discard it"


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(output.name.removesuffix(".jsonl") + suffix)


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


def errors_path(output: Path) -> Path:
    return beside(output, ".errors.jsonl")


def progress_path(output: Path) -> Path:
    return beside(output, ".progress.jsonl")


class Journal:
    """Enter it, `resume` it, then `save` each row that it does not yet contain."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.num_done = 0
        self._done = bytearray()  # a bit a row
        self._digest = 0  # of the finished input rows, in any order

    def __enter__(self) -> Self:
        if self.output.exists() and not self.output.is_file():
            raise UsageError(f"--output-file {self.output} is not a regular file")
        with storage_errors(self.output), contextlib.ExitStack() as files:
            self.output.parent.mkdir(parents=True, exist_ok=True)
            self._entries = files.enter_context(journal_path(self.output).open("a+b"))
            self._lock()
            self._lines = files.enter_context(self.output.open("a+b"))
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with storage_errors(self.output):
            self._files.close()
            for path in (self.output, journal_path(self.output), self.output.parent):
                sync(path)

    def __contains__(self, index: int) -> bool:
        return index >> 3 < len(self._done) and bool(self._done[index >> 3] >> (index & 7) & 1)

    def resume(self, settings: dict[str, Any], rows: Iterable[Row], *, overwrite: bool) -> int:
        """Check the output against the settings and all input rows, and return their number."""
        header = json_line({"version": VERSION} | settings)
        keep_entries = keep_lines = 0
        if _size(self._lines) and not overwrite:
            keep_entries, keep_lines = self._replay(json.loads(header))
        total = digest = 0
        for row in rows:
            total += 1
            if row.index in self:
                digest ^= row.digest
        if digest != self._digest:
            raise UsageError(
                f"rows that {self.output} answers have changed, moved or left the input. "
                f"Restore them (new rows go at the end), {_AFRESH}"
            )
        with storage_errors(self.output):
            if (extra := _size(self._lines) - keep_lines) > 0:
                if not overwrite:
                    log(f"Cutting {extra:,} unfinished bytes off the end of {self.output}.")
                self._lines.truncate(keep_lines)
            self._entries.truncate(keep_entries)
            if not keep_entries:
                _append(self._entries, header)
                os.fsync(self._entries.fileno())
                progress_path(self.output).unlink(missing_ok=True)
            errors_path(self.output).unlink(missing_ok=True)
        return total

    def save(self, row: Row, outcome: Outcome) -> None:
        entry = (row.index, row.digest, len(outcome.lines), xxhash.xxh3_64_intdigest(outcome.data))
        with storage_errors(self.output):
            _append(self._lines, outcome.data)
            _append(self._entries, b"%d %d %d %d\n" % entry)
        self._mark(row.index, row.digest)

    def save_error(self, row: Row, status: str, reason: str) -> None:
        place = {"file": row.file, "row": row.record.row, "id": row.id}
        append_line(errors_path(self.output), place | {"status": status, "reason": reason})

    def _lock(self) -> None:
        try:
            fcntl.flock(self._entries, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another process is writing {self.output}; wait for it") from None
        except OSError:
            pass  # some network file systems have no locks

    def _mark(self, index: int, digest: int) -> None:
        self._done.extend(bytes(max(0, (index >> 3) + 1 - len(self._done))))
        self._done[index >> 3] |= 1 << (index & 7)
        self._digest ^= digest
        self.num_done += 1

    def _replay(self, settings: dict[str, Any]) -> tuple[int, int]:
        """Return how many bytes of the journal and of the output are sound."""
        self._entries.seek(0)
        self._lines.seek(0)
        self._check_settings(self._entries.readline(), settings)
        sound, line_number = (self._entries.tell(), 0), 1
        for entry in self._entries:
            numbers = entry.split()
            if not (entry.endswith(b"\n") and len(numbers) == 4 and b"".join(numbers).isdigit()):
                break
            index, digest, count, checksum = map(int, numbers)
            data = b"".join(self._lines.readline() for _ in range(count))
            if xxhash.xxh3_64_intdigest(data) != checksum:
                if data.count(b"\n") < count or b"\0" in data:  # a kill or a power cut
                    break
                raise UsageError(
                    f"{self.output} was edited at or after line {line_number}. "
                    f"Remove the lines from there on to have them made again, {_AFRESH}"
                )
            self._mark(index, digest)
            sound, line_number = (sound[0] + len(entry), sound[1] + len(data)), line_number + count
        return sound

    def _check_settings(self, header: bytes, settings: dict[str, Any]) -> None:
        try:
            stored = dict(json.loads(header))
        except (ValueError, TypeError):
            raise UsageError(
                f"{self.output} exists, with no journal to resume: {_AFRESH}"
            ) from None
        if stored.get("command") != settings["command"] or stored.get("version") != VERSION:
            raise UsageError(f"{self.output} was made by another command or version: {_AFRESH}")
        differences = [
            f"\n  {flag(name)}: {json.dumps(stored.get(name))} then, {json.dumps(value)} now"
            for name, value in settings.items()
            if stored.get(name) != value
        ]
        if differences:
            raise UsageError(
                f"{self.output} was made with other settings. Keep to its own, {_AFRESH}:"
                + "".join(differences)
            )


def append_line(path: Path, value: Any) -> None:
    with storage_errors(path), path.open("ab") as file:
        file.write(json_line(value))


def _append(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size
