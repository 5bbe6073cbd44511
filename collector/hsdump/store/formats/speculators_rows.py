"""The rows of a speculators dataset: which conversation has which, and taking them all back."""

import errno
import itertools
import json
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hsdump.common.commit import commit_bytes, make_file, make_folder, storage_errors, sync
from hsdump.common.errors import RESTORE, DamagedError
from hsdump.common.outages import exists, list_folder, read_if_present
from hsdump.store.formats.arrow_dataset import STATE_FILES
from hsdump.store.formats.per_conversation import move_files, numbered_files

INCOMING, PUBLISHED, ADDITIONS = "incoming", "hidden_states", "rows"
INCOMING_SUFFIX = ".hs"  # matches no glob of the trainer's
ROW_FILE = re.compile(r"hs_(0|[1-9]\d*)\.safetensors")
ARROW_FILE = re.compile(r"data-(\d{7})\.arrow")
_UNPUBLISHED = ".unpublished"


def incoming_name(index: int) -> str:
    return f"{INCOMING}/{index}{INCOMING_SUFFIX}"


class RowNumbers:
    """Maps conversation indexes to rows of speculators' dataset. Threads may share one.

    The mapping only grows, until `unpublish_if` ends it. Each addition is a file in rows/ that
    lists the conversations of the next rows. Additions are numbered without gaps, and the first
    writer of a number wins, so workers agree.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.additions: list[np.ndarray] = []
        self.num_rows = 0
        self.num_held_out = 0  # the last rows, on which speculators is to validate
        self._rows = np.empty(0, np.int64)  # by conversation index; -1 for none
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RowNumbers, (self.root,)

    @property
    def indexes(self) -> np.ndarray:
        """Each row's conversation."""
        return np.concatenate([np.empty(0, np.int64), *self.additions])

    def path(self, index: int) -> Path:
        """Give a conversation's current path. `publish` moves it once: if it is gone, ask again."""
        incoming = self.root / incoming_name(index)
        if self.row(index) is None:
            if incoming.exists():
                return incoming
            self.refresh()
        row = self.row(index)
        if row is None:
            return incoming
        published = self.published_path(row)
        return incoming if not published.exists() and incoming.exists() else published

    def row(self, index: int) -> int | None:
        """Give a conversation's row as of the last `refresh`, or None."""
        rows = self._rows
        return int(rows[index]) if index < len(rows) and rows[index] >= 0 else None

    def published_path(self, row: int) -> Path:
        return self.root / PUBLISHED / f"hs_{row}.safetensors"

    def refresh(self) -> None:
        with self._lock:
            while addition := self._read(len(self.additions)):
                indexes, num_held_out = addition
                self.num_held_out += num_held_out
                lacking = int(indexes.max()) + 1 - len(self._rows)
                if lacking > 0:
                    room = np.full(max(lacking, len(self._rows)), -1)
                    self._rows = np.concatenate([self._rows, room])
                self._rows[indexes] = np.arange(self.num_rows, self.num_rows + len(indexes))
                self.num_rows += len(indexes)
                self.additions.append(indexes)

    def propose(self, indexes: Sequence[int], num_held_out: int) -> None:
        """Assign the next rows to these indexes, unless another worker was first."""
        document = {"first_row": self.num_rows, "indexes": list(indexes), "held_out": num_held_out}
        commit_bytes(self.root, self._path(len(self.additions)), json.dumps(document).encode())
        self.refresh()

    def _path(self, number: int) -> Path:
        return self.root / ADDITIONS / f"{number:07d}.json"

    def _read(self, number: int) -> tuple[np.ndarray, int] | None:
        path = self._path(number)
        names = list_folder(path.parent)
        if path.name not in names and self._path(number + 1).name not in names:
            return None
        try:
            document = json.loads(read_if_present(path) or b"")
            indexes = np.array(document["indexes"], np.int64)
            known = indexes[indexes < len(self._rows)]
            is_new = indexes.min() >= 0 and (self._rows[known] < 0).all()
            num_held_out = document.get("held_out", 0)  # 0.1 did not put such rows last
            fits = document["first_row"] == self.num_rows and 0 <= num_held_out <= len(indexes)
            if fits and is_new:
                return indexes, num_held_out
        except (ValueError, KeyError, TypeError, OverflowError):
            pass
        raise DamagedError(f"{path} is damaged or missing: {RESTORE}")


def unpublish_if(root: Path, is_wrong: Callable[[np.ndarray], bool]) -> RowNumbers:
    """Return the row numbers, or none if `is_wrong` says so of their `indexes`.

    All files are then back in incoming/. Any number of workers may call this at once.
    """
    while True:
        stage, numbers = _next_stage(root), RowNumbers(root)
        try:
            numbers.refresh()
        except DamagedError:
            if stage == _next_stage(root):
                raise
        if stage != _next_stage(root):  # another worker took rows/ away while it was read
            continue
        if not (numbers.num_rows and (exists(stage) or is_wrong(numbers.indexes))):
            return numbers
        with storage_errors(stage):
            _unpublish(numbers, stage)


def _next_stage(root: Path) -> Path:
    stages = (root / _UNPUBLISHED / str(number) for number in itertools.count())
    return next(stage for stage in stages if not exists(stage / ADDITIONS))


def _unpublish(numbers: RowNumbers, stage: Path) -> None:
    """Move the folders into `stage`, which can take them only once, and empty it from there.

    So a worker that lags behind cannot mistake the new rows for the old ones.
    """
    root, files, indexes = numbers.root, stage / PUBLISHED, numbers.indexes.tolist()
    make_folder(stage)
    for path in [*(root / n for n in STATE_FILES), *numbered_files(root, ARROW_FILE).values()]:
        path.unlink(missing_ok=True)
    _rename_once(root / PUBLISHED, files)
    make_folder(files)
    make_file(files / "taken")  # a rename would replace an empty folder
    found = numbered_files(files, ROW_FILE).items()
    move_files((p, root / incoming_name(indexes[row])) for row, p in found if row < len(indexes))
    _rename_once(root / ADDITIONS, stage / ADDITIONS)
    sync(stage)
    sync(root)


def _rename_once(folder: Path, target: Path) -> None:
    try:
        folder.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY):
            raise
