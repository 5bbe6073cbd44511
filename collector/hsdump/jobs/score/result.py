"""What `score` measured, with intervals over conversations."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hsdump.jobs.score.asking import ServedReply
from hsdump.training.rounds.proof import RoundProof

RESAMPLES = 2000
FIRST_CONTEXT = 128  # tokens; each later range ends at twice the one before
Interval = tuple[float, float] | None  # 95%; None for a single conversation


@dataclass(frozen=True)
class PositionShare:
    """The share of rounds that accept the draft at one position, and so all before it."""

    accepted: float
    interval: Interval


@dataclass(frozen=True)
class Acceptance:
    conversations: int
    rounds: int
    served_length: float  # tokens a round: the accepted drafts, and the target's own token
    interval: Interval
    by_position: list[PositionShare]


@dataclass(frozen=True)
class Throughput:
    """Tokens a second."""

    with_drafter: float
    without_drafter: float


@dataclass(frozen=True)
class CacheTokens:
    """How many tokens the server's KV cache holds."""

    with_drafter: int | None
    without_drafter: int | None


@dataclass(frozen=True)
class ScoreResult(Acceptance):
    """What `score` found. What it did not measure is None."""

    drafter: str
    model: str
    speculative_config: dict[str, Any] | None  # of the server that hsdump started
    by_source: dict[str, Acceptance]
    by_context: dict[str, Acceptance]  # by the tokens before a round, such as "128-255"
    left_out: dict[str, int]  # prompts, by reason
    proof: RoundProof
    expected_length: float | None  # `served_length`, plus what the proof's rounds fell short by
    rounds_that_differ: int | None  # of `proof.rounds`
    speedup: dict[int, float] | None  # by the number of requests at a time
    tokens_per_second: dict[int, Throughput] | None
    kv_cache_tokens: CacheTokens

    @property
    def exit_status(self) -> int:
        return int(self.proof.status in ("failed", "error"))


def acceptance(replies: Sequence[ServedReply], context: range | None = None) -> Acceptance:
    """Sum up the rounds, or those with so many tokens before them. There must be some."""
    positions = np.arange(max(reply.num_drafts for reply in replies) + 1)
    sums: dict[int, Any] = defaultdict(int)
    for reply in replies:
        accepted = reply.accepted
        if context:
            accepted = accepted[(reply.anchors >= context.start) & (reply.anchors < context.stop)]
        if len(accepted):  # entry k counts the rounds that accept at least k drafts
            sums[reply.question.number] += (accepted[:, None] >= positions).sum(0)
    counts = np.array(list(sums.values()))
    # The rounds of one conversation are not independent, so whole conversations are resampled.
    chance = np.random.default_rng(0)
    draws = (chance.integers(len(counts), size=len(counts)) for _ in range(RESAMPLES))
    totals = np.array([counts.sum(0), *(counts[drawn].sum(0) for drawn in draws)])
    shares = totals / totals[:, :1]

    def estimate(values: np.ndarray) -> tuple[float, Interval]:
        low, high = np.percentile(values[1:], [2.5, 97.5]).tolist()
        return float(values[0]), (low, high) if len(counts) > 1 else None

    by_position = [PositionShare(*estimate(column)) for column in shares.T[1:]]
    return Acceptance(len(counts), int(totals[0, 0]), *estimate(shares.sum(1)), by_position)


def by_source(replies: Sequence[ServedReply]) -> dict[str, Acceptance]:
    groups = defaultdict(list)
    for reply in replies:
        if len(reply.accepted):
            groups[reply.question.source].append(reply)
    return {source: acceptance(groups[source]) for source in sorted(groups)}


def by_context(replies: Sequence[ServedReply]) -> dict[str, Acceptance]:
    anchors = np.concatenate([reply.anchors for reply in replies])
    found, context = {}, range(FIRST_CONTEXT)
    while context.start <= anchors.max():
        if ((anchors >= context.start) & (anchors < context.stop)).any():
            found[f"{context.start}-{context.stop - 1}"] = acceptance(replies, context)
        context = range(context.stop, 2 * context.stop)
    return found
