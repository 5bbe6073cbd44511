"""A folder of a trainer's files with no dump.json, as `hsdump send` and other tools write."""

import shlex
from functools import cached_property
from pathlib import Path

import numpy as np

from hsdump.common.errors import DamagedError, UsageError
from hsdump.store.formats import FORMATS
from hsdump.store.formats.base import Format
from hsdump.store.states.stored import Stored, at_positions


class FolderSource:
    """The files that the format's trainer would find, in the order of their names."""

    layers = None  # no trainer's format records them
    feed = None
    window = None
    num_missing = 0  # without a plan, none can be missed

    def __init__(
        self, root: Path, format: str | None = None, hidden_size: int | None = None
    ) -> None:
        self.root = root.absolute()
        if not root.is_dir():
            raise UsageError(f"{root} is not a dump: there is no such folder")
        kind = FORMATS[format] if format else _guess_format(self.root)
        self.files = kind.open_foreign(self.root, hidden_size)

    def __len__(self) -> int:
        return len(self.files.names)

    @property
    def ids(self) -> list[str]:
        return self._listing[0]

    @property
    def lengths(self) -> np.ndarray:
        return self._listing[1]

    def source(self, position: int) -> str:
        return self.root.name

    def describe(self, position: int) -> str:
        return f"item {position}"

    def remedy(self, position: int) -> str:
        root = shlex.quote(str(self.root))
        return f"Run `hsdump verify {root}`, and make the damaged files again"

    def read(self, position: int, *, checks_bytes: bool = True) -> Stored:
        path = self.root / self.files.names[position]
        try:
            if checks_bytes:
                self.files.format.check_bytes(path, foreign=True)
            stored = self.files.read(position)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing") from None
        stored.check_token_values()
        return stored

    def read_encoded(self, position: int, position_ids: np.ndarray | None = None) -> Stored:
        return at_positions(self.read(position), position_ids)

    @cached_property
    def _listing(self) -> tuple[list[str], np.ndarray]:
        """Each file's id and length. There is no catalog, so this opens every file."""
        files = (self.read(position, checks_bytes=False) for position in range(len(self)))
        pairs = [(str(stored.id), len(stored.input_ids)) for stored in files]
        return [name for name, _ in pairs], np.array([length for _, length in pairs], np.int64)


def _guess_format(root: Path) -> type[Format]:
    ranked = {f.guess_rank: f for f in FORMATS.values() if f.guess_rank is not None}
    formats = [ranked[rank] for rank in sorted(ranked)]
    for format in formats:
        if format.has_files_in(root):
            return format
    names = ", ".join(format.name for format in formats)
    raise UsageError(f"{root} is not a dump: it has no dump.json, and no files of {names}")
