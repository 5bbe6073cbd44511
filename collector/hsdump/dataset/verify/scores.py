"""Measuring how well a stored state matches each of the model's states that it could be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

EARLY, LATE = "early", "late"  # the expected state, but of the next or of the previous token
_BAD_COSINE = 0.9


@dataclass(frozen=True)
class Fit:
    cosine: float
    scale: float  # the stored magnitude over the candidate's
    distance: float  # 0 to 1; unlike a cosine, it sees a norm that only rescales the state


@dataclass(frozen=True)
class Score:
    """How one slot fits each candidate, in one conversation or pooled over several."""

    fits: dict[str, Fit]  # by candidate
    num_tokens: int
    first_bad_token: int | None = None  # the first that is nothing like the expected state


def score(
    stored: torch.Tensor,
    expected: str,
    candidates: Mapping[str, torch.Tensor],
    position_ids: np.ndarray | None = None,
) -> Score:
    truth = candidates[expected]
    stored = stored.to(truth.device, torch.float32)
    pairs = {name: (stored, state) for name, state in candidates.items()}
    if len(stored) > 1:
        pairs |= {EARLY: (stored[:-1], truth[1:]), LATE: (stored[1:], truth[:-1])}
    measured = {
        name: _measure(ours, theirs.to(ours))
        for name, (ours, theirs) in pairs.items()
        if ours.shape == theirs.shape
    }
    fits = {
        name: Fit(float(cosine.double().mean()), float(scale.median()), float(distance.mean()))
        for name, (cosine, scale, distance) in measured.items()
    }
    bad = (measured[expected][0] < _BAD_COSINE).nonzero().flatten().tolist()
    if position_ids is not None:
        bad = position_ids[bad].tolist()
    return Score(fits, len(stored), bad[0] if bad else None)


def pool(scores: Sequence[Score]) -> Score:
    """Average scores, weighted by their numbers of tokens."""
    weights = [one.num_tokens for one in scores]
    fits = {}
    for name in scores[0].fits:
        if all(name in one.fits for one in scores):
            rows = [(f.cosine, f.scale, f.distance) for f in (one.fits[name] for one in scores)]
            fits[name] = Fit(*np.average(rows, axis=0, weights=weights).tolist())
    return Score(fits, sum(weights))


def _measure(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Give each token's cosine, scale and distance. A NaN fits worst, and two zeros fit best."""
    a, b, gap = (torch.linalg.vector_norm(x, dim=-1) for x in (ours, theirs, ours - theirs))
    same = gap == 0
    cosine = ((ours * theirs).sum(-1) / (a * b)).nan_to_num(0, 0, 0)
    scale, distance = (a / b).nan_to_num(0, 0), (gap / (a + b)).nan_to_num(1, 1)
    return cosine.masked_fill(same, 1), scale.masked_fill(same, 1), distance.masked_fill(same, 0)
