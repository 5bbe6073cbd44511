"""Finding the files of a Hugging Face dataset, on the Hub or in a local folder."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from hsdump.common.errors import UsageError
from hsdump.common.outages import is_file
from hsdump.common.terminal import log
from hsdump.prepare.rows.files import file_fingerprint, file_stamp
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import known_columns
from hsdump.prepare.rows.table_rows import SEPARATORS

_CARD_WITH_CONFIGS = re.compile(rb"---\s*\n(?:(?!---).*\n)*?configs:")
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|lz4)\b")
# The formats that hsdump reads itself, if the card's settings change no row.
_OWN_FORMATS = ("json", "csv", "parquet", "arrow")
_HARMLESS_SETTINGS = {"name", "version", "data_dir", "data_files", "description", "features"}
_HARMLESS_SETTINGS |= {"batch_size", "block_size", "chunksize", "use_threads"}
_SEPARATOR_SETTINGS = ("sep", "delimiter")
# The only settings that release 0.1 obeyed.
_SETTINGS_OF_0_1 = {
    "json": {"field"},
    "csv": {"names", "column_names", "encoding", "escapechar", "quoting", "comment"},
}
_MAX_CSV_COLUMNS = 256


class DatasetFiles(NamedTuple):
    fingerprint: str
    paths: list[Path]  # of the files that hold the rows
    is_partial: bool = False  # they hold only the dataset's first rows


def is_dataset_folder(folder: Path) -> bool:
    """Whether a folder has a dataset card with configs, or was written by `save_to_disk`."""
    card = folder / "README.md"
    return _is_saved(folder) or bool(is_file(card) and _CARD_WITH_CONFIGS.match(card.read_bytes()))


def _is_saved(folder: Path) -> bool:
    return is_file(folder / "dataset_dict.json") or all(
        is_file(folder / name) for name in ("state.json", "dataset_info.json")
    )


def open_dataset(
    name: str, options: InputOptions, *, limit: int | None, as_0_1: bool
) -> DatasetFiles:
    """Find a dataset's files. With a `limit`, download little more than that many rows."""
    try:
        if _is_saved(Path(name)):
            return _open_saved(name, options)
        return _open_named(name, options, None if as_0_1 else limit, as_0_1)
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


def _open_named(name: str, options: InputOptions, limit: int | None, as_0_1: bool) -> DatasetFiles:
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
    split = split or "train"
    if not any("://" in file for file in files):
        limit = None
    if files and not _needs_conversion(builder, files, as_0_1):
        # In `datasets`, one broken row would fail them all, and "0042" would become a number.
        if limit:
            from hsdump.prepare.rows.hub_trial import download_starts

            starts = download_starts(files, limit, known_columns(options))
            return _with_fingerprint(starts)._replace(is_partial=True)
        return _with_fingerprint(list(map(Path, datasets.DownloadManager().download(files))))

    if builder.name == "csv":
        as_text = dict.fromkeys(range(_MAX_CSV_COLUMNS), str)
        load = partial(load, converters=as_text, na_filter=False)
    if files and Path(name).is_dir():
        # The library's cache tells local datasets apart only by their folders' names and cards.
        stamps = (file if "://" in file else file_stamp(Path(file)) for file in files)
        load = partial(load, cache_dir=str(Path(datasets.config.HF_DATASETS_CACHE, _hash(stamps))))
    if limit and builder.name.endswith("folder"):  # a file's row is made from its metadata file
        log(f"{name} keeps each image in a file, so even --limit needs all of it")
    elif limit and files:
        return _converted_start(load, split, files, limit)
    builder = load()
    builder.download_and_prepare()
    return _from_dataset(builder.as_dataset(split))


def _converted_start(
    load: Callable[..., Any], split: str, files: list[str], num_rows: int
) -> DatasetFiles:
    """Convert ever more of a split's first files, until they have so many rows."""
    count = 1
    while True:
        builder = load(data_files={split: files[:count]})
        builder.download_and_prepare(verification_mode="no_checks")  # the card's sizes are of all
        start = builder.as_dataset(split)
        if len(start) >= num_rows or count >= len(files):
            return _from_dataset(start)._replace(is_partial=True)
        count *= 2


def _needs_conversion(builder: Any, files: list[str], as_0_1: bool) -> bool:
    """Whether only `datasets` can read the files: for their format, or for the card's settings."""
    settings = {
        field.name
        for field in dataclasses.fields(builder.config)
        if _changes_rows(field.name, getattr(builder.config, field.name), field.default)
    }
    if as_0_1:
        settings &= _SETTINGS_OF_0_1.get(builder.name, set())
    is_archive = any(_ARCHIVE.search(file.rpartition("/")[2]) for file in files)
    return builder.name not in _OWN_FORMATS or bool(settings) or is_archive


def _changes_rows(setting: str, value: Any, default: Any) -> bool:
    if setting in _SEPARATOR_SETTINGS and value in tuple(SEPARATORS):
        return False  # the header shows it
    return setting not in _HARMLESS_SETTINGS and value != default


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
    return DatasetFiles(_hash(map(file_fingerprint, paths)), paths)
