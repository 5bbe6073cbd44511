"""The data that `hsdump train` hands to a trainer: a dump, a view or a holdout, and any feed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hsdump.common.commit import commit_bytes, commit_if_changed
from hsdump.common.errors import UsageError
from hsdump.common.layers import presets
from hsdump.dataset.dump_source import FEED_TIMEOUT, DumpSource
from hsdump.dataset.states import readable_slots, require_layers
from hsdump.store.dump.names import HALVES
from hsdump.store.dump.ownership import is_dump, is_view
from hsdump.store.dump.view import Member, members_of, require_alike
from hsdump.store.states.layout import POST, slot_label
from hsdump.training.options import TrainConfig
from hsdump.training.trainers.base import DraftVocabulary, VocabTrainer
from hsdump.training.vocab import choose_vocabulary, count_trained_tokens


class TrainingData:
    """What a trainer's adapter may ask of the data. Layers are in hsdump's numbering."""

    def __init__(self, config: TrainConfig) -> None:
        self.root, self._config = config.dump.absolute(), config
        self.members: list[Member] = []
        self.validation_members: list[Member] = []  # of a holdout; else the split is hsdump's
        self._vocabulary: tuple[VocabTrainer, int, Path, np.ndarray | None] | None = None
        halves = [self.root / name for name in HALVES]
        if all(map(is_view, halves)) and not (is_dump(self.root) or is_view(self.root)):
            self.members = members_of(halves[0])
            self.validate_on(halves[1])
        else:
            self.members = members_of(self.root)
            self._read_settings()

    def validate_on(self, root: Path) -> None:
        """Take a dump or a view to validate on. Any other folder is left to the trainer."""
        if self.validation_members:
            raise UsageError(f"{self.root} is a holdout, so name no other data to validate on")
        if is_dump(root) or is_view(root):
            self.validation_members = members_of(root)
            self._read_settings()
            require_alike(self.dumps)

    def _read_settings(self) -> None:
        every = [*self.members, *self.validation_members]
        self.dumps = list({member.dump.root: member.dump for member in every}.values())
        self.settings = self.dumps[0].settings
        self.slots = set.intersection(*map(readable_slots, self.dumps))

    def longest(self) -> int:
        """Return the length of the longest planned conversation, on which all ranks agree."""
        lengths = []
        for member in *self.members, *self.validation_members:
            plan = member.dump.plan()
            lengths.append(plan.catalog(["num_tokens"])[0].to_numpy()[member.indexes_in(plan)])
        return int(np.concatenate(lengths).max(initial=1))

    def has_images(self) -> bool:
        return any(dump.plan().images for dump in self.dumps)

    def default_layers(self, *preset_names: str) -> tuple[int, ...]:
        """Choose the layers to train on when the user names none.

        The first of the presets that the dump holds wins. If the dump's layers match no preset,
        all of them are used. Otherwise the first preset is returned, for the caller to refuse.
        """
        held, known = set(self.settings.layers), presets(self.settings.num_layers)
        # In a very shallow model, a preset may name one layer twice.
        usable = {
            name: layers for name, layers in known.items() if len(set(layers)) == len(layers) > 0
        }
        for name in preset_names:
            if name in usable and held >= set(usable[name]):
                return tuple(usable[name])
        first = preset_names[0]
        matches_a_preset = any(held == set(layers) for layers in usable.values())
        if not held or (matches_a_preset and first in usable):
            return tuple(known[first])
        return self.settings.layers

    def require_states(self, layers: Sequence[int], needs_last_state: bool, remedy: str) -> None:
        """Refuse states that the dump lacks. `remedy` says how to ask for other layers."""
        require_layers(self.root, self.settings.layers, layers, remedy)
        if list(layers) != sorted(set(layers)):
            raise UsageError(f"the layers must ascend, as they do when served. {remedy}")
        if needs_last_state and POST not in self.slots:
            raise UsageError(
                f"this algorithm needs {slot_label(POST)}, which {self.root} cannot give: "
                "dump again with --format shards, and without --no-final-state"
            )

    def request_vocabulary(
        self, trainer: VocabTrainer, size: int, folder: Path, kept: np.ndarray | None = None
    ) -> list[str]:
        """Return the flags for a draft vocabulary. `write_vocabulary` makes its files.

        `kept` has the tokens of a checkpoint, if the run starts from one.
        """
        limit = self.settings.vocab_size
        if not 0 < size <= limit:
            raise UsageError(f"the draft vocabulary must have 1 to {limit} tokens, not {size}")
        if kept is not None and (kept[-1] >= limit or (np.diff(kept) <= 0).any()):
            raise UsageError(f"the checkpoint's draft vocabulary is not one of {limit} tokens")
        self._vocabulary = trainer, size, folder, kept
        return trainer.vocabulary_advice(folder, size).words

    def write_vocabulary(self) -> None:
        """Write the requested vocabulary. Counted files stay, so that all ranks read the same."""
        if not self._vocabulary:
            return
        trainer, size, folder, kept = self._vocabulary
        if kept is not None:
            vocabulary = DraftVocabulary(kept, np.zeros(self.settings.vocab_size))
        elif all(path.exists() for path in trainer.vocabulary_paths(folder, size)):
            return
        else:
            vocabulary = choose_vocabulary(count_trained_tokens(self.members), size)
        files, _ = trainer.vocabulary_files(vocabulary, folder, in_own_dump=False)
        for path, data in files.items():
            (commit_bytes if kept is None else commit_if_changed)(folder, path, data)

    def open(self, layers: Sequence[int], only: Sequence[np.ndarray] | None = None) -> DumpSource:
        """Open the conversations of `members`, followed by those of `validation_members`."""
        return DumpSource(
            self.root,
            members=[*self.members, *self.validation_members],
            layers=layers,
            feed=self._config.feed,
            feed_timeout=self._config.feed_timeout or FEED_TIMEOUT,
            only=only,
        )

    @property
    def has_feed(self) -> bool:
        return self._config.feed is not None
