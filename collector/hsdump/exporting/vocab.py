"""A draft vocabulary: the tokens that are trained on most often, in each trainer's files."""

import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hsdump.core.errors import HsdumpError, UsageError
from hsdump.dump.folder import Dump
from hsdump.dump.names import VOCAB
from hsdump.dump.ownership import DerivedFiles, require_own_file
from hsdump.dump.plan import Plan
from hsdump.dump.settings import DumpSettings
from hsdump.exporting.options import VocabConfig
from hsdump.files.commit import TEMP_FOLDER
from hsdump.trainers.base import VOCAB_TRAINERS, Advice, DraftVocabulary


@dataclass(frozen=True)
class Vocabulary:
    token_ids: np.ndarray  # ascending: draft id i is the target's token_ids[i]
    coverage: float  # the share of the trained tokens that it holds
    files: list[Path]
    advice: Advice


def vocab(config: VocabConfig) -> Vocabulary:
    """Write the files of a draft vocabulary. No state is read, so a plan is enough."""
    dump = Dump(config.dump)
    if not (trainer := VOCAB_TRAINERS.get(config.format or dump.settings.format)):
        raise UsageError(f"name the trainer with --format: {', '.join(VOCAB_TRAINERS)}")
    folder = _choose_folder(config, dump)
    vocab_size = dump.settings.vocab_size
    if config.size > vocab_size:
        raise UsageError(f"--size {config.size} is above the model's {vocab_size} tokens")
    counts = count_trained_tokens(Plan(dump.root), vocab_size)
    if not counts.any():
        raise HsdumpError(f"the plan of {dump.root} has no trained token: see `hsdump status`")
    token_ids = np.sort(np.argsort(-counts, kind="stable")[: config.size])  # ties: the lower id
    contents, advice = trainer.vocabulary_files(
        DraftVocabulary(token_ids, counts),
        folder,
        in_own_dump=folder == dump.root and dump.settings.format in trainer.formats,
    )
    derived = DerivedFiles(dump.root)
    for path, data in contents.items():
        require_own_file(path, partial(derived.is_own, wanted=data))
    for path, data in contents.items():
        derived.write(folder, path, data)
    if not DumpSettings.exist_in(folder):  # in a dump, writers may be using it
        with contextlib.suppress(OSError):
            (folder / TEMP_FOLDER).rmdir()
    return Vocabulary(token_ids, counts[token_ids].sum() / counts.sum(), list(contents), advice)


def count_trained_tokens(plan: Plan, vocab_size: int) -> np.ndarray:
    counts = np.zeros(vocab_size, np.int64)
    for unit in tqdm(range(len(plan.units)), "Counting", unit="unit", disable=None, leave=False):
        trained = np.concatenate([c.input_ids[c.loss_mask != 0] for c in plan.read_unit(unit)])
        counts += np.bincount(trained, minlength=vocab_size)
    return counts


def _choose_folder(config: VocabConfig, dump: Dump) -> Path:
    if config.output_dir is None:
        trainer = VOCAB_TRAINERS.get(dump.settings.format)
        return dump.root if trainer and trainer.keeps_vocabulary_in_dump else dump.root / VOCAB
    folder = config.output_dir.resolve()
    if folder.is_relative_to(dump.root.resolve() / "data"):
        raise UsageError(f"{config.output_dir} is among the samples: use another --output-dir")
    return dump.root if folder == dump.root.resolve() else folder
