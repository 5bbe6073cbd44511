"""`hsdump train`: run a stock trainer in this process, directly on a dump."""

import os
import shlex
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.terminal import log, without_keys
from hsdump.training.data import TrainingData
from hsdump.training.options import TrainConfig
from hsdump.training.record import HSDUMP_FOLDER, RunRecord
from hsdump.training.run import TrainingRun
from hsdump.training.servable import SERVABLE_FOLDER, require_own_servable, write_servable
from hsdump.training.trainers import RUNNABLE_TRAINERS
from hsdump.training.trainers.base import RunnableTrainer

_LONGEST_REASON = 400  # characters of a trainer's own error


@dataclass(frozen=True)
class TrainResult:
    """What `train` left. Only the first rank writes a servable drafter, if vLLM can serve it."""

    trainer_args: list[str]
    output_dir: Path  # the trainer's own
    checkpoint: Path | None = None  # the best
    servable: Path | None = None
    serve_command: list[str] = field(default_factory=list)


def train(config: TrainConfig) -> TrainResult:
    """Run the trainer, and convert its best checkpoint to a drafter that vLLM serves."""
    trainer, data = RUNNABLE_TRAINERS[config.trainer], TrainingData(config)
    launch = trainer.prepare(data, config.trainer_args)
    result = TrainResult(launch.args, launch.output)
    if launch.unservable:
        log(
            f"warning: vLLM cannot serve this drafter: {launch.unservable}. There will be "
            f"checkpoints, but no {SERVABLE_FOLDER}/."
        )
    if launch.algorithm == "peagle":
        log("warning: vLLM 0.32 serves P-EAGLE, but vLLM 0.36 no longer does.")
    if config.dry_run:
        return result
    _check_installed(trainer)
    require_own_servable(launch.output)
    is_first_rank = os.getenv("RANK", "0") == "0"
    try:
        if not config.servable_only:
            _run(trainer, TrainingRun(config, data, launch))
        return _finish(trainer, result) if launch.takes_steps and is_first_rank else result
    except ImportError as error:
        raise UsageError(f"{trainer.name} cannot start ({error}): {trainer.install_line}") from None


def _run(trainer: RunnableTrainer, run: TrainingRun) -> None:
    args = run.launch.args
    log(f"Running {trainer.name} {without_keys(shlex.join(args), args)}")
    run.data.write_vocabulary()
    try:
        trainer.run(run)
    except (ValueError, NotImplementedError) as error:  # how the trainers refuse settings
        if run.has_begun:
            raise
        reason = " ".join(str(error).split())[:_LONGEST_REASON]
        raise UsageError(f"{trainer.name} cannot build this drafter: {reason}") from error


def _finish(trainer: RunnableTrainer, result: TrainResult) -> TrainResult:
    output = result.output_dir
    record, checkpoint = RunRecord.load(output / HSDUMP_FOLDER), trainer.best_checkpoint(output)
    if not (record and checkpoint):
        raise HsdumpError(f"{output} holds no checkpoint that `hsdump train` has trained")
    if record.unservable:
        return replace(result, checkpoint=checkpoint)
    command = write_servable(trainer, output, record, checkpoint)
    servable = output / SERVABLE_FOLDER
    return replace(result, checkpoint=checkpoint, servable=servable, serve_command=command)


def _check_installed(trainer: RunnableTrainer) -> None:
    try:
        version = metadata.version(trainer.distribution)
    except metadata.PackageNotFoundError:
        raise UsageError(f"{trainer.name} is not installed: {trainer.install_line}") from None
    if version != trainer.version:
        log(
            f"warning: {trainer.name} {version} is untested. For the tested version: "
            f"{trainer.install_line}"
        )
