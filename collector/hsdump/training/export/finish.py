"""The last step of a run or an export: make the dump ready for its trainer."""

import os
import shlex
from pathlib import Path

from hsdump.common.commit import commit_if_changed
from hsdump.common.terminal import log, printable
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.names import CARD, TRAINER_FLAGS
from hsdump.store.dump.ownership import DerivedFiles
from hsdump.training.export.card import GENERATED, Description, describe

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
    derived, card, new_card = DerivedFiles(root), _read(root / CARD), description.as_card().encode()
    is_generated = GENERATED.encode() in card
    if words := description.advice.words:
        flags, new_flags = _read(root / TRAINER_FLAGS), os.fsencode(shlex.join(words) + "\n")
        # Version 0.1 left no receipts, but its card repeats the flags.
        is_in_card = is_generated and b" ".join(flags.split()) in _on_one_line(card)
        if derived.is_own(flags, new_flags) or is_in_card:
            derived.write(root, root / TRAINER_FLAGS, new_flags)
        else:
            log(
                f"warning: {root / TRAINER_FLAGS} is not as hsdump wrote it, so it is left alone. "
                "To have it written again, move it away and run the same command"
            )
    if is_generated or new_card.startswith(card):
        commit_if_changed(root, root / CARD, new_card)


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _on_one_line(text: bytes) -> bytes:
    return b" ".join(text.replace(b"\\\n", b"").split())
