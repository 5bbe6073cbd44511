"""The one writer behind the plugin, the embedded engine and exports."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from hsdump.common.errors import HsdumpError
from hsdump.store.states.conversation import Ranges, slice_ranges
from hsdump.store.writer.disk import sync_names
from hsdump.store.writer.order import Order
from hsdump.store.writer.packing import PackedRows, pack_on_host
from hsdump.store.writer.receipt import MISSING_ROWS, Fault, Receipt
from hsdump.store.writer.row_file import RowFile


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of a conversation that go to consecutive rows of a file."""

    position: int  # of the conversation in the order
    first_token: int
    first_row: int
    count: int


class _Target:
    def __init__(self, file: RowFile, num_rows: int) -> None:
        self.file = file
        self.claimed = np.zeros(num_rows, bool)
        self.unwritten = num_rows
        self.is_lost = False


class UnitWriter:
    """Writes an order's rows as they come, and commits each file once it is whole.

    One thread calls `claim`, and last `close`; any thread then calls `write`, once for every piece
    claimed. `receipt` is set when all is committed, or when the writer is closed and idle. Every
    fault goes into the receipt: nothing is raised.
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
        """The pieces of these tokens that no earlier call took, of at most `most` rows each."""
        pieces = []
        target, ranges = self._places[position]
        claimed, token = target.claimed, max(first_token, self.order.first_token)
        start = first_token - self.order.first_token
        for row, length in slice_ranges(ranges, start, start + count):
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
        """Store a piece whose first token is row `start` of `rows`; None gives the piece up."""
        target = self._places[piece.position][0]
        if rows is None:
            target.is_lost = True
        elif not self._result.error:
            self._guarded(partial(self._store, piece, rows, start))
        with self._lock:
            target.unwritten -= piece.count
            whole = not (target.unwritten or target.is_lost or self._result.error)
        if whole and self._committer:
            self._committer.submit(self._commit, target)
        elif whole:
            self._commit(target)
        else:
            self._release()

    def add(self, position: int, states: Mapping[str, torch.Tensor]) -> None:
        """Claim and write a whole conversation, given each slot's states [T, H]."""
        for piece in self.claim(position, 0, len(self.order.conversations[position])):
            tokens = slice(piece.first_token, piece.first_token + piece.count)
            rows = None
            try:
                layout = self.order.layout
                rows = pack_on_host(layout, {slot: states[slot][tokens] for slot in layout.slots})
            finally:
                self.write(piece, rows)

    def refuse(self, position: int, fault: Fault) -> None:
        """This conversation's rows will not come."""
        self._result.faults.setdefault(position, fault)

    def close(self, error: Fault | None = None) -> None:
        """No more rows will come. Files that are not whole by then are discarded."""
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
            target.is_lost = True
            offset, fault = found
            for position in self._sharers(piece.position, piece.first_token + offset):
                self._result.faults.setdefault(position, fault)
        elif not target.is_lost:
            target.file.write(piece.first_row, rows.tensors(start, stop))

    def _sharers(self, position: int, token: int) -> range:
        """The conversations that use this token's row. Only neighbours share rows."""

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
            known = isinstance(error, HsdumpError)
            fault = Fault(
                reason="storage" if known else "internal",
                detail=str(error) if known else repr(error),
            )
            with self._lock:
                self._result.error = self._result.error or fault
                self._closed = True

    def _release(self) -> None:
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
