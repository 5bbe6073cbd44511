"""The adapter for EAGLE-1 and EAGLE-2, which train on the last state alone."""

from pathlib import Path

from hsdump.store.dump.settings import DumpSettings
from hsdump.training.trainers.base import Advice, Sizes, Trainer


class EagleTrainer(Trainer):
    name = "eagle"
    formats = ("eagle",)

    def advise(self, root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
        return Advice(
            "Train with EAGLE's `eagle.train.main`, your --basepath and this flag:",
            [["--tmpdir", str(root / "data")]],
            ["It loads every file under that folder, so put nothing else there."],
        )
