"""An adapter for each trainer. `--help` loads them all, so they import torch and trainers late."""

import shlex
from pathlib import Path
from typing import Annotated

from hsdump.common.options import OneOf
from hsdump.store.dump.settings import DumpSettings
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
        return Advice(
            f"Read it in Python with hsdump.open({str(root)!r}),",
            notes=[
                f"or train on it ({', '.join(RUNNABLE_TRAINERS)}): hsdump train TRAINER {name}",
                f"or rewrite it for a trainer ({', '.join(TRAINERS)}): {export}",
            ],
        )
    advice = trainer.advise(root, settings, sizes)
    if settings.lora:
        advice.notes.append(
            "These states come from a LoRA adapter, and the trainer takes the embeddings and the "
            "head from the model that you name: name the merged model."
        )
    return advice
