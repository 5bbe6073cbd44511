"""Turning the journal of release 0.1 into a folder of replies.

That journal has a line of settings, then a line for each finished row: its index and digest, and
the number and checksum of its lines in the output.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from hsdump.common.commit import link, storage_errors, sync, temp_path
from hsdump.common.errors import UsageError
from hsdump.common.outages import is_taken
from hsdump.common.terminal import log
from hsdump.store.replies.folder import FROM_JOURNAL, folder_of, pack
from hsdump.store.replies.records import AFRESH, Outcome, ReplyRecord

_ENTRY = re.compile(rb"(\d{1,10}) (\d{1,20}) (\d{1,10}) (\d{1,20})\n")
# Every command's lines had one of these as their second key.
_OWN_LINE = re.compile(rb'\{"(id|index)":.*?,"(source_id|custom_id|text|order)":')


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


def free_backup_path(output: Path) -> Path:
    paths = (output.with_name(f"{output.name}.{number}.bak") for number in itertools.count(1))
    return next(path for path in paths if not is_taken(path))


def was_begun_by_0_1(output: Path) -> bool:
    """Whether the job keeps that release's defaults, and its way of finding input files."""
    record = ReplyRecord.load(folder_of(output))
    if not (output.is_file() and output.stat().st_size):  # so it is begun anew
        return False
    return record.begun_by_0_1 if record else journal_path(output).is_file()


def import_journal(output: Path) -> None:
    """Move an output's journal, if it has a sound one, into the folder. No whole row is lost."""
    root, path = folder_of(output), journal_path(output)
    if not (path.is_file() and was_begun_by_0_1(output)):
        return
    with storage_errors(root), path.open("rb") as journal, output.open("r+b") as lines:
        header = journal.readline()
        if not (header.startswith(b'{"version":1,') and header.endswith(b"}\n")):
            return
        settings, temp = json.loads(header), temp_path(root)
        with temp.open("wb") as file:
            file.writelines(pack([vars(outcome)]) for outcome in _replay(journal, lines, output))
        sync(temp)
        link(temp, root / FROM_JOURNAL)
        ReplyRecord(settings=settings, facts=settings.pop("hashes", {}), begun_by_0_1=True).save(
            root
        )
        _set_unlisted_aside(lines, output)
        path.unlink(missing_ok=True)


def _replay(journal: BinaryIO, lines: BinaryIO, output: Path) -> Iterator[Outcome]:
    """Yield the rows that both files hold, and leave `lines` at the end of the last."""
    for entry in itertools.takewhile(bool, map(_ENTRY.fullmatch, journal)):
        assert entry
        index, digest, count, checksum = map(int, entry.groups())
        data = b"".join(itertools.islice(lines, count))
        if xxhash.xxh3_64_intdigest(data) != checksum:
            if data.count(b"\n") == count and b"\0" not in data:  # else a kill or a power cut
                raise UsageError(f"{output} was edited, at row {index}. Restore it, {AFRESH}")
            lines.seek(-len(data), os.SEEK_CUR)
            return
        if data:
            yield Outcome(index, digest, text=data.decode())
        else:
            detail = "--drop-unfinished left out its replies"
            yield Outcome(index, digest, status="skipped", reason="unfinished", detail=detail)


def _set_unlisted_aside(lines: BinaryIO, output: Path) -> None:
    """Move hsdump's own lines that a kill kept out of the journal to a backup."""
    end = lines.tell()
    are_own = {bool(_OWN_LINE.match(line) or b"\0" in line) for line in lines if line[-1:] == b"\n"}
    if are_own == {True}:
        lines.seek(end)
        with (kept := free_backup_path(output)).open("xb") as file:
            shutil.copyfileobj(lines, file)
        sync(kept)
        log(f"The journal does not list the end of {output}. It is now in {kept}.")
    if False not in are_own:
        lines.truncate(end)
