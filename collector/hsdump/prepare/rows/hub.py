"""Finding the files of a Hugging Face dataset, on the Hub or in a local folder."""

import re
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from hsdump.common.errors import UsageError
from hsdump.prepare.rows.files import file_fingerprint, file_stamp
from hsdump.prepare.rows.options import InputOptions

DatasetFiles = tuple[str, list[Path]]  # a fingerprint, and the files that hold the rows

_CARD_WITH_CONFIGS = re.compile(rb"---\s*\n(?:(?!---).*\n)*?configs:")
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|lz4)\b")
# The formats that hsdump reads itself, unless the dataset card sets one of these keys.
_PARSING_KEYS = {
    "json": ("field",),
    "csv": ("names", "column_names", "encoding", "escapechar", "quoting", "comment"),
    "parquet": (),
    "arrow": (),
}
_MAX_CSV_COLUMNS = 256


def is_dataset_folder(folder: Path) -> bool:
    """Whether a folder has a dataset card with configs, or was written by `save_to_disk`."""
    card = folder / "README.md"
    return _is_saved(folder) or bool(card.is_file() and _CARD_WITH_CONFIGS.match(card.read_bytes()))


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def open_dataset(name: str, options: InputOptions) -> DatasetFiles:
    try:
        return _open_saved(name, options) if _is_saved(Path(name)) else _open_named(name, options)
    except UsageError:
        raise
    except Exception as error:  # `datasets`, the hub's client and Arrow share no base class
        what = "cannot be read" if Path(name).exists() else "is no file or folder, nor can be read"
        raise UsageError(
            f"--input-file {name} {what} as a Hugging Face dataset: {error}"
        ) from error


def _open_saved(name: str, options: InputOptions) -> DatasetFiles:
    import datasets

    dataset = datasets.load_from_disk(str(Path(name).resolve()), keep_in_memory=False)
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[_choose_split(name, dataset, options.dataset_split)]
    elif options.dataset_split not in (None, str(dataset.split or "train")):
        raise UsageError(f"{name} has no splits; remove --dataset-split")
    return _from_dataset(dataset)


def _open_named(name: str, options: InputOptions) -> DatasetFiles:
    import datasets

    # A bare folder name such as "json" or "text" would be taken for one of the library's loaders.
    path = str(Path(name).resolve()) if Path(name).is_dir() else name
    load = partial(
        datasets.load_dataset_builder,
        path,
        options.dataset_config,
        revision=options.dataset_revision,
    )
    builder = load()
    splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    split = _choose_split(name, splits, options.dataset_split) if splits else options.dataset_split
    files = list(splits.get(split or "", ()))
    manager = datasets.DownloadManager()
    paths = [Path(file) for file in manager.download(files)]
    if paths and not _needs_conversion(builder, paths):
        # In `datasets`, one broken row would fail them all, and "0042" would become a number.
        return _with_fingerprint(paths)
    # The library's cache tells local datasets apart only by their folders' names and cards.
    settings: dict[str, Any] = {}
    if paths and Path(name).is_dir():
        cache = Path(datasets.config.HF_DATASETS_CACHE)
        settings["cache_dir"] = str(cache / _hash(map(file_stamp, paths)))
    if builder.name == "csv":
        settings |= {"converters": dict.fromkeys(range(_MAX_CSV_COLUMNS), str), "na_filter": False}
    builder = load(**settings)
    builder.download_and_prepare()
    return _from_dataset(builder.as_dataset(split or "train"))


def _needs_conversion(builder: Any, paths: list[Path]) -> bool:
    """Whether only `datasets` can read the files: for their format, or for the card's settings."""
    return (
        builder.name not in _PARSING_KEYS
        or any(getattr(builder.config, key, None) for key in _PARSING_KEYS[builder.name])
        or any(_ARCHIVE.search(path.name) for path in paths)
    )


def _choose_split(name: str, splits: Collection[str], wanted: str | None) -> str:
    if wanted is None and len(splits) == 1:
        return next(iter(splits))
    if (wanted or "train") not in splits:
        raise UsageError(
            f"{name} has no split {wanted or 'train'!r}; "
            f"give --dataset-split as one of: {', '.join(splits)}"
        )
    return wanted or "train"


def _hash(stamps: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(stamps).encode(errors="surrogateescape"))


def _from_dataset(dataset: Any) -> DatasetFiles:
    return _with_fingerprint([Path(file["filename"]) for file in dataset.cache_files])


def _with_fingerprint(paths: list[Path]) -> DatasetFiles:
    return _hash(map(file_fingerprint, paths)), paths
