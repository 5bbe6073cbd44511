"""`hsdump vocab`: write a draft vocabulary, made of the tokens that are trained on most often."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hsdump.common.commit import TEMP_FOLDER
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.store.dump.names import VOCAB
from hsdump.store.dump.ownership import DerivedFiles, is_view, require_own_file, starts_like
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.dump.view import Member, members_of
from hsdump.training.export.options import VocabConfig
from hsdump.training.trainers import VOCAB_TRAINERS
from hsdump.training.trainers.base import Advice, DraftVocabulary


@dataclass(frozen=True)
class Vocabulary:
    token_ids: np.ndarray  # ascending: draft id i is the target's token_ids[i]
    coverage: float  # the fraction of the trained tokens that are in the vocabulary
    files: list[Path]
    advice: Advice


def vocab(config: VocabConfig) -> Vocabulary:
    """Write the files of a draft vocabulary. No state is read, so a plan is enough."""
    root, members = config.dump.absolute(), members_of(config.dump)
    formats = {member.dump.settings.format for member in members}
    format = formats.pop() if len(formats) == 1 else ""
    trainer = VOCAB_TRAINERS.get(config.format or format)
    if not trainer:
        raise UsageError(f"name the trainer with --format: {', '.join(VOCAB_TRAINERS)}")
    own_format = "" if is_view(root) else format  # no trainer reads a view's folder
    folder = _choose_folder(config, own_format, members)
    vocab_size = members[0].dump.settings.vocab_size
    if config.size > vocab_size:
        raise UsageError(f"--size {config.size} is above the model's {vocab_size} tokens")
    counts = count_trained_tokens(members)
    if not counts.any():
        raise HsdumpError(f"the plan of {root} has no trained token: see `hsdump status`")
    chosen = choose_vocabulary(counts, config.size)
    contents, advice = trainer.vocabulary_files(
        chosen, folder, in_own_dump=folder == root and own_format in trainer.formats
    )
    derived = DerivedFiles(root)
    for path, data in contents.items():
        require_own_file(path, partial(derived.is_own, wanted=data))
    for path in trainer.vocabulary_paths(folder, config.size):
        is_other = path.exists() and not starts_like(path.read_bytes(), contents[path])
        if is_other and not config.replace:
            raise UsageError(
                f"{path} has other tokens, on which a checkpoint may depend: use another "
                "--output-dir, or --replace"
            )
    for path, data in contents.items():
        derived.write(folder, path, data)
    if not DumpSettings.exist_in(folder):  # in a dump, writers may be using it
        with contextlib.suppress(OSError):
            (folder / TEMP_FOLDER).rmdir()
    coverage = counts[chosen.token_ids].sum() / counts.sum()
    return Vocabulary(chosen.token_ids, coverage, list(contents), advice)


def count_trained_tokens(members: Sequence[Member]) -> np.ndarray:
    """How often each of the model's tokens is trained on, in the planned conversations."""
    counts = np.zeros(members[0].dump.settings.vocab_size, np.int64)
    for member in members:
        for conversations in member.read_units(member.dump.plan(), "Counting"):
            trained = np.concatenate([c.input_ids[c.loss_mask != 0] for c in conversations])
            counts += np.bincount(trained, minlength=len(counts))
    return counts


def choose_vocabulary(counts: np.ndarray, size: int) -> DraftVocabulary:
    """Choose the `size` most frequent tokens. A tie goes to the lower id."""
    return DraftVocabulary(np.sort(np.argsort(-counts, kind="stable")[:size]), counts)


def _choose_folder(config: VocabConfig, own_format: str, members: Sequence[Member]) -> Path:
    root = config.dump.absolute()
    if config.output_dir is None:
        trainer = VOCAB_TRAINERS.get(own_format)
        if trainer and trainer.keeps_vocabulary_in_dump:
            return root
        return root / VOCAB
    folder = config.output_dir.resolve()
    if any(folder.is_relative_to(member.dump.root.resolve() / "data") for member in members):
        raise UsageError(f"{config.output_dir} is among the samples: use another --output-dir")
    return root if folder == root.resolve() else folder
