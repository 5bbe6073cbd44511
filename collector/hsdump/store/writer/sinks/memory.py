"""The feed's files. They lie in shared memory and die with it, so nothing is reserved or synced."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hsdump.common.commit import temp_path
from hsdump.store.writer.sinks.base import PendingFile, Sink
from hsdump.store.writer.sinks.disk import write_all

FOLDER_SUFFIX = ".hsdump-feed"


class Memory(Sink):
    name = "memory"

    @classmethod
    def takes(cls, root: Path) -> bool:
        return root.suffix == FOLDER_SUFFIX

    def create(self, name: str, size: int) -> PendingFile:
        return _SharedFile(temp_path(self.root), self.root / name)


class _SharedFile(PendingFile):
    def __init__(self, temp: Path, final: Path) -> None:
        self._temp, self._final, self._file = temp, final, temp.open("xb", buffering=0)

    def write(self, offset: int, rows: np.ndarray) -> None:
        write_all(self._file.fileno(), rows.reshape(-1).data, offset)

    def commit(self, rest: Iterable[tuple[int, bytes]]) -> None:
        for offset, data in rest:
            write_all(self._file.fileno(), data, offset)
        with contextlib.suppress(FileExistsError):
            os.link(self._temp, self._final)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
            self._temp.unlink()
