"""Telling a folder's training files from those of its other splits, by their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log, printable

# The words by which `datasets` knows a split.
_TRAIN = frozenset({"train", "training"})
_HELD_OUT = frozenset(
    {"validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation"}
)
_SHARD_WORDS = frozenset({"of", "part", "shard", "split", "set", "data"})
_WORD = re.compile(r"[^\W\d_]+")


def training_files(folder: Path, paths: Sequence[Path]) -> list[Path]:
    """Return the paths without those of validation and test splits, unless there is only one split.

    `test.jsonl` and `val/0.parquet` are always such files. `gsm_test.jsonl` is one only if another
    file is named for training, as it might else be about tests.
    """
    names = [_words_by_part(path.relative_to(folder)) for path in paths]
    has_train = any(words & _TRAIN for parts in names for words in parts)
    splits = [_held_out_split(parts, has_train) for parts in names]
    kept = [path for path, split in zip(paths, splits, strict=True) if not split]
    if len(set(splits)) <= 1:
        return list(paths)
    if not kept:
        raise UsageError(
            f"{folder} has no train split; give --dataset-split, or name the files that you mean"
        )
    first = next(path for path, split in zip(paths, splits, strict=True) if split)
    log(
        f"Passed over {len(paths) - len(kept)} file(s) of validation and test splits, such as "
        f"{printable(str(first))}. To read one, give it as an --input-file too"
    )
    return kept


def _words_by_part(path: Path) -> list[set[str]]:
    """Return the words in each folder's name and in the file's, without its format's suffixes."""
    stem = re.sub(r"(\.(gz|gzip|zst|zstd|bz2|xz))$", "", path.name.lower())
    parts = (*path.parts[:-1], stem.rpartition(".")[0] or stem)
    return [set(_WORD.findall(part.lower())) - _SHARD_WORDS for part in parts]


def _held_out_split(parts: list[set[str]], has_train: bool) -> str | None:
    """Return the word that names a file's split, or None. The innermost name counts."""
    for words in reversed(parts):
        if words & _TRAIN:
            return None
        if words & _HELD_OUT and (has_train or words <= _HELD_OUT):
            return min(words & _HELD_OUT)
    return None
