"""An adapter for each trainer. `--help` loads them all, so they import torch and trainers late."""

import shlex
from pathlib import Path
from typing import Annotated

from hsdump.common.options import OneOf
from hsdump.store.dump.settings import DumpSettings
from hsdump.training.teacher.flaw import STOCK_TEACHER, TeacherFlaw
from hsdump.training.trainers.base import Advice, RunnableTrainer, Sizes, Trainer, VocabTrainer
from hsdump.training.trainers.eagle import EagleTrainer
from hsdump.training.trainers.modelopt import ModelOptTrainer
from hsdump.training.trainers.specforge import SpecForgeTrainer
from hsdump.training.trainers.speculators import SpeculatorsTrainer

TRAINERS: dict[str, Trainer] = {
    trainer.name: trainer
    for trainer in (EagleTrainer(), ModelOptTrainer(), SpecForgeTrainer(), SpeculatorsTrainer())
}
VOCAB_TRAINERS = {name: t for name, t in TRAINERS.items() if isinstance(t, VocabTrainer)}
RUNNABLE_TRAINERS = {name: t for name, t in TRAINERS.items() if isinstance(t, RunnableTrainer)}
VocabTrainerName = Annotated[str, OneOf(VOCAB_TRAINERS)]
RunnableTrainerName = Annotated[str, OneOf(RUNNABLE_TRAINERS)]


def advise(root: Path, settings: DumpSettings, sizes: Sizes) -> Advice:
    """Say how to train on a dump, or how to read it if no trainer takes its format."""
    trainer = next((t for t in TRAINERS.values() if settings.format in t.formats), None)
    if not trainer:
        name = shlex.quote(str(root))
        export = f"hsdump export {name} --format FORMAT --output-dir DIR"
        notes = [f"or train on it ({', '.join(RUNNABLE_TRAINERS)}): hsdump train TRAINER {name}"]
        if not settings.window:  # no trainer's files hold windows
            notes.append(f"or rewrite it for a trainer ({', '.join(TRAINERS)}): {export}")
        return Advice(f"Read it in Python with hsdump.open({str(root)!r}),", notes=notes)
    flaw = TeacherFlaw.load(root)
    if not flaw:
        return trainer.advise(root, settings, sizes)
    would = f"By itself, {trainer.name} would {flaw.what}."
    if not flaw.has_folder:
        return Advice(f"{would} Train with: hsdump train TRAINER {shlex.quote(str(root))}")
    folder = root / STOCK_TEACHER
    advice = trainer.advise(root, settings.model_copy(update={"model": str(folder)}), sizes)
    advice.notes.append(
        f"{would} So its model is {folder}, which holds only the teacher. Serve the drafter with "
        f"{settings.model}."
    )
    return advice
