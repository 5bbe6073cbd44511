"""Random choices that depend on a seed and on the conversations' tokens, not on their order."""

import numpy as np
import xxhash


def sample(token_hashes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Mark `count` conversations at random. A larger count keeps all that a smaller one chose."""
    order = np.argsort(token_hashes, kind="stable")
    ordered = token_hashes[order]
    # Duplicates are numbered, or all the copies of a row would be drawn together.
    copy = (np.arange(len(order)) - np.searchsorted(ordered, ordered)).astype(np.uint64)
    ranks = _random_ranks(ordered + copy, f"sample {seed}")
    chosen = np.zeros(len(order), bool)
    chosen[order[np.argpartition(ranks, count - 1)[:count]]] = True
    return chosen


def hold_out(token_hashes: np.ndarray, groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Mark whole groups, with about `share` of the conversations. Needs at least two groups."""
    sizes = np.bincount(groups)
    keys = np.full(len(sizes), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(keys, groups, token_hashes)
    wanted, present = share * len(groups), np.flatnonzero(sizes)
    # A group that is larger than the whole share would crowd out all others.
    fitting = present[sizes[present] <= max(wanted, sizes[present].min())]
    drawn = fitting[np.argsort(_random_ranks(keys[fitting], f"holdout {seed}"))][: len(present) - 1]
    count = np.abs(sizes[drawn].cumsum() - wanted).argmin() + 1
    return np.isin(groups, drawn[:count])


def scramble(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer. NumPy's generators may change between releases."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))


def _random_ranks(keys: np.ndarray, purpose: str) -> np.ndarray:
    return scramble(keys ^ np.uint64(xxhash.xxh3_64_intdigest(purpose.encode())))
