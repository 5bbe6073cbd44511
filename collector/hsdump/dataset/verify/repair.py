"""Moving damaged files out of sight of runs and trainers. Nothing is deleted."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from hsdump.common.commit import make_folder, storage_errors, sync
from hsdump.common.outages import is_taken
from hsdump.store.dump.names import DAMAGED

SUFFIX = ".damaged"


def set_aside(root: Path, paths: Iterable[Path]) -> list[Path]:
    """Move the files that exist into damaged/, in this order, and return their new paths."""
    moved = []
    for path in filter(is_taken, paths):
        # One flat name with a new ending, since a trainer's `*.pt` would match a folder too.
        stem = "-".join(path.relative_to(root).parts).encode(errors="replace")[-200:]
        names = (f"{stem.decode(errors='ignore')}.{n}{SUFFIX}" for n in itertools.count())
        target = root / DAMAGED / next(n for n in names if not is_taken(root / DAMAGED / n))
        with storage_errors(target):
            make_folder(target.parent)
            path.rename(target)
            sync(path.parent)
        moved.append(target)
    return moved
