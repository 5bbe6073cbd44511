"""Deciding whether a folder or a file is hsdump's own, for every command that writes.

The folder rule: hsdump writes only into a folder that is empty, or whose records explain what is in
it. It never adopts or removes anything else. audit.py checks a dump's files against its records.
"""

import contextlib
import itertools
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import xxhash

from hsdump.common.commit import commit_if_changed, make_folder
from hsdump.common.errors import RESTORE, DamagedError, UsageError
from hsdump.common.outages import exists, if_present, is_taken, list_folder, unless_outage
from hsdump.store.containers.checksums import Stamp
from hsdump.store.dump import names
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.plan import part_folder
from hsdump.store.dump.plan_part import PART
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats import FORMATS

STALE_SECONDS = 60  # for a worker's report: room for NFS's caches, and for clocks that differ
_SAMPLED_STAMPS = 16  # the files whose stamps are read before a lost record is written again

# hsdump never replaces these, and no trainer loads them.
_HARMLESS = {"lost+found", names.LOGS}


def require_empty(root: Path, expected: Iterable[Path] = ()) -> None:
    """Raise UsageError unless a folder is empty, apart from the `expected` paths."""
    if is_taken(root) and not root.is_dir():
        raise UsageError(f"{root} is not a folder: use another --output-dir")
    found = [root / name for name in list_folder(root) if name[0] != "." and name not in _HARMLESS]
    own: list[Path | int] = [*expected, 1, 2]  # stdout and stderr, for `> root/run.log`
    known = set(map(_identity, own)) - {None}
    if strays := [path.name for path in found if _identity(path) not in known]:
        more = f" and {len(strays) - 1:,} more" if strays[1:] else ""
        raise UsageError(
            f"{root} holds {strays[0]}{more}, which no record of hsdump's explains. Nothing was "
            "changed: start in another --output-dir that is new or empty"
        )


def require_dump_or_empty(root: Path, expected: Iterable[Path] = ()) -> None:
    try:
        require_empty(root, expected)
    except UsageError:  # checked last, since another worker may be making the dump right now
        if not is_dump(root):
            refuse_view(root)
            raise


def is_view(root: Path) -> bool:
    return not is_dump(Path(root)) and exists(Path(root) / names.VIEW)


def refuse_view(root: Path) -> None:
    """Raise UsageError for a view or a holdout, where a command needs a dump."""
    if is_view(root):
        raise UsageError(
            f"{root} is a view, and this needs a dump: `hsdump info {shlex.quote(str(root))}` "
            "names the view's dumps, and shows how much of it they hold"
        )
    refuse_holdout(root)


def refuse_holdout(root: Path) -> None:
    halves = [] if is_dump(root) else [root / n for n in names.HALVES if is_view(root / n)]
    if halves:
        raise UsageError(f"{root} is a holdout: name its view {' or '.join(map(str, halves))}")


def is_dump(root: Path) -> bool:
    """Whether the folder is a dump, even one that has lost its dump.json or its plan."""
    return DumpSettings.exist_in(root) or exists(part_folder(root, 0) / PART)


def is_in_use(root: Path) -> bool:
    """Whether the dump holds states, or a worker may be about to write some."""
    if has_states(root):
        return True
    for name in list_folder(root / names.WORKERS):
        with unless_outage(OSError):
            if time.time() - (root / names.WORKERS / name).stat().st_mtime <= STALE_SECONDS:
                return True
    return False


def has_states(root: Path) -> bool:
    folders = {folder for format in FORMATS.values() for folder in format.folders}
    return any(_files_in(root, folders.intersection(list_folder(root))))


def require_vouched(
    root: Path, lost: str, settings: DumpSettings, engine: EngineRecord | None
) -> None:
    """Raise UsageError unless the files' stamps show that these settings made them.

    Call it before writing the `lost` record again.
    """
    format = FORMATS[settings.format]
    files = (p for p in _files_in(root, format.folders) if p.suffix != ".json")
    if not engine or settings.hash_for_stamps(engine) not in settings_hashes_of(files):
        raise UsageError(
            f"{root} holds states but has lost its {lost}, and they do not show that these "
            f"settings made them. Use the settings that did; else {RESTORE}"
        )


def settings_hashes_of(files: Iterable[Path]) -> set[str]:
    """Collect the settings hashes from the stamps of the first few files."""
    settings_hashes = set()
    for path in itertools.islice(files, _SAMPLED_STAMPS):
        with unless_outage(DamagedError, OSError):
            if stamp := Stamp.read(path):
                settings_hashes.add(stamp.settings_hash)
    return settings_hashes


def require_own_file(path: Path, is_own: Callable[[bytes], bool]) -> None:
    """Raise UsageError if hsdump did not write this file, which it is about to replace."""
    if is_taken(path) and not (path.is_file() and is_own(path.read_bytes())):
        raise UsageError(
            f"{path} is in the way, and is not as hsdump wrote it: move it away, and run the same "
            "command again"
        )


def starts_like(data: bytes, own: bytes) -> bool:
    """Whether a file begins with these bytes, or was cut short inside them."""
    return own.startswith(data[: len(own)])


class DerivedFiles:
    """Files that are made from a dump, such as flags and vocabularies, and that users may edit.

    For each version that hsdump writes, the dump keeps an empty marker, named by its hash. An
    edited file has no marker, so it is never replaced.
    """

    def __init__(self, root: Path) -> None:
        self._markers = root / names.RECEIPTS

    def is_own(self, found: bytes, wanted: bytes) -> bool:
        return wanted.startswith(found) or exists(self._marker(found))

    def write(self, folder: Path, path: Path, data: bytes) -> None:
        if not self._marker(data).exists():
            with contextlib.suppress(OSError):  # the dump may be read-only
                make_folder(self._markers)
                self._marker(data).touch()
        commit_if_changed(folder, path, data)

    def _marker(self, data: bytes) -> Path:
        return self._markers / xxhash.xxh3_128_hexdigest(data)


def _files_in(root: Path, folders: Iterable[str]) -> Iterator[Path]:
    """Yield files at any depth. It lists only as much as is taken, and hides no outage."""
    for folder in (root / name for name in folders):
        with if_present(folder, os.scandir) or contextlib.nullcontext(()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from _files_in(folder, [entry.name])
                else:
                    yield folder / entry.name


def _identity(file: Path | int) -> tuple[int, int] | None:
    with unless_outage(OSError):
        status = os.stat(file)
        return status.st_dev, status.st_ino
    return None
