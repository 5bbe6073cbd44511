"""Which tokens of a conversation a drafter with a sliding window reads."""

from collections.abc import Iterable

import numpy as np

# EAGLE-3 drafts a token from up to a few steps before it, and its window reaches back from there.
# The margin is part of the dump format.
MARGIN = 8


def kept_positions(loss_mask: np.ndarray, window: int | None) -> np.ndarray:
    """Return the trained positions and the `window + MARGIN` before each. None keeps them all."""
    positions = np.arange(len(loss_mask))
    if window is None:
        return positions
    trained = np.flatnonzero(loss_mask)
    up_to_last = positions[: trained[-1] + 1] if len(trained) else positions[:0]
    next_trained = trained[trained.searchsorted(up_to_last)]
    return up_to_last[next_trained - up_to_last <= window + MARGIN]


def smallest_window(windows: Iterable[int | None]) -> int | None:
    """Return the window that all of these cover. None stands for whole conversations."""
    return min((window for window in windows if window is not None), default=None)


def runs_of(positions: np.ndarray) -> list[tuple[int, int]]:
    """Return each run of consecutive numbers as its first number and its length."""
    if not len(positions):
        return []
    starts = np.append(0, np.flatnonzero(np.diff(positions) != 1) + 1)
    counts = np.diff(starts, append=len(positions))
    return list(zip(positions[starts].tolist(), counts.tolist(), strict=True))


def positions_of(runs: Iterable[tuple[int, int]]) -> np.ndarray:
    """Undo `runs_of`."""
    return np.concatenate([np.arange(0), *(np.arange(first, first + n) for first, n in runs)])
