"""What a run has committed so far."""

import sys

from hsdump.common.progress import Progress
from hsdump.common.terminal import format_bytes
from hsdump.store.writer.order import Order
from hsdump.store.writer.receipt import Receipt

LOG_FILE_INTERVAL_SECONDS = 30


class DumpProgress(Progress):
    """The bar counts tokens as they are computed, and the totals count them once committed."""

    TOTALS = "conversations", "tokens", "computed_tokens", "bytes"

    def __init__(self, total_tokens: int | None = None, *, quiet: bool = False) -> None:
        super().__init__(
            total_tokens,
            unit=" tokens",
            unit_scale=True,
            smoothing=0.05,
            mininterval=0.2 if sys.stderr.isatty() else LOG_FILE_INTERVAL_SECONDS,
            postfix="0 B/s",
            disable=quiet,
        )
        self.conversations = self.tokens = self.bytes = 0
        self.computed_tokens = 0  # fewer than `tokens` where prefixes were cached
        self.failed = 0
        self.seconds = 0.0  # from the first order to the last commit

    def committed(self, order: Order, receipt: Receipt) -> None:
        self.conversations += len(order.conversations)
        self.tokens += order.num_tokens
        self.computed_tokens += receipt.computed_tokens
        self.bytes += receipt.bytes
        self.seconds = self.elapsed
        self.annotate(f"{format_bytes(self.bytes / self.seconds)}/s")
