"""A random sample that depends on a seed and on the conversations' tokens, not on their order."""

import numpy as np

from hsdump.store.dump.groups import random_ranks


def sample(token_hashes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Mark `count` conversations at random. A larger count keeps all that a smaller one chose."""
    order = np.argsort(token_hashes, kind="stable")
    ordered = token_hashes[order]
    # Duplicates are numbered, or all the copies of a row would be drawn together.
    copy = (np.arange(len(order)) - np.searchsorted(ordered, ordered)).astype(np.uint64)
    ranks = random_ranks(ordered + copy, f"sample {seed}")
    chosen = np.zeros(len(order), bool)
    chosen[order[np.argpartition(ranks, count - 1)[:count]]] = True
    return chosen
