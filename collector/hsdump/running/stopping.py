"""Ctrl-C and pre-emption signals: the first asks to stop, a second does not wait."""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from hsdump.core.terminal import log

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


class Stop:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._give_up_at: float | None = None

    @property
    def requested(self) -> bool:
        return self._give_up_at is not None

    @property
    def overdue(self) -> bool:
        return self._give_up_at is not None and time.monotonic() >= self._give_up_at

    def request(self, number: int = signal.SIGINT) -> None:
        if not self.requested:
            self._give_up_at = time.monotonic() + self._grace
            log(f"Stopping. Units in flight get {self._grace:g} s; Ctrl-C stops at once.")
        elif number == signal.SIGINT:  # only Ctrl-C: schedulers repeat their signals routinely
            self._give_up_at = 0.0

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        loop = asyncio.get_running_loop()
        before = {
            number: signal.signal(number, lambda n, _: loop.call_soon_threadsafe(self.request, n))
            for number in SIGNALS
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
