"""The last step of a run or an export: writes the dataset card and the trainer's flags."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path

from hsdump.common.commit import commit_if_changed
from hsdump.common.outages import read_if_present
from hsdump.common.terminal import log, printable
from hsdump.store.dump.folder import Dump, Survey
from hsdump.store.dump.names import CARD, TRAINER_FLAGS
from hsdump.store.dump.ownership import DerivedFiles
from hsdump.training.description import Description, describe

GENERATED = "<!-- Written by hsdump. Delete this line to keep your own edits. -->"
_WRITE_ATTEMPTS = 3


def finish_dump(root: Path, survey: Callable[[], Survey] | None = None) -> str:
    """Update the trainer's index, the card and the flags. Return advice on how to use the dump.

    This is safe on an unfinished dump, to repeat, and in several workers at once. A worker passes
    the `survey` of its own share.
    """
    dump = Dump(root)
    survey = survey or dump.survey
    dump.format.publish(dump.plan)
    if dump.settings.format != "shards":
        from hsdump.training.teacher.stock import mend_stock_teacher  # which imports torch

        mend_stock_teacher(dump.root, dump.settings)
    description = describe(dump, survey=survey())
    for _ in range(_WRITE_ATTEMPTS):  # our card may have replaced another worker's newer one
        _write_files(dump.root, description)
        written, description = description, describe(dump, survey=survey())
        if written.counts == description.counts:
            break
    return printable(description.advice.text(), keep="\n")


def _write_files(root: Path, description: Description) -> None:
    """Write the trainer's flags and the card, unless the user has edited them."""
    card = _read(root / CARD)
    is_generated = GENERATED.encode() in card
    derived, path, words = DerivedFiles(root), root / TRAINER_FLAGS, description.advice.words
    flags, new_flags = _read(path), os.fsencode(shlex.join(words) + "\n")
    is_own = derived.is_own(flags, new_flags) or (is_generated and _card_shows(card, flags))
    if words and is_own:
        derived.write(root, path, new_flags)
    elif words:
        log(
            f"warning: {path} is not as hsdump wrote it, so it is left alone. "
            "To have it written again, move it away and run the same command"
        )
    elif flags and is_own:  # they would train through a wrong teacher
        path.unlink(missing_ok=True)
    new_card = _card_text(description).encode()
    if is_generated or new_card.startswith(card):
        commit_if_changed(root, root / CARD, new_card)


def _read(path: Path) -> bytes:
    return read_if_present(path) or b""


def _card_shows(card: bytes, flags: bytes) -> bool:
    """Whether the card shows exactly these flags, which proves that hsdump wrote them.

    Unlike the hashes in `.written/`, this proof survives a copy that leaves hidden files out.
    """
    lines = card.replace(b"\\\n", b"").splitlines()
    return any(line.split() == flags.split() for line in lines)


def _card_text(description: Description) -> str:
    front = "---\ntags: [hidden-states, speculative-decoding, hsdump]\nviewer: false\n---"
    about = (
        "A model's hidden states, to train speculative-decoding drafters. Row t of every "
        "tensor belongs to token t, and nothing is shifted."
    )
    # Indented, so that Markdown shows names and paths as they are.
    body = "\n".join(f"    {line}".rstrip() for line in description.as_text().split("\n"))
    return "\n\n".join([front, GENERATED, "# Hidden states", about, body]) + "\n"
