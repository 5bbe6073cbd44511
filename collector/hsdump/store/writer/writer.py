"""Writing an order's rows into its files. The plugin, Transformers, export and feed all use it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from zlib_ng import zlib_ng

from hsdump.common.commit import storage_errors
from hsdump.common.errors import HsdumpError, OutageError
from hsdump.store.containers import segments
from hsdump.store.formats.contents import Contents
from hsdump.store.states.conversation import Ranges, slice_ranges
from hsdump.store.states.windows import runs_of
from hsdump.store.writer.disk import PendingFile, sync_names
from hsdump.store.writer.order import MISSING_ROWS, OUTAGE, STORAGE, Fault, Order, Receipt
from hsdump.store.writer.packing import PackedRows, pack_on_host


class RowFile:
    """One output file, which opens on the first write.

    The caller must not commit or discard it while a write is running.
    """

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
        """Write the same rows of each tensor, given as bytes [rows, bytes per row]."""
        with storage_errors(self._path):
            with self._lock:
                if self._file is None:
                    self._contents = self._make_contents()
                    self._file = PendingFile(self._root, self._name, self._contents.container.size)
            for name, rows in tensors.items():
                small = self._contents.small_tensors.get(name)
                if small is not None:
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
                data = array.tobytes()
                crcs[name] = zlib_ng.crc32(data)
                rest.append((container.offsets[name], data))
            with storage_errors(self._path):
                self._file.commit([*rest, *container.framing(crcs, self._make_stamp())])
        finally:
            self.discard()
        return container.size

    def _fill_segment_tables(self) -> None:
        offsets, small = self._contents.segments, self._contents.small_tensors
        for name in self._contents.container.offsets:
            table = small.get(segments.table_name(name))
            if table is not None:
                found = self._checksums.get(name) or segments.checksums(offsets, 0, small[name])
                for row, crc, size in sorted(found):
                    at = offsets.searchsorted(row, "right") - 1
                    table[at] = zlib_ng.crc32_combine(int(table[at]), crc, size)

    def discard(self) -> None:
        file, self._file = self._file, None
        if file:
            file.discard()


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of a conversation that go to consecutive rows of a file."""

    position: int  # of the conversation in the order
    first_token: int
    first_row: int
    count: int


class _Target:
    """The progress of one file: which rows are claimed, and how many are not written yet."""

    def __init__(self, file: RowFile, num_rows: int) -> None:
        self.file = file
        self.claimed = np.zeros(num_rows, bool)
        self.unwritten = num_rows
        self.is_abandoned = False


