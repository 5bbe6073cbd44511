"""Finding the row that a server dies of, among the hundreds that were in flight."""

from collections.abc import Collection

NARROWING = 16  # a restart takes minutes, so few large steps beat halving


class Suspects:
    """Rows, by index, that a server has died with. Each further death leaves them less company."""

    def __init__(self) -> None:
        self._limits: dict[int, int | None] = {}

    def limit(self, index: int) -> int | None:
        """The most rows that may be in flight on a server that has this one."""
        return self._limits.get(index)

    def narrow(self, indexes: Collection[int]) -> bool:
        """Note a death with these rows in flight, and say whether it narrowed the search."""
        limit, narrowed = max(1, len(indexes) // NARROWING), False
        for index in indexes:
            if index not in self._limits:
                self._limits[index] = None  # one death is chance, on pre-emptible nodes
            elif self._limits[index] != limit:
                self._limits[index], narrowed = limit, True
        return narrowed

    def clear(self, index: int) -> None:
        self._limits.pop(index, None)
