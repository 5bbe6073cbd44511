"""A sink is where a writer's files go. The folder that an order names decides which one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import numpy as np

from hsdump.common.registry import Registry


class PendingFile(ABC):
    """Nobody can see it before `commit`. An OSError fails the order that it belongs to."""

    @abstractmethod
    def write(self, offset: int, rows: np.ndarray) -> None:
        """Store bytes [rows, bytes per row], which are valid only during the call.

        Several threads call this at once, with offsets in any order.
        """

    @abstractmethod
    def commit(self, rest: Iterable[tuple[int, bytes]]) -> None:
        """Store the remaining bytes, by offset, and give the whole file its name.

        If a file has that name already, it stays: another worker has written the same.
        """

    @abstractmethod
    def discard(self) -> None:
        """Free what is left. It is always called last, also after `commit`, and never raises."""


class Sink(ABC):
    """A subclass that sets `name` is asked whether it `takes` each order's folder."""

    name: ClassVar[str]
    is_default = False  # then it is asked last

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            SINKS.add(cls.name, cls)

    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    @abstractmethod
    def takes(cls, root: Path) -> bool: ...

    @abstractmethod
    def create(self, name: str, size: int) -> PendingFile:
        """Begin the file that is to have this name, under the root, and exactly this size."""

    def sync(self, names: Iterable[str]) -> None:  # noqa: B027
        """Make committed files outlast a power cut. It is called once, at the end of an order."""


SINKS: Registry[type[Sink]] = Registry("hsdump.store.writer.sinks")


def open_sink(root: Path) -> Sink:
    sinks = sorted(SINKS.values(), key=lambda sink: sink.is_default)
    return next(sink for sink in sinks if sink.takes(root))(root)
