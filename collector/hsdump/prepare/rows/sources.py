"""Expanding `--input-file` into sources: the files, datasets and dumps that rows are read from."""

import glob
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hsdump.common.errors import UsageError
from hsdump.common.terminal import log, printable
from hsdump.prepare.rows import hub
from hsdump.prepare.rows.files import file_fingerprint, file_rows
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.rows import known_columns
from hsdump.store.dump.names import HALVES, VIEW

if TYPE_CHECKING:
    from hsdump.prepare.rows.dump_rows import DumpRows

SUBSET_MARK = "\t"  # in an identity, between a dataset and its config and split

_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|jsonlines|[ct]sv)(\.(gz|gzip|zst|zstd|bz2|xz))?$"
    r"|\.(parquet|pq|arrow|feather)$",
    re.IGNORECASE,
)
_METADATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json|state\.json|_success", re.IGNORECASE
)
_DUMP_OR_VIEW_FILES = ("dump.json", VIEW)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Source:
    """One input file, one Hugging Face dataset with all its files, or one dump or view."""

    name: str  # as the user would recognise it
    fingerprint: str  # changes when the content may have
    _files: Sequence[Path]
    _columns: Collection[str]  # the names that identify the header of a CSV file
    input: int = 0  # which --input-file it came from
    subset: str = ""  # a dataset's config and split, if a flag names one
    dump: "DumpRows | None" = None

    @property
    def path(self) -> str:
        """The name, made absolute if it is a local path."""
        path = os.path.abspath(self.name) if os.path.exists(self.name) else self.name
        return os.fsencode(path).decode(errors="backslashreplace")

    @property
    def identity(self) -> str:
        """What a later run must name for this to be the same input, whatever it then holds."""
        return self.path + (self.subset and SUBSET_MARK + self.subset)

    def records(self) -> Iterator[Record]:
        rows = itertools.count()
        for data in self.dump or ():
            yield Record(next(rows), data)
        for file in self._files:
            for row, payload in enumerate(file_rows(file, self._columns)):
                yield Record(next(rows), payload, (file, row))


def file_source(path: str | Path, options: InputOptions | None = None) -> Source:
    name = os.fsencode(path).decode(errors="backslashreplace")
    fingerprint = os.fsencode(file_fingerprint(Path(path))).decode(errors="backslashreplace")
    return Source(name, fingerprint, [Path(path)], known_columns(options))


def read_records(path: str | Path) -> Iterator[Record]:
    """Iterate over the records of one local file. A missing file is refused at the call."""
    return file_source(path).records()


def find_sources(options: InputOptions) -> list[Source]:
    """Return each source once: in the order given, and by name within a folder or glob."""
    sources: dict[str, Source] = {}
    for number, name in enumerate(options.input_file):
        for source in _expand(os.path.expanduser(name), options):
            sources.setdefault(source.fingerprint, replace(source, input=number))
    if not sources:
        raise UsageError("--input-file is required")
    if _has_dataset_flags(options) and all(os.path.isfile(each.name) for each in sources.values()):
        raise UsageError(
            "--dataset-config, --dataset-split and --dataset-revision are for a Hugging Face "
            "dataset, and --input-file names only files; remove them"
        )
    return list(sources.values())


def _has_dataset_flags(options: InputOptions) -> bool:
    return bool(options.dataset_config or options.dataset_split or options.dataset_revision)


def _expand(name: str, options: InputOptions) -> list[Source]:
    if _is_dump_or_view(Path(name)) or os.path.exists(Path(name, HALVES[0], VIEW)):
        return [_dump(name, options)]
    if os.path.isdir(name):
        return _folder(name, options)
    if os.path.lexists(name):
        return [file_source(name, options)]
    if any(mark in name for mark in "*?["):
        return _glob(name, options)
    if _HUB_NAME.fullmatch(name) and not _DATA_FILE.search(name):
        return [_dataset(name, options)]
    raise UsageError(f"--input-file {name!r}: no such file or folder")


def _dataset(name: str, options: InputOptions) -> Source:
    fingerprint, paths = hub.open_dataset(name, options)
    subset = f"{options.dataset_config or ''}/{options.dataset_split or ''}".strip("/")
    return Source(name, fingerprint, paths, known_columns(options), subset=subset)


def _dump(name: str, options: InputOptions) -> Source:
    from hsdump.prepare.rows.dump_rows import DumpRows  # it imports Arrow

    every = (Path(each).expanduser() for each in options.input_file)
    rows = DumpRows(Path(name), list(filter(_is_dump_or_view, every)))
    return Source(
        os.fsencode(name).decode(errors="backslashreplace"), rows.fingerprint, [], (), dump=rows
    )


def _is_dump_or_view(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in _DUMP_OR_VIEW_FILES)


def _glob(pattern: str, options: InputOptions) -> list[Source]:
    sources = []
    for name in sorted(glob.glob(pattern, recursive=True)):
        if not os.path.isdir(name):
            if not _METADATA.fullmatch(os.path.basename(name)):
                sources.append(file_source(name, options))
        elif "**" not in pattern:  # `**` has already matched the files inside
            sources += _folder(name, options, may_be_empty=True)
    if not sources:
        raise UsageError(f"--input-file {pattern!r} matches no file")
    return sources


def _folder(name: str, options: InputOptions, *, may_be_empty: bool = False) -> list[Source]:
    if _has_dataset_flags(options) or hub.is_dataset_folder(Path(name)):
        return [_dataset(name, options)]
    sources = []
    others: list[str] = []
    for path in _walk(Path(name), set()):
        if path.is_dir():
            sources.append(_dataset(str(path), options))
        elif _DATA_FILE.search(path.name):
            sources.append(file_source(path, options))
        else:
            others.append(str(path))
    if not sources and not may_be_empty:
        raise UsageError(f"{name} holds no JSON, CSV, TSV, Parquet or Arrow file; name the files")
    if others:
        log(f"Passed over {len(others)} file(s) not named as data, such as {printable(others[0])}")
    return sources


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files and dataset folders under a folder, except those of a dump or a view."""
    if folder.resolve() in seen or _is_dump_or_view(folder):
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__")) or _METADATA.fullmatch(path.name):
            continue
        if path.is_dir() and not hub.is_dataset_folder(path):
            yield from _walk(path, seen)
        else:
            yield path