class UnitWriter:
    """Writes an order's rows as they come, and commits each file once it is complete.

    One thread calls `claim`, and finally `close`. Any thread calls `write`, once for each claimed
    piece. `receipt` is set when all files are committed, or when the writer is closed and idle.
    Nothing is raised: every fault goes into the receipt.
    """

    def __init__(self, order: Order, committer: Executor | None = None) -> None:
        self.order = order
        self.receipt: Future[Receipt] = Future()
        self._committer = committer
        self._lock = threading.Lock()
        self._result = Receipt()
        self._busy = 0  # pieces and commits under way
        self._closed = self._finished = False
        self._targets: list[_Target] = []
        self._places: list[tuple[_Target, Ranges]] = []  # by position
        for name, output in zip(order.files, order.outputs(), strict=True):
            positions = slice(len(self._places), len(self._places) + len(output.ranges))
            file = RowFile(order.root, name, output.contents, partial(order.stamp, positions))
            target = _Target(file, output.num_rows)
            self._targets.append(target)
            self._places += [(target, ranges) for ranges in output.ranges]
        self._uncommitted = len(self._targets)

    def claim(self, position: int, first_token: int, count: int, most: int = 2**62) -> list[Piece]:
        """Reserve the rows of these tokens that no earlier call took, in pieces of `most`."""
        pieces = []
        target, ranges = self._places[position]
        claimed, token = target.claimed, max(first_token, self.order.first_token)
        start = first_token - self.order.first_token
        for row, length in slice_ranges(ranges, start, start + count):
            if row < 0:  # outside every window
                token += length
                continue
            free = ~claimed[row : row + length]
            claimed[row : row + length] = True
            edges = np.flatnonzero(np.diff(free, prepend=False, append=False))
            for low, high in edges.reshape(-1, 2).tolist():
                for at in range(low, high, most):
                    pieces.append(Piece(position, token + at, row + at, min(most, high - at)))
            token += length
        with self._lock:
            if self._closed:
                return []
            self._busy += len(pieces)
            self._result.computed_tokens += count
        return pieces

    def write(self, piece: Piece, rows: PackedRows | None, start: int = 0) -> None:
        """Write a piece that begins at row `start` of `rows`. None abandons its file."""
        target = self._places[piece.position][0]
        if rows is None:
            target.is_abandoned = True
        elif not self._result.error:
            self._guarded(partial(self._store, piece, rows, start))
        with self._lock:
            target.unwritten -= piece.count
            is_complete = not (target.unwritten or target.is_abandoned or self._result.error)
        if is_complete and self._committer:
            self._committer.submit(self._commit, target)
        elif is_complete:
            self._commit(target)
        else:
            self._release()

    def add(
        self,
        position: int,
        states: Mapping[str, torch.Tensor],
        position_ids: np.ndarray | None = None,
    ) -> None:
        """Claim and write each slot's states [T, H] of a conversation, or of some of its tokens."""
        if position_ids is None:
            position_ids = np.arange(len(self.order.conversations[position]))
        for first_token, count in runs_of(position_ids):
            for piece in self.claim(position, first_token, count):
                start, rows = int(position_ids.searchsorted(piece.first_token)), None
                try:
                    layout, own = self.order.layout, slice(start, start + piece.count)
                    rows = pack_on_host(layout, {slot: states[slot][own] for slot in layout.slots})
                finally:
                    self.write(piece, rows)

    def refuse(self, position: int, fault: Fault) -> None:
        """Record that a conversation has failed, so that its rows will not come."""
        self._result.faults.setdefault(position, fault)

    def close(self, error: Fault | None = None) -> None:
        """Say that no more rows will come. Files that stay incomplete are discarded."""
        with self._lock:
            if self._finished:
                return
            self._result.error = self._result.error or error
            self._closed = True
            self._busy += 1
        self._release()

    def _store(self, piece: Piece, rows: PackedRows, start: int) -> None:
        target, stop = self._places[piece.position][0], start + piece.count
        if found := rows.fault(start, stop, piece.first_token):
            # The other rows are still checked, so that one attempt finds every bad conversation.
            target.is_abandoned = True
            offset, fault = found
            for position in self._sharers(piece.position, piece.first_token + offset):
                self._result.faults.setdefault(position, fault)
        elif not target.is_abandoned:
            target.file.write(piece.first_row, rows.tensors(start, stop))

    def _sharers(self, position: int, token: int) -> range:
        """Find the conversations that share this token's row. They are always adjacent."""

        def place(at: int) -> tuple[_Target, Ranges]:
            target, ranges = self._places[at]
            return target, slice_ranges(ranges, token, token + 1)

        low, high, own = position, position + 1, place(position)
        while low and place(low - 1) == own:
            low -= 1
        while high < len(self._places) and place(high) == own:
            high += 1
        return range(low, high)

    def _commit(self, target: _Target) -> None:
        def commit_file() -> None:
            size = target.file.commit()
            with self._lock:
                self._result.bytes += size
                self._uncommitted -= 1

        self._guarded(commit_file)
        self._release()

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # whatever it is, it must fail this order and not the engine
            if isinstance(error, OutageError):
                fault = Fault(reason=OUTAGE, detail=error.fault)
            elif isinstance(error, HsdumpError):
                fault = Fault(reason=STORAGE, detail=str(error))
            else:
                fault = Fault(reason="internal", detail=repr(error))
            with self._lock:
                self._result.error = self._result.error or fault
                self._closed = True

    def _release(self) -> None:
        """End one piece of work, and finish the order if it was the last."""
        with self._lock:
            self._busy -= 1
            if self._busy or self._finished or (self._uncommitted and not self._closed):
                return
            self._finished = self._closed = True
        if self._committer:
            self._committer.submit(self._finish)
        else:
            self._finish()

    def _finish(self) -> None:
        for target in self._targets:
            target.file.discard()
        if self._uncommitted < len(self._targets):
            self._guarded(partial(sync_names, self.order.root, self.order.files))
        result = self._result
        if self._uncommitted and not (result.error or result.faults):
            detail = "the engine skipped tokens, as it does when a request lacks a fresh cache_salt"
            result.error = Fault(reason=MISSING_ROWS, detail=detail)
        self.receipt.set_result(result)
