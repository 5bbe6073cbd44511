"""A generating job's summary, its bar, and the line that its progress log gets every minute."""

import time
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from hsdump.jobs.activity import REGENERATE, StageProgress
from hsdump.jobs.generate.rows import RowAnswer


@dataclass
class GenerationSummary:
    """Input rows by status: done + skipped + invalid + failed + pending = rows."""

    rows: int = 0
    done: int = 0  # earlier runs included
    skipped: int = 0
    invalid: int = 0
    failed: int = 0
    pending: int = 0
    # The rest is about this run alone.
    submitted: int = 0
    finished: int = 0
    gen_tokens: int = 0
    t0: float = field(default_factory=time.time)  # when the servers were ready
    seconds: float = 0.0
    tok_per_s: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)  # each command's own

    def exit_status(self, *, strict: bool = False) -> int:
        unusable = self.rows > 0 and self.done == 0
        return int(bool(self.failed or self.pending or unusable or (strict and self.invalid)))


class ReplyProgress(StageProgress):
    """The bar counts input rows."""

    stage = REGENERATE
    TOTALS = "submitted", "finished", "tokens"
    submitted = finished = 0

    def __init__(self, total: int, initial: int, **style: Any) -> None:
        super().__init__(total, initial=initial, **style)
        self._lengths: Counter[int] = Counter()  # no more entries than the context has tokens
        self._answered: Counter[bool | None] = Counter()
        self._never_closed = 0

    def counters(self) -> tuple[int, int, int]:
        return self.tokens, 0, self.position

    def add(self, answer: RowAnswer) -> None:
        self.finished += 1
        for sample in answer.samples:
            self.tokens += sample.tokens
            self._lengths[sample.tokens] += 1
            self._answered[sample.answered] += 1
            self._never_closed += not sample.closed

    def line(self, in_flight: int, deadline: float | None) -> dict[str, Any]:
        parsed = self._answered[True] + self._answered[False]
        return {
            "time": time.strftime("%H:%M:%S"),
            "elapsed_min": round(self.elapsed / 60, 1),
            "submitted": self.submitted,
            "finished": self.finished,
            "in_flight": in_flight,
            "gen_tokens": self.tokens,
            "tok_per_s": round(self.tokens / self.elapsed),
            "chain_tokens_median": self._quantile(0.5),
            "chain_tokens_p90": self._quantile(0.9),
            "chain_tokens_max": max(self._lengths, default=0),
            "parse_rate": self._answered[True] / parsed if parsed else None,
            "looped": self._never_closed,
            "minutes_to_deadline": deadline and round((deadline - time.time()) / 60, 1),
        }

    def _quantile(self, share: float) -> float:
        if not self._lengths:
            return 0
        lengths = sorted(self._lengths)
        ends = list(accumulate(self._lengths[length] for length in lengths))
        rank, fraction = divmod(share * (ends[-1] - 1), 1)
        low, high = (lengths[bisect_right(ends, min(at, ends[-1] - 1))] for at in (rank, rank + 1))
        return round(low + (high - low) * fraction, 1)
