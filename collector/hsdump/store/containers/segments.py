"""Checksums of runs of rows, so that a reader can check the rows that it takes and no others.

A segment is a run of rows that each conversation of a file uses in full or not at all.
Long runs are split, so that a reader can also take a part of a conversation.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from zlib_ng import zlib_ng

from hsdump.store.states.windows import runs_of

OFFSETS = "segment_offsets"  # the table of each segment's first row, and last the number of rows
MAX_ROWS = 256  # in a segment; shards of 0.1 have no such limit
Run = tuple[int, int]  # a first row, and a number of rows


def table_name(tensor: str) -> str:
    """Name the table that has the CRC-32 of each of a tensor's segments."""
    return f"{tensor}_crc32"


def offsets_of(runs: Iterable[Run]) -> np.ndarray:
    edges = sorted({edge for row, count in runs for edge in (row, row + count)})
    starts = [row for pair in itertools.pairwise(edges) for row in range(*pair, MAX_ROWS)]
    return np.array([*starts, edges[-1]], np.int64)


def covering(offsets: np.ndarray, rows: np.ndarray) -> list[Run]:
    """Return the whole segments that hold these rows, in ascending order."""
    numbers = np.unique(offsets.searchsorted(rows, "right") - 1)
    bounds = ((offsets[first], offsets[first + count]) for first, count in runs_of(numbers))
    return [(int(low), int(high - low)) for low, high in bounds]


def checksums(
    offsets: np.ndarray, first_row: int, rows: np.ndarray
) -> Iterator[tuple[int, int, int]]:
    """Cut rows of bytes at the segments' edges. Yield each piece's first row, CRC-32 and size."""
    stop = first_row + len(rows)
    inner = offsets[offsets.searchsorted(first_row, "right") : offsets.searchsorted(stop)]
    for low, high in itertools.pairwise([first_row, *inner.tolist(), stop]):
        piece = rows[low - first_row : high - first_row]
        yield low, zlib_ng.crc32(piece.data), piece.size


def join(crcs: Iterable[int], sizes: Iterable[int]) -> int:
    """Combine the CRC-32s of consecutive pieces into that of the whole."""
    joined = 0
    for crc, size in zip(crcs, sizes, strict=True):
        joined = zlib_ng.crc32_combine(joined, int(crc), int(size))
    return joined


def first_bad_row(
    offsets: np.ndarray, crcs: np.ndarray, runs: Sequence[Run], rows: np.ndarray
) -> int | None:
    """Return the first row of a segment that fails its checksum, or None.

    `rows` holds the bytes of the runs, joined.
    """
    for first, count in runs:
        for row, crc, _ in checksums(offsets, first, rows[:count]):
            if crc != crcs[offsets.searchsorted(row, "right") - 1]:
                return row
        rows = rows[count:]
    return None
