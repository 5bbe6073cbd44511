"""How far a job has come, as a bar on stderr."""

import time
from typing import Any

from tqdm import tqdm


class Progress:
    """The bar and the clock wait for `start`, so that neither counts the servers' start-up."""

    def __init__(self, total: int | None, *, initial: int = 0, **style: Any) -> None:
        """`style` is for tqdm."""
        self.position = initial
        self._total, self._style = total, style
        self._started_at = 0.0
        self._bar: tqdm | None = None

    @property
    def started(self) -> bool:
        return self._bar is not None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started_at

    def start(self) -> None:
        if self._bar is None:
            self._started_at = time.monotonic()
            self._bar = tqdm(total=self._total, initial=self.position, **self._style)

    def advance(self, count: int) -> None:
        """A negative count takes back the work of a lost attempt."""
        self.position += count
        if self._bar is not None:
            self._bar.update(count)

    def annotate(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
