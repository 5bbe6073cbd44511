"""Which row of speculators' dataset a conversation has, and so where its file is.

The mapping only grows. Each addition is a file in rows/ that lists the conversations of the next
rows. Additions are numbered without gaps and the first writer of a number wins, so workers agree.
"""

import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hsdump.common.commit import commit_bytes
from hsdump.common.errors import RESTORE, DamagedError

INCOMING, PUBLISHED, ADDITIONS = "incoming", "hidden_states", "rows"
INCOMING_SUFFIX = ".hs"  # matches no glob of the trainer's


def incoming_name(index: int) -> str:
    return f"{INCOMING}/{index}{INCOMING_SUFFIX}"


class RowNumbers:
    """Threads may share one."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.additions: list[np.ndarray] = []
        self.num_rows = 0
        self._rows = np.empty(0, np.int64)  # by conversation index; -1 for none
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RowNumbers, (self.root,)

    def path(self, index: int) -> Path:
        """A file moves once, when it is published: if the path has gone, ask again."""
        incoming = self.root / incoming_name(index)
        if self.row(index) is None:
            if incoming.exists():
                return incoming
            self.refresh()
        if (row := self.row(index)) is None:
            return incoming
        published = self.published_path(row)
        return incoming if not published.exists() and incoming.exists() else published

    def row(self, index: int) -> int | None:
        """As of the last refresh."""
        rows = self._rows
        return int(rows[index]) if index < len(rows) and rows[index] >= 0 else None

    def published_path(self, row: int) -> Path:
        return self.root / PUBLISHED / f"hs_{row}.safetensors"

    def refresh(self) -> None:
        with self._lock:
            while (indexes := self._read(len(self.additions))) is not None:
                if (lacking := int(indexes.max()) + 1 - len(self._rows)) > 0:
                    room = np.full(max(lacking, len(self._rows)), -1)
                    self._rows = np.concatenate([self._rows, room])
                self._rows[indexes] = np.arange(self.num_rows, self.num_rows + len(indexes))
                self.num_rows += len(indexes)
                self.additions.append(indexes)

    def propose(self, indexes: Sequence[int]) -> None:
        """Give them the next rows, unless another worker gave those away since the last refresh."""
        document = {"first_row": self.num_rows, "indexes": list(indexes)}
        commit_bytes(self.root, self._path(len(self.additions)), json.dumps(document).encode())
        self.refresh()

    def _path(self, number: int) -> Path:
        return self.root / ADDITIONS / f"{number:07d}.json"

    def _read(self, number: int) -> np.ndarray | None:
        path = self._path(number)
        followed = self._path(number + 1).exists()  # first, or another worker could add both
        try:
            document = json.loads(path.read_bytes())
            indexes = np.array(document["indexes"], np.int64)
            is_new = (
                indexes.min() >= 0 and (self._rows[indexes[indexes < len(self._rows)]] < 0).all()
            )
            if document["first_row"] == self.num_rows and is_new:
                return indexes
        except FileNotFoundError:
            if not followed:
                return None
        except (ValueError, KeyError, TypeError, OverflowError):
            pass
        raise DamagedError(f"{path} is damaged or missing: {RESTORE}")
