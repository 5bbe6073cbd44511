"""One output file, filled row by row, in any order, from any thread, then committed."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from hsdump.common.commit import storage_errors
from hsdump.store.containers import segments
from hsdump.store.formats.contents import Contents
from hsdump.store.writer.disk import PendingFile


class RowFile:
    """Opens on the first write. The caller must not commit or discard while a write is running."""

    def __init__(
        self, root: Path, name: str, contents: Callable[[], Contents], stamp: Callable[[], str]
    ) -> None:
        self._make_stamp = stamp
        self._root, self._name, self._make_contents = root, name, contents
        self._path = root / name  # for messages
        self._lock = threading.Lock()
        self._file: PendingFile | None = None
        self._checksums: dict[str, list[tuple[int, int, int]]] = defaultdict(list)

    def write(self, first_row: int, tensors: Mapping[str, np.ndarray]) -> None:
        """Store the same rows of each tensor, given as bytes [rows, bytes per row]."""
        with storage_errors(self._path):
            with self._lock:
                if self._file is None:
                    self._contents = self._make_contents()
                    self._file = PendingFile(self._root, self._name, self._contents.container.size)
            for name, rows in tensors.items():
                if (small := self._contents.small_tensors.get(name)) is not None:
                    small[first_row : first_row + len(rows)] = rows
                elif rows.size:
                    offset = self._contents.container.offsets[name] + first_row * rows.shape[1]
                    found = list(segments.checksums(self._contents.segments, first_row, rows))
                    self._file.write(offset, rows)
                    with self._lock:
                        self._checksums[name] += found

    def commit(self) -> int:
        """Add the small tensors and the checksums, commit the file, and return its size."""
        assert self._file is not None
        container = self._contents.container
        crcs, rest = dict.fromkeys(container.offsets, 0), []
        try:
            for name, found in self._checksums.items():
                _, values, sizes = zip(*sorted(found), strict=True)
                crcs[name] = segments.join(values, sizes)
            self._fill_segment_tables()
            for name, array in self._contents.small_tensors.items():
                crcs[name] = zlib_ng.crc32(data := array.tobytes())
                rest.append((container.offsets[name], data))
            with storage_errors(self._path):
                self._file.commit([*rest, *container.framing(crcs, self._make_stamp())])
        finally:
            self.discard()
        return container.size

    def _fill_segment_tables(self) -> None:
        offsets, small = self._contents.segments, self._contents.small_tensors
        for name in self._contents.container.offsets:
            if (table := small.get(segments.table_name(name))) is not None:
                found = self._checksums.get(name) or segments.checksums(offsets, 0, small[name])
                for row, crc, size in sorted(found):
                    at = offsets.searchsorted(row, "right") - 1
                    table[at] = zlib_ng.crc32_combine(int(table[at]), crc, size)

    def discard(self) -> None:
        file, self._file = self._file, None
        if file:
            file.discard()
