"""The output file and the files beside it, all of which are written from the folder of replies.

A process appends only to a copy that it has made itself and has given the output's name. If another
process does the same later, the first one writes into a file that nobody sees. So no lock is
needed, and a node that was cut off doubles no row.
"""

import contextlib
import itertools
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import xxhash

from hsdump.common.commit import commit_bytes, storage_errors, sync, temp_path
from hsdump.common.errors import OutageError, UsageError
from hsdump.common.outages import is_file, refresh_name
from hsdump.jobs.generate.rows import json_line
from hsdump.prepare.rows.ids import database
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.ownership import require_own_file, starts_like
from hsdump.store.replies.folder import IndexSet, ReplyFolder
from hsdump.store.replies.records import AFRESH, Outcome


def errors_path(output: Path) -> Path:
    return output.with_name(output.name.removesuffix(".jsonl") + ".errors.jsonl")


def progress_path(output: Path) -> Path:
    return output.with_name(output.name.removesuffix(".jsonl") + ".progress.jsonl")


def is_own_output(source: Source, output: Path) -> bool:
    """Whether the source is one of the files that a job with this output writes."""
    paths = filter(Path.exists, (output, errors_path(output), progress_path(output)))
    return is_file(source.name) and any(path.samefile(source.name) for path in paths)


def require_other_files(sources: Iterable[Source], output: Path) -> None:
    """Refuse an output that is an input, and files beside it that hsdump did not write."""
    for source in sources:
        if is_own_output(source, output):
            raise UsageError(
                f"{source.name} would be both input and output: choose another --output-file"
            )
    if output.exists() and not output.is_file():
        raise UsageError(f"--output-file {output} is not a regular file")

    def are_own(data: bytes, first: bytes, second: bytes) -> bool:
        """Check each line's first two keys, which users' own files are unlikely to share."""
        lines = (line.partition(b"\0")[0] for line in data.splitlines(keepends=True))
        return all(starts_like(it, first) and (second in it or it[-1:] != b"\n") for it in lines)

    require_own_file(errors_path(output), lambda it: are_own(it, b'{"file":', b',"row":'))
    require_own_file(progress_path(output), lambda it: are_own(it, b'{"time":', b',"elapsed_min":'))


def write_output(path: Path, grown: "OutputFile | None", *, is_ordered: bool) -> None:
    """Bring the output up to date, if no row is pending or if this process has `grown` it."""
    stat, folder = grown and grown.close(), ReplyFolder(path)
    if folder.counts_if_written() or (not grown and folder.has_pending()):
        return
    counts = folder.count(folder.units, with_settled=True)
    if not (grown and stat and grown.num_lines == counts.lines):
        output = OutputFile(folder, is_ordered=is_ordered)
        stat = output.open(unless_it_has=counts.lines) or output.close()
    _write_errors(folder)
    if stat and not counts.pending:
        folder.mark_written(counts, stat)


def _write_errors(folder: ReplyFolder) -> None:
    lines = []
    for it in folder.unanswered():
        place = {"file": it.file, "row": it.row, "id": it.id}
        lines.append(
            json_line(place | {"status": it.status, "reason": f"{it.reason}: {it.detail}"})
        )
    if lines:
        commit_bytes(folder.root, errors_path(folder.output), b"".join(lines), replace=True)
    else:
        errors_path(folder.output).unlink(missing_ok=True)


