"""The last step of a run or an export: make the dump ready for its trainer."""

import contextlib
import os
import shlex
from pathlib import Path

from hsdump.core.terminal import printable
from hsdump.dump.folder import Dump
from hsdump.dump.names import CARD, TRAINER_FLAGS
from hsdump.exporting.card import GENERATED, Description, describe
from hsdump.files.commit import commit_if_changed

_ATTEMPTS = 3


def finish_dump(root: Path) -> str:
    """Bring the derived files up to date, and return the text that says how to use the dump.

    It may be called after a partial run, again, and by several workers at once.
    """
    dump = Dump(root)
    dump.format.publish(dump.plan)
    description = describe(dump)
    for _ in range(_ATTEMPTS):  # another worker's newer card may just have been replaced
        _write_files(dump.root, description)
        written, description = description, describe(dump)
        if written.counts == description.counts:
            break
    return printable(description.advice.text(), keep="\n")


def _write_files(root: Path, description: Description) -> None:
    if words := description.advice.words:
        commit_if_changed(root, root / TRAINER_FLAGS, os.fsencode(shlex.join(words) + "\n"))
    with contextlib.suppress(FileNotFoundError):
        if GENERATED.encode() not in (root / CARD).read_bytes():
            return  # the user's own
    commit_if_changed(root, root / CARD, description.as_card().encode())
