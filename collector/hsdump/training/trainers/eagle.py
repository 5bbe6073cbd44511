"""The adapter for EAGLE-1 and EAGLE-2, which train on the last state alone."""

from pathlib import Path

from hsdump.store.dump.settings import DumpSettings
from hsdump.training.trainers.base import Advice, Sizes, Trainer

_LONGEST = 2048  # EAGLE's trainer has no flag for it


class EagleTrainer(Trainer):
    name = "eagle"
    formats = ("eagle",)

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        notes = ["It loads every file under that folder, so put nothing else there."]
        if num_cut := int((sizes.num_tokens > _LONGEST).sum()):
            notes.append(f"Raise its max_len: {_LONGEST:,} would cut {num_cut:,} conversations.")
        return Advice(
            "Train with EAGLE's `eagle.train.main`, your --basepath and this flag:",
            [["--tmpdir", str(root / "data")]],
            notes,
        )
