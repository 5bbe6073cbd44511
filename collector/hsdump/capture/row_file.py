"""One output file, filled row by row, in any order, from any thread, then committed."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from zlib_ng import zlib_ng

from hsdump.capture.sinks.base import PendingFile, Sink
from hsdump.files.commit import storage_errors
from hsdump.formats.contents import Contents


class RowFile:
    """Opens on the first write. The caller must not commit or discard while a write is running."""

    def __init__(
        self, sink: Sink, name: str, contents: Callable[[], Contents], stamp: Callable[[], str]
    ) -> None:
        self._make_stamp = stamp
        self._sink, self._name, self._make_contents = sink, name, contents
        self._path = sink.root / name  # for messages
        self._lock = threading.Lock()
        self._file: PendingFile | None = None
        self._extents: dict[str, list[tuple[int, int, int]]] = defaultdict(list)

    def write(self, first_row: int, tensors: Mapping[str, np.ndarray]) -> None:
        """Store the same rows of each tensor, given as bytes [rows, bytes per row]."""
        with storage_errors(self._path):
            with self._lock:
                if self._file is None:
                    self._contents = self._make_contents()
                    self._file = self._sink.create(self._name, self._contents.container.size)
            for name, rows in tensors.items():
                if (small := self._contents.small_tensors.get(name)) is not None:
                    small[first_row : first_row + len(rows)] = rows
                elif rows.size:
                    offset = self._contents.container.offsets[name] + first_row * rows.shape[1]
                    crc = zlib_ng.crc32(rows.data)
                    self._file.write(offset, rows)
                    with self._lock:
                        self._extents[name].append((offset, rows.size, crc))

    def commit(self) -> int:
        """Add the small tensors and the checksums, commit the file, and return its size."""
        assert self._file is not None
        container = self._contents.container
        crcs, rest = dict.fromkeys(container.offsets, 0), []
        try:
            for name, extents in self._extents.items():
                for _, size, crc in sorted(extents):
                    crcs[name] = zlib_ng.crc32_combine(crcs[name], crc, size)
            for name, array in self._contents.small_tensors.items():
                crcs[name] = zlib_ng.crc32(data := array.tobytes())
                rest.append((container.offsets[name], data))
            with storage_errors(self._path):
                self._file.commit([*rest, *container.framing(crcs, self._make_stamp())])
        finally:
            self.discard()
        return container.size

    def discard(self) -> None:
        file, self._file = self._file, None
        if file:
            file.discard()
