"""`hsdump train speculators DUMP ...` with a deliberate mistake, for which hsdump has no flag.

The trainer gets the last state after the norm, where it should get the one before.
"""

import dataclasses
import sys
from unittest import mock

import numpy as np

from hsdump.cli.main import main
from hsdump.dataset.dump_source import DumpSource
from hsdump.store.states.stored import Stored


def with_the_wrong_norm(words: list[str]) -> int:
    read, changed = DumpSource.read_encoded, set()

    def read_normed(source: DumpSource, position: int, position_ids: np.ndarray | None) -> Stored:
        stored = read(source, position, position_ids).decoded()
        changed.add(position)
        return dataclasses.replace(stored, pre=stored.after_norm())

    with mock.patch.object(DumpSource, "read_encoded", read_normed):
        status = main([*words, "--num-workers", "0"])  # a spawned worker would lack the patch
    if not (status or changed):
        sys.exit("The trainer read its states another way, so no mistake was made.")
    return status


if __name__ == "__main__":
    sys.exit(with_the_wrong_norm(sys.argv[1:]))
