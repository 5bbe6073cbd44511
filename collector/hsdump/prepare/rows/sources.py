"""Expanding `--input-file` into sources: the files, datasets and dumps that rows are read from."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hsdump.common.errors import UsageError
from hsdump.common.globs import is_pattern, matching
from hsdump.common.outages import is_file, is_folder, is_taken, refresh_name
from hsdump.common.terminal import log, printable
from hsdump.prepare.rows import hub
from hsdump.prepare.rows.files import file_fingerprint, file_rows, holds_rows, require_intact
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.records import Record
from hsdump.prepare.rows.rows import known_columns
from hsdump.prepare.rows.splits import training_files
from hsdump.store.dump.names import HALVES, VIEW

if TYPE_CHECKING:
    from hsdump.prepare.rows.dump_rows import DumpRows

SUBSET_MARK = "\t"  # in an identity, between a dataset and its config and split

_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|jsonlines|[ct]sv)(\.(gz|gzip|zst|zstd|bz2|xz))?$"
    r"|\.(parquet|pq|arrow|feather)$",
    re.IGNORECASE,
)
# Such a file is data if its content is: part-00000, rows.jsonl.1 or rows.gz.
_UNTYPED_FILE = re.compile(r"[^.]*|.*\.(\d+|gz|gzip|zst|zstd|bz2|xz)", re.IGNORECASE)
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
    _num_fetched: int | None = None  # if its files were downloaded only up to so many rows

    @property
    def path(self) -> str:
        """The name, made absolute if it is a local path."""
        is_local = is_file(self.name) or is_folder(self.name)
        path = os.path.abspath(self.name) if is_local else self.name
        return os.fsencode(path).decode(errors="backslashreplace")

    @property
    def identity(self) -> str:
        """What a later run must name for this to be the same input, whatever it then holds."""
        return self.path + (self.subset and SUBSET_MARK + self.subset)

    @property
    def is_partial(self) -> bool:
        return self._num_fetched is not None

    def records(self, *, checked: bool = False) -> Iterator[Record]:
        """Iterate over the rows. A caller that may stop early asks that checksums come first."""
        return itertools.islice(self._records(checked and not self._num_fetched), self._num_fetched)

    def _records(self, checked: bool) -> Iterator[Record]:
        rows = itertools.count()
        for data in self.dump or ():
            yield Record(next(rows), data)
        for file in self._files:
            if checked:
                require_intact(file)
            for row, payload in enumerate(file_rows(file, self._columns)):
                yield Record(next(rows), payload, (file, row))


def file_source(path: str | Path, options: InputOptions | None = None) -> Source:
    name = os.fsencode(path).decode(errors="backslashreplace")
    fingerprint = os.fsencode(file_fingerprint(Path(path))).decode(errors="backslashreplace")
    return Source(name, fingerprint, [Path(path)], known_columns(options))


def read_records(path: str | Path) -> Iterator[Record]:
    """Iterate over the records of one local file. A missing file is refused at the call."""
    return file_source(path).records()


def find_sources(
    options: InputOptions, num_needed: int | None = None, *, as_0_1: bool = False
) -> list[Source]:
    """Return each source once: in the order given, and by name within a folder or glob.

    Of a remote dataset, little more than the first `num_needed` rows is downloaded. `as_0_1` finds
    what that release found, for work that it began: all splits of a folder, and no card's filters.
    """
    finder, sources = _Finder(options, num_needed, as_0_1), dict[str, Source]()
    for number, name in enumerate(options.input_file):
        for source in finder.expand(os.path.expanduser(name)):
            sources.setdefault(source.fingerprint, replace(source, input=number))
    if not sources:
        raise UsageError("--input-file is required")
    if _has_dataset_flags(options) and all(is_file(each.name) for each in sources.values()):
        raise UsageError(
            "--dataset-config, --dataset-split and --dataset-revision are for a Hugging Face "
            "dataset, and --input-file names only files; remove them"
        )
    return list(sources.values())


def _has_dataset_flags(options: InputOptions) -> bool:
    return bool(options.dataset_config or options.dataset_split or options.dataset_revision)


@dataclass(frozen=True)
class _Finder:
    options: InputOptions
    num_needed: int | None
    as_0_1: bool

    def expand(self, name: str) -> list[Source]:
        refresh_name(Path(name))  # another node may have just written it
        if _is_dump_or_view(Path(name)) or is_file(Path(name, HALVES[0], VIEW)):
            return [_dump(name, self.options)]
        if is_folder(name):
            return self._folder(name)
        if is_taken(name):
            return [file_source(name, self.options)]
        if is_pattern(name):
            return self._glob(name)
        if _HUB_NAME.fullmatch(name) and not _DATA_FILE.search(name):
            return [self._dataset(name)]
        raise UsageError(f"--input-file {name!r}: no such file or folder")

    def _dataset(self, name: str) -> Source:
        options = self.options
        found = hub.open_dataset(name, options, limit=self.num_needed, as_0_1=self.as_0_1)
        return Source(
            name,
            found.fingerprint,
            found.paths,
            known_columns(options),
            subset=f"{options.dataset_config or ''}/{options.dataset_split or ''}".strip("/"),
            _num_fetched=self.num_needed if found.is_partial else None,
        )

    def _glob(self, pattern: str) -> list[Source]:
        sources = []
        for name in sorted(filter(None, matching(pattern))):
            if not is_folder(name):
                if not _METADATA.fullmatch(os.path.basename(name)):
                    sources.append(file_source(name, self.options))
            elif "**" not in pattern:  # `**` has already matched the files inside
                sources += self._folder(name, may_be_empty=True)
        if not sources:
            raise UsageError(f"--input-file {pattern!r} matches no file")
        return sources

    def _folder(self, name: str, *, may_be_empty: bool = False) -> list[Source]:
        if _has_dataset_flags(self.options) or hub.is_dataset_folder(Path(name)):
            return [self._dataset(name)]
        paths, others = list[Path](), list[Path]()
        for path in _walk(Path(name), set()):
            (paths if self._is_data(path) else others).append(path)
        if not paths and not may_be_empty:
            raise UsageError(
                f"{name} holds no JSON, CSV, TSV, Parquet or Arrow file; name the files"
            )
        if others:
            first = printable(str(others[0]))
            log(f"Passed over {len(others)} file(s) not named as data, such as {first}")
        return [
            self._dataset(str(path)) if is_folder(path) else file_source(path, self.options)
            for path in (paths if self.as_0_1 else training_files(Path(name), paths))
        ]

    def _is_data(self, path: Path) -> bool:
        if is_folder(path) or _DATA_FILE.search(path.name):
            return True
        return not self.as_0_1 and bool(_UNTYPED_FILE.fullmatch(path.name)) and holds_rows(path)


def _dump(name: str, options: InputOptions) -> Source:
    from hsdump.prepare.rows.dump_rows import DumpRows  # it imports Arrow

    every = (Path(each).expanduser() for each in options.input_file)
    rows = DumpRows(Path(name), list(filter(_is_dump_or_view, every)))
    return Source(
        os.fsencode(name).decode(errors="backslashreplace"), rows.fingerprint, [], (), dump=rows
    )


def _is_dump_or_view(folder: Path) -> bool:
    return any(is_file(folder / name) for name in _DUMP_OR_VIEW_FILES)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files and dataset folders under a folder, except those of a dump or a view."""
    if folder.resolve() in seen or _is_dump_or_view(folder):
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__")) or _METADATA.fullmatch(path.name):
            continue
        if is_folder(path) and not hub.is_dataset_folder(path):
            yield from _walk(path, seen)
        else:
            yield path
