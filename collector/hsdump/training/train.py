"""`hsdump train`: run an unmodified trainer in this process, directly on a dump."""

import shlex
from importlib import metadata

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log, printable, without_keys
from hsdump.training.data import TrainingData
from hsdump.training.options import TrainConfig
from hsdump.training.trainers import RUNNABLE_TRAINERS
from hsdump.training.trainers.base import RunnableTrainer


def train(config: TrainConfig) -> int:
    """Run the trainer, and return its exit status."""
    trainer, data = RUNNABLE_TRAINERS[config.trainer], TrainingData(config)
    launch = trainer.prepare(data, config.trainer_args)
    line = without_keys(shlex.join(launch.args), launch.args)
    if config.dry_run:
        print(printable(line))
        return 0
    _check_installed(trainer)
    data.require_conversations(launch.layers)
    data.write_vocabularies()
    log(f"Running {trainer.name} {line}")
    try:
        return trainer.run(data, launch, config.script) or 0
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{trainer.name} needs the module {error.name!r}: {trainer.install_line}"
        ) from None


def _check_installed(trainer: RunnableTrainer) -> None:
    try:
        version = metadata.version(trainer.distribution)
    except metadata.PackageNotFoundError:
        raise UsageError(f"{trainer.name} is not installed: {trainer.install_line}") from None
    if version != trainer.version:
        log(
            f"warning: {trainer.name} {version} is untested, and may lack what hsdump hooks into. "
            f"For the tested one: {trainer.install_line}"
        )
