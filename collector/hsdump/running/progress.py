"""What a run has done so far, and its progress bar."""

import sys
import time

from tqdm import tqdm

from hsdump.capture.order import Order
from hsdump.capture.receipt import Receipt

LOG_FILE_INTERVAL_SECONDS = 30


class Progress:
    def __init__(self, total_tokens: int | None, *, quiet: bool = False) -> None:
        self.conversations = self.tokens = self.bytes = 0  # committed by this run
        self.computed_tokens = 0  # fewer than `tokens` where prefixes were cached
        self.failed = 0
        self.position = 0  # the bar's: `tokens`, and those computed for units still in flight
        self.stopped = False  # by a signal
        self.seconds = 0.0  # from the first order to the last commit, so without start-up
        self._total_tokens, self._quiet = total_tokens, quiet
        self._started = 0.0
        self._bar: tqdm | None = None

    @property
    def started(self) -> bool:
        return self._bar is not None

    def start(self) -> None:
        if self._bar is None:
            self._started = time.monotonic()
            self._bar = tqdm(
                total=self._total_tokens,
                unit=" tokens",
                unit_scale=True,
                smoothing=0.05,
                mininterval=0.2 if sys.stderr.isatty() else LOG_FILE_INTERVAL_SECONDS,
                postfix="0.00 GB/s",
                disable=self._quiet,
            )

    def advance(self, tokens: int) -> None:
        """Move the bar: forward as tokens are computed, and back when an attempt is lost."""
        self.position += tokens
        if self._bar is not None:
            self._bar.update(tokens)

    def committed(self, order: Order, receipt: Receipt) -> None:
        self.conversations += len(order.conversations)
        self.tokens += order.num_tokens
        self.computed_tokens += receipt.computed_tokens
        self.bytes += receipt.bytes
        self.seconds = time.monotonic() - self._started
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self.bytes / self.seconds / 1e9:.2f} GB/s", refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