class OutputFile:
    """Adds committed answers to the output. The lines that it has keep their order."""

    def __init__(self, folder: ReplyFolder, *, is_ordered: bool) -> None:
        self._folder, self._path, self._is_ordered = folder, folder.output.resolve(), is_ordered
        self._file: BinaryIO | None = None
        self._written = IndexSet()  # rows
        self._next_unit = 0  # in input order, the units from here on must wait
        self.num_lines = 0

    def open(self, unless_it_has: int | None = None) -> os.stat_result | None:
        """Check the output, and replace it by this process's copy with every answer so far.

        If it has that many lines already, leave it as it is and return its `stat`.
        """
        self._written, self._next_unit, self.num_lines = IndexSet(), 0, 0  # after an outage
        refresh_name(self._path)
        with storage_errors(self._path), self._path.open("a+b") as found:
            stat = os.fstat(found.fileno())
            size, rest_of_cut_rows = self._check(found)
            if (self.num_lines, size) == (unless_it_has, stat.st_size):
                return stat
            self._file = (temp := temp_path(self._folder.root)).open("wb")
            found.seek(0)
            shutil.copyfileobj(found, self._file)
            self._file.truncate(self._file.seek(size))
            self._write(rest_of_cut_rows)
            self._append(self._folder.earlier())
            self._add(self._folder.units)
            os.fsync(self._file.fileno())
            temp.chmod(stat.st_mode)
            temp.replace(self._path)
        return None

    def add(self, units: Sequence[int]) -> None:
        """Append what these units have committed. If that fails, `write_output` makes up for it."""
        try:
            self._add(units if self._file else ())
        except (OSError, OutageError):  # as on NFS, once another process has replaced the file
            self.close()

    def close(self) -> os.stat_result | None:
        """Sync this process's copy. Return its `stat` if it is still the output."""
        file, self._file = self._file, None
        with contextlib.suppress(OSError), file or contextlib.nullcontext():
            if file and os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                os.fsync(file.fileno())
                sync(self._path.parent)
                return os.fstat(file.fileno())
        return None

    def _add(self, units: Sequence[int]) -> None:
        folder, waiting = self._folder, self._folder.units[self._next_unit :]
        if self._is_ordered and units:
            units = [*(unit for unit in units if unit not in waiting), *waiting]
        for unit in units:
            outcomes = folder.outcomes(unit)
            if self._is_ordered and len(outcomes) < folder.plan.units[unit][2]:
                indexes = (row["index"] for row in (folder.rows(unit) if outcomes else ()))
                self._append(outcomes[at] for at in itertools.takewhile(outcomes.get, indexes))
                return
            self._append(outcomes.values())
            self._next_unit = max(self._next_unit, unit + 1)

    def _append(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.text and outcome.index not in self._written:
                self._written.add(outcome.index)
                self._write(outcome.text.encode())

    def _write(self, lines: bytes) -> None:
        assert self._file
        self._file.write(lines)
        self._file.flush()
        self.num_lines += lines.count(b"\n")

    def _check(self, file: BinaryIO) -> tuple[int, bytes]:
        """Note which rows the output has, and raise UsageError if it has any other line.

        Return the size of its whole lines, and the lines that rows with some there still lack.
        """
        with database() as db:
            file.seek(0)
            size, cut = _index_lines(db, file)
            rest = b""
            for outcome in self._every_outcome() if size or cut else ():
                lines = outcome.text.encode().splitlines(keepends=True)
                missing = [line for line in lines if not _take_line(db, line)]
                self.num_lines += len(lines) - len(missing)
                if len(missing) < len(lines):
                    self._written.add(outcome.index)
                    rest += b"".join(missing)
                if cut and any(line.startswith(cut) for line in missing):
                    cut = b""
            (foreign,) = db.execute("SELECT min(number) FROM lines").fetchone()
        if foreign or cut:
            where = f"from line {foreign} on" if foreign else "of its last line"
            raise UsageError(
                f"{self._folder.output} has lines that hsdump did not write. Move all {where} to "
                f"another file, and its own are written again, {AFRESH}"
            )
        return size, rest

    def _every_outcome(self) -> Iterator[Outcome]:
        # Listed after the output was read, since another process may be adding to both.
        folder = ReplyFolder(self._folder.output)
        return (it for it in folder.read(folder.committed_files()) if it.is_final)


def _index_lines(db: sqlite3.Connection, file: BinaryIO) -> tuple[int, bytes]:
    """Put a hash of each whole line into a table. Return their size, and a cut line after them."""
    db.execute("CREATE TABLE lines (hash, number, PRIMARY KEY (hash, number)) WITHOUT ROWID")
    size = 0
    for number, line in enumerate(file, 1):
        if not line.endswith(b"\n") or b"\0" in line:  # a kill cuts, and a power cut leaves zeros
            return size, line.partition(b"\0")[0]
        db.execute("INSERT INTO lines VALUES (?, ?)", (xxhash.xxh3_128_digest(line), number))
        size += len(line)
    return size, b""


def _take_line(db: sqlite3.Connection, line: bytes) -> bool:
    """Remove one copy of a line from the table. Return whether there was one."""
    first = "SELECT min(number) FROM lines WHERE hash=?1"
    delete = f"DELETE FROM lines WHERE hash=?1 AND number=({first})"
    return db.execute(delete, [xxhash.xxh3_128_digest(line)]).rowcount > 0
