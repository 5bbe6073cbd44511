"""The data that `hsdump train` hands to a trainer: a dump or a view, and optionally a feed."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch.distributed as distributed
from torch.utils.data import Dataset

from hsdump.common.commit import commit_bytes
from hsdump.common.errors import UsageError
from hsdump.common.layers import presets
from hsdump.common.terminal import log
from hsdump.common.weights import weights_revision
from hsdump.dataset.dataset import DumpDataset, Item
from hsdump.dataset.dump_source import FEED_TIMEOUT, DumpSource
from hsdump.dataset.feed_client import FeedClient, FeedMatch
from hsdump.dataset.states import readable_slots, require_layers
from hsdump.store.dump.view import members_of
from hsdump.store.formats.per_conversation import file_stem
from hsdump.store.states.layout import POST, PRE, slot_label
from hsdump.training.options import TrainConfig
from hsdump.training.trainers.base import VocabTrainer
from hsdump.training.vocab import choose_vocabulary, count_trained_tokens


class Samples(Dataset[Any]):
    """A dump's items, converted to a trainer's samples. It can be pickled if `convert` can."""

    def __init__(
        self, source: DumpSource, last_state: str | None, convert: Callable[[Item], Any]
    ) -> None:
        self._items = DumpDataset(source, pre_norm=last_state == PRE, post_norm=last_state == POST)
        self._source, self._convert, self._positions = source, convert, range(len(source))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: int) -> Any:
        return self._convert(self._items[self._positions[position]])

    def __getitems__(self, positions: Sequence[int]) -> list[Any]:
        items = self._items.__getitems__([self._positions[at] for at in positions])
        return list(map(self._convert, items))

    def part(self, start: int, stop: int) -> Self:
        other = copy.copy(self)
        other._positions = self._positions[start:stop]
        return other

    def lengths(self) -> list[int]:
        return list(self._source.lengths[self._positions].tolist())

    def in_export_order(self, suffix: str) -> list[int]:
        """Return the positions in the order in which an export's files would sort."""
        source = self._source
        return sorted(
            range(len(self)), key=lambda at: (source.unit(at), file_stem(source.ids[at]) + suffix)
        )


class TrainingData:
    """What a trainer's adapter may ask of the data. Layers are in hsdump's numbering."""

    def __init__(self, config: TrainConfig) -> None:
        self._config, self._members = config, members_of(config.dump)
        self.root, self.feed = config.dump.absolute(), config.feed
        self._timeout = config.feed_timeout or FEED_TIMEOUT
        self._dumps = dumps = [member.dump for member in self._members]
        longest = max(dump.settings.max_seq_len for dump in dumps)
        self.settings = dumps[0].settings.model_copy(update={"max_seq_len": longest})
        self._slots = set.intersection(*map(readable_slots, dumps))
        self._vocabularies: list[tuple[VocabTrainer, int, Path]] = []

    def for_dump(self, root: Path) -> "TrainingData":
        """Open another dump or view with the same feed."""
        return TrainingData(self._config.model_copy(update={"dump": root}))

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

    def require_states(self, layers: Sequence[int], last_state: str | None, setting: str) -> None:
        """Refuse states that the dump lacks. `setting` is the trainer's option for the layers."""
        require_layers(self.root, self.settings.layers, layers, f"Name those with {setting}")
        if list(layers) != sorted(set(layers)):
            raise UsageError(f"{setting} must ascend, as the layers do when the drafter is served")
        if last_state and last_state not in self._slots:
            raise UsageError(
                f"this algorithm needs {slot_label(last_state)}, which {self.root} cannot give: "
                "dump again with --format shards, and without --no-final-state"
            )
        if last_state == PRE and POST not in self._slots:
            log("warning: no plain norm fitted the last state, yet the trainer will apply one.")

    def warn_if_other_model(self, named: str) -> None:
        """Warn if the model that the trainer will load is not the one that made the states."""
        settings = self.settings
        has_same_weights = settings.revision and settings.revision == weights_revision(named)
        is_same = named == settings.model or has_same_weights
        if settings.lora and is_same:
            log("warning: these are a LoRA adapter's states: give the trainer the merged model.")
        elif not settings.lora and not is_same:
            log(f"warning: the trainer takes its head from {named}, not from {settings.model}.")

    def request_vocabulary(self, trainer: VocabTrainer, size: int, folder: Path) -> list[str]:
        """Return the flags for a draft vocabulary. `write_vocabularies` makes its files."""
        if not 0 < size <= self.settings.vocab_size:
            limit = self.settings.vocab_size
            raise UsageError(f"the draft vocabulary must have 1 to {limit} tokens, not {size}")
        self._vocabularies.append((trainer, size, folder))
        return trainer.vocabulary_advice(folder, size).words

    def write_vocabularies(self) -> None:
        """Write the requested vocabularies. Existing files stay, since checkpoints rely on them."""
        for trainer, size, folder in self._vocabularies:
            if not all(path.exists() for path in trainer.vocabulary_paths(folder, size)):
                vocabulary = choose_vocabulary(count_trained_tokens(self._members), size)
                files, _ = trainer.vocabulary_files(vocabulary, folder, in_own_dump=False)
                for path, data in files.items():
                    commit_bytes(folder, path, data)

    def require_conversations(self, layers: Sequence[int] | None) -> None:
        """Refuse an empty dump or a wrong feed, before the trainer spends minutes on loading."""
        if self.feed is not None:
            if layers is not None:
                FeedClient(self.feed, self._timeout, FeedMatch(self._dumps, tuple(layers)))
        elif not any(dump.format.commits() for dump in self._dumps):
            raise UsageError(
                f"{self.root} holds no states yet: fill it with `hsdump run`, or give --feed"
            )

    def samples(
        self, layers: Sequence[int], last_state: str | None, convert: Callable[[Any], Any]
    ) -> Samples:
        """Open the samples. Every rank must call this at the same point."""
        self.require_states(layers, last_state, "the drafter's config")
        is_first = not distributed.is_initialized() or distributed.get_rank() == 0
        # The dump may be growing, so rank 0 decides which conversations all ranks use.
        if is_first:
            source = self._open(layers, None)
            if distributed.is_initialized():
                distributed.broadcast_object_list([source.indexes])
        else:
            received: list[Any] = [None]
            distributed.broadcast_object_list(received)
            source = self._open(layers, received[0])
        if is_first and len(source) < source.num_planned:
            log(
                f"warning: only {len(source):,} of the {source.num_planned:,} conversations that "
                f"{self.root} plans are dumped. --feed would give the others."
            )
        return Samples(source, last_state, convert)

    def _open(self, layers: Sequence[int], only: Sequence[np.ndarray] | None) -> DumpSource:
        return DumpSource(
            self.root, layers=layers, feed=self.feed, feed_timeout=self._timeout, only=only
        )
