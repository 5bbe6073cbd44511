"""What an adapter tells `hsdump train`: the trainer's settings, and what its checkpoints mean."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hsdump.common.errors import UsageError, first_line
from hsdump.common.lazy import torch
from hsdump.dataset.teacher.weight_files import UnreadableWeightsError, WeightFiles
from hsdump.store.states.conversation import Conversation

VLLM_LAYERS = "eagle_aux_hidden_state_layer_ids"  # at the top of a config, in hsdump's numbering
EAGLE_DRAFTS = 3  # a round, in the `vllm serve` line
BATCH_LENGTH = 8192  # rows, unless the trainer's own setting is given
_WHOLE_CONVERSATION = 2**40


@dataclass(frozen=True)
class SavedDrafter:
    """The checkpoint that a run resumes or fine-tunes. hsdump need not have trained it."""

    path: str  # or a name on the hub
    algorithm: str
    layers: tuple[int, ...]
    token_ids: np.ndarray | None  # its draft vocabulary; None if that is the target's
    resumes: bool = False
    is_finished: bool = False  # with the epochs and steps that are now asked for
    takes_new_rows: bool = False  # it is between two epochs, and the trainer lets the data change

    def keep(self, what: str, own: object, wanted: object) -> None:
        """Refuse a setting that would change what the weights mean. None is no setting."""
        if wanted is not None and wanted != own:
            raise self._refusal(f"{what} {_shown(own)}, not {_shown(wanted)}")

    def keep_vocabulary(self, full_size: int, size: int | None, d2t: Any = None) -> None:
        """Refuse another size, or a user's mapping `d2t` to other tokens."""
        own = np.arange(full_size) if self.token_ids is None else self.token_ids
        self.keep("a draft vocabulary of size", len(own), size)
        if d2t is not None and not np.array_equal(token_ids_of(d2t), own):
            raise self._refusal("other tokens in its draft vocabulary than the given mapping")

    def _refusal(self, difference: str) -> UsageError:
        other = "another output folder" if self.resumes else "no checkpoint"
        return UsageError(
            f"{self.path} has {difference}, and a drafter cannot change that. Leave the setting "
            f"out, or train a new drafter with {other}"
        )


class RowRule(NamedTuple):
    """Which conversations an algorithm can use."""

    allows: Callable[[Conversation], bool]
    reason: str  # completes "conversations, since"


@dataclass(frozen=True)
class Reach:
    """How many rows around a trained token can change its loss. The default is full attention."""

    before: int = _WHOLE_CONVERSATION
    after: int = 1  # SpecForge's EAGLE-3 does not train on a sample's last row

    @property
    def has_window(self) -> bool:
        return self.before < _WHOLE_CONVERSATION

    @property
    def shortest_batch(self) -> int:
        """In a shorter batch, the pieces of a long stretch would be almost all overlap."""
        return self.before + self.before // 4 + self.after + 1


@dataclass(frozen=True, kw_only=True)
class Launch:
    args: list[str]  # the trainer's command line. When it runs, the teacher folder is the model.
    algorithm: str
    layers: tuple[int, ...]
    reads_last_state: bool = True
    output: Path
    model: str | None  # as the user named it, to be read in place of the dump's
    trust_remote_code: bool
    max_length: int  # the most rows that the trainer takes of a sample
    length_setting: str
    start: SavedDrafter | None
    how_to_go_on: str  # with a finished drafter and new data; completes "To train on them,"
    takes_steps: bool = True  # False for the trainer's own dry run
    holdout: float | None = None  # the fraction that the trainer's own setting asks for
    validation: Path | None = None  # data that the trainer's own setting names
    row_rule: RowRule | None = None
    unservable: str | None = None  # why vLLM cannot serve the drafter


@dataclass(frozen=True)
class Servable:
    """A drafter as vLLM loads it."""

    config: dict[str, Any]
    weights: dict[str, Any]
    method: str
    num_speculative_tokens: int
    settings: dict[str, Any] = field(default_factory=dict)  # further keys of --speculative-config


def token_ids_of(d2t: Any) -> np.ndarray:
    """Convert a drafter's mapping, in which target id = draft id + d2t[draft id]."""
    return np.asarray(d2t) + np.arange(len(d2t))


def load_tensors(path: Path | str) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise UnreadableWeightsError(f"cannot read {path}: {first_line(error)}") from None


def saved_token_ids(source: str, name: str = "d2t") -> np.ndarray | None:
    """Read the draft vocabulary among a folder's or a repository's weights."""
    weights = WeightFiles(source)
    return token_ids_of(weights.read(name)) if name in weights.names else None


def unservable_markov_head(kind: str | None) -> str | None:
    return None if kind in (None, "vanilla") else f"its DSpark has no {kind} Markov head"


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return str(value)
