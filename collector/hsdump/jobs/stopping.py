"""Stopping on Ctrl-C and on pre-emption signals."""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from hsdump.common.terminal import log

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


class Stop:
    """A request to stop, which is overdue after `grace` seconds or at a second Ctrl-C."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._give_up_at: float | None = None

    @property
    def requested(self) -> bool:
        return self._give_up_at is not None

    @property
    def overdue(self) -> bool:
        return self._give_up_at is not None and time.monotonic() >= self._give_up_at

    def request(self, number: int = signal.SIGINT, *, quiet: bool = False) -> None:
        if not self.requested:
            self._give_up_at = time.monotonic() + self._grace
            if not quiet:
                log(f"Stopping. Units in flight get {self._grace:g} s; Ctrl-C stops at once.")
        elif number == signal.SIGINT:  # only Ctrl-C: schedulers repeat their signals routinely
            self._give_up_at = 0.0

    def on_signals(self) -> contextlib.AbstractContextManager[None]:
        loop = asyncio.get_running_loop()
        return handling_signals(lambda number, _: loop.call_soon_threadsafe(self.request, number))


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Send SIGNALS to `handler`. Outside the main thread Python forbids that, so nothing is set."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in SIGNALS if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
