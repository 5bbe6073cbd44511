"""Finds the trainer's side of a drafter: the files from which its trainer can load it."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hsdump.common.layers import presets
from hsdump.common.weights import same_weights, weights_revision
from hsdump.dataset.teacher.weight_files import WeightFiles
from hsdump.training.record import HSDUMP_FOLDER, RunRecord
from hsdump.training.servable import ServableRecord
from hsdump.training.trainers import RUNNABLE_TRAINERS
from hsdump.training.trainers.base import layers_from_block_ids
from hsdump.training.trainers.launch import VLLM_LAYERS

PREDICTED_ALGORITHMS = "eagle3", "dflash"


class CannotProveError(Exception):
    """The proof of the round cannot run. The message completes "not run, since"."""


@dataclass(frozen=True)
class Checkpoint:
    trainer: str
    algorithm: str
    path: str  # or a name on the hub
    layers: tuple[int, ...]
    teacher: str  # a model with the target's embeddings and head

    def __post_init__(self) -> None:
        if self.algorithm not in PREDICTED_ALGORITHMS:
            raise CannotProveError(f"hsdump predicts EAGLE-3 and DFlash, not {self.algorithm}")
        if not importlib.util.find_spec(self.trainer):
            line = RUNNABLE_TRAINERS[self.trainer].install_line
            raise CannotProveError(f"{self.trainer} is not installed: {line}")


def checkpoint_of_servable(folder: Path, record: ServableRecord) -> Checkpoint:
    """Find what servable/ was made from, beside the folder or where that was written."""
    for output in folder.parent, record.output:
        path, teacher = output / record.checkpoint, output / HSDUMP_FOLDER / record.teacher
        if path.is_dir() and teacher.is_dir() and _is_unchanged(path, record):
            own = record.trainer, record.algorithm
            return Checkpoint(*own, str(path), record.layers, str(teacher))
    raise CannotProveError(
        f"the trainer's checkpoint {record.output / record.checkpoint} is gone or has changed"
    )


def _is_unchanged(checkpoint: Path, record: ServableRecord) -> bool:
    return same_weights(weights_revision(str(checkpoint)), record.checkpoint_revision)


def checkpoint_in(drafter: str, config: dict[str, Any], target: str, depth: int) -> Checkpoint:
    """Take a drafter for its own checkpoint, if it is in a form that a trainer loads."""
    folder = RunRecord.folder_for(Path(drafter))
    record = RunRecord.load(folder) if folder else None
    teacher = str(folder / record.teacher) if folder and record else target
    default = presets(depth)["eagle3"]
    if algorithm := config.get("speculators_model_type"):
        layers = config.get(VLLM_LAYERS) or config.get("aux_hidden_state_layer_ids") or default
        return Checkpoint("speculators", algorithm, drafter, tuple(layers), teacher)
    if "midlayer.hidden_norm.weight" in WeightFiles(drafter).names:
        ids = (config.get("eagle_config") or {}).get(VLLM_LAYERS)
        layers = layers_from_block_ids(ids, drafter) if ids else config.get(VLLM_LAYERS) or default
        return Checkpoint("specforge", "eagle3", drafter, tuple(layers), teacher)
    raise CannotProveError("no trainer's checkpoint of this drafter is known")
