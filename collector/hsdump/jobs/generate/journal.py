"""A generation job's files: the JSONL output, its journal and its errors file.

The journal holds the settings, then a line for each finished input row with the row's index and
digest, and the number and checksum of its output lines. When a killed job resumes, hsdump's own
lines that the journal does not list are moved to a backup and made again. Any other unlisted line
stops the run. Rows that failed are not in the journal, so a rerun tries them again.
"""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Self

import xxhash

from hsdump.common.commit import storage_errors, sync
from hsdump.common.errors import UsageError
from hsdump.common.options import flag
from hsdump.common.terminal import log
from hsdump.jobs.generate.rows import Outcome, Row, json_line
from hsdump.store.dump.ownership import require_own_file, starts_like


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


def errors_path(output: Path) -> Path:
    return _beside(output, ".errors.jsonl")


def progress_path(output: Path) -> Path:
    return _beside(output, ".progress.jsonl")


def free_backup_path(output: Path) -> Path:
    paths = (output.with_name(f"{output.name}.{number}.bak") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def begins_with_key(line: bytes, key: str) -> bool:
    """Whether hsdump began this line. A kill cuts one short, and a power cut leaves zeros."""
    return starts_like(line.partition(b"\0")[0], b'{"%s":' % key.encode())


def require_own_lines(path: Path, *keys: str) -> None:
    """`keys` are the first two of each line, which users' own files are unlikely to share."""

    def is_own(line: bytes) -> bool:
        is_whole = line.endswith(b"}\n") and b"\0" not in line
        return begins_with_key(line, keys[0]) and (
            not is_whole or b',"%s":' % keys[1].encode() in line
        )

    require_own_file(path, lambda data: all(map(is_own, data.splitlines(keepends=True))))


def append_line(path: Path, value: Any) -> None:
    with storage_errors(path), path.open("ab") as file:
        file.write(json_line(value))


def _beside(output: Path, suffix: str) -> Path:
    return output.with_name(output.name.removesuffix(".jsonl") + suffix)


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


VERSION = 1
_ENTRY = re.compile(rb"(\d{1,10}) (\d{1,20}) (\d{1,10}) (\d{1,20})\n")
_AFRESH = "use another --output-file, or --overwrite to discard it"


class Journal:
    """Enter it, `resume` it, then `save` each row that it does not yet contain."""

    def __init__(self, output: Path, line_keys: Sequence[str]) -> None:
        """Every output line has these keys, and begins with the first."""
        self.output, self._line_keys = output, line_keys
        self.num_done = 0
        self._done = bytearray()  # a bit a row
        self._digest = 0  # of the finished input rows, in any order
        self._num_lines = 0  # that `resume` found sound

    def __enter__(self) -> Self:
        if self.output.exists() and not self.output.is_file():
            raise UsageError(f"--output-file {self.output} is not a regular file")
        require_own_file(journal_path(self.output), lambda data: begins_with_key(data, "version"))
        with storage_errors(self.output), contextlib.ExitStack() as files:
            self.output.parent.mkdir(parents=True, exist_ok=True)
            self._entries = files.enter_context(journal_path(self.output).open("a+b"))
            self._lock()
            self._lines = files.enter_context(self.output.open("a+b"))
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with storage_errors(self.output):
            with self._files:
                if not _size(self._entries):  # a refusal leaves no journal that claims the output
                    journal_path(self.output).unlink(missing_ok=True)
                    return
            for path in (self.output, journal_path(self.output), self.output.parent):
                sync(path)

    def __contains__(self, index: int) -> bool:
        return index >> 3 < len(self._done) and bool(self._done[index >> 3] >> (index & 7) & 1)

    def resume(
        self,
        settings: dict[str, Any],
        hashes: dict[str, str | None],
        rows: Iterable[Row],
        *,
        overwrite: bool,
    ) -> int:
        """Check the output against the settings and all input rows, and return their number.

        `hashes` are of the model's parts, by name. Journals of earlier releases have none.
        """
        header = json_line({"version": VERSION} | settings | {"hashes": hashes})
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
            if _size(self._lines) > keep_lines:
                if not overwrite:
                    self._save_tail(keep_lines, has_open_rows=self.num_done < total)
                self._lines.truncate(keep_lines)
            self._entries.truncate(keep_entries)
            if not keep_entries:
                _append(self._entries, header)
                os.fsync(self._entries.fileno())
        return total

    def save(self, row: Row, outcome: Outcome) -> None:
        entry = (row.index, row.digest, len(outcome.lines), xxhash.xxh3_64_intdigest(outcome.data))
        with storage_errors(self.output):
            _append(self._lines, outcome.data)
            _append(self._entries, b"%d %d %d %d\n" % entry)
        self._mark(row.index, row.digest)

    def _save_tail(self, start: int, *, has_open_rows: bool) -> None:
        """Before the output's unlisted end is cut off, keep all of it that is worth anything."""
        self._lines.seek(start)
        has_whole_lines = False
        for line in self._lines:
            is_zeros = not line.strip(b"\0")
            if not is_zeros and not (has_open_rows and self._is_own(line)):
                raise UsageError(
                    f"{self.output} has lines that its journal does not explain. Move all from "
                    f"line {self._num_lines + 1} on to another file, {_AFRESH}"
                )
            has_whole_lines |= line.endswith(b"\n")
        if not has_whole_lines:
            log(f"Cutting an unfinished line off the end of {self.output}.")
            return
        self._lines.seek(start)
        with (kept := free_backup_path(self.output)).open("xb") as file:
            shutil.copyfileobj(self._lines, file)
        for path in (kept, kept.parent):
            sync(path)
        log(
            f"The journal does not list {self.output} from line {self._num_lines + 1} on. Those "
            f"lines are now in {kept}, and their rows are answered again."
        )

    def _is_own(self, line: bytes) -> bool:
        if not begins_with_key(line, self._line_keys[0]):
            return False
        try:
            return json.loads(line.decode()).keys() >= set(self._line_keys)
        except (ValueError, AttributeError, RecursionError):
            return b"\0" in line or not line.endswith(b"\n")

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
        sound = self._entries.tell(), 0
        for entry in self._entries:
            if not (match := _ENTRY.fullmatch(entry)):
                break
            index, digest, count, checksum = map(int, match.groups())
            data = b"".join(islice(self._lines, count))
            if xxhash.xxh3_64_intdigest(data) != checksum:
                if data.count(b"\n") < count or b"\0" in data:  # a kill or a power cut
                    break
                raise UsageError(
                    f"{self.output} was edited at or after line {self._num_lines + 1}. "
                    f"Remove the lines from there on to have them made again, {_AFRESH}"
                )
            self._mark(index, digest)
            sound = sound[0] + len(entry), sound[1] + len(data)
            self._num_lines += count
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
            if stored.get(name) != value and name != "hashes"
        ] or [
            f"\n  the model's {name} has changed"
            for name, value in settings["hashes"].items()
            if stored.get("hashes", {}).get(name, value) != value
        ]
        if differences:
            raise UsageError(
                f"{self.output} was made with other settings. Keep to its own, {_AFRESH}:"
                + "".join(differences)
            )


def _append(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size
