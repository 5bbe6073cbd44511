"""Random choices that depend on a seed and on the conversations' tokens, not on their places."""

import numpy as np
import xxhash


def sample(token_hashes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A mask. A larger count adds to a smaller one."""
    order = np.argsort(token_hashes, kind="stable")
    ordered = token_hashes[order]
    # Twins are numbered, or all the copies of a common row would be drawn together.
    copy = (np.arange(len(order)) - np.searchsorted(ordered, ordered)).astype(np.uint64)
    lots = _lots(ordered + copy, f"sample {seed}")
    chosen = np.zeros(len(order), bool)
    chosen[order[np.argpartition(lots, count - 1)[:count]]] = True
    return chosen


def hold_out(token_hashes: np.ndarray, groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of whole groups, near that share of the conversations. Needs two groups or more."""
    sizes = np.bincount(groups)
    keys = np.full(len(sizes), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(keys, groups, token_hashes)
    wanted, present = share * len(groups), np.flatnonzero(sizes)
    # A group that is larger than the whole share would crowd out all others.
    fitting = present[sizes[present] <= max(wanted, sizes[present].min())]
    drawn = fitting[np.argsort(_lots(keys[fitting], f"holdout {seed}"))][: len(present) - 1]
    count = np.abs(sizes[drawn].cumsum() - wanted).argmin() + 1
    return np.isin(groups, drawn[:count])


def scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer. NumPy's generators may change their streams between releases."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))


def _lots(keys: np.ndarray, purpose: str) -> np.ndarray:
    return scramble(keys ^ np.uint64(xxhash.xxh3_64_intdigest(purpose.encode())))
