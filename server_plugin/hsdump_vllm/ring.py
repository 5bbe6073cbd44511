"""Moves states from the device to the writers: by a staging buffer and a side stream into a ring.

A load is the rows of one copy. It keeps its part of the ring until every write of it has ended.
"""

import bisect
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from hsdump.store.containers.container import PAGE, round_up
from hsdump.store.states.layout import Layout
from hsdump.store.writer.packing import PackedRows, host_buffer, pack, packed_bytes, rows_that_fit

WRITER_THREADS = 8
Write = Callable[[PackedRows | None], None]  # gets None if the copy failed; must not raise


class _Space:
    """Allocates page-aligned ranges of a buffer. `take` blocks until a large enough one is free."""

    def __init__(self, size: int) -> None:
        self._taken = [(0, 0), (size, size)]
        self._changed = threading.Condition()

    def take(self, size: int) -> tuple[int, int]:
        size = round_up(size, PAGE)
        with self._changed:
            while True:
                for (_, start), (limit, _) in itertools.pairwise(self._taken):
                    if limit - start >= size:
                        bisect.insort(self._taken, (start, start + size))
                        return start, start + size
                self._changed.wait()

    def give_back(self, stretch: tuple[int, int]) -> None:
        with self._changed:
            self._taken.remove(stretch)
            self._changed.notify()


class Ring:
    def __init__(self, device: torch.device, step_bytes: int, host_bytes: int) -> None:
        # At least two loads fit, so that one can be written while the next is copied.
        self._load_bytes = round_up(min(step_bytes + 2 * PAGE, host_bytes // 2 - PAGE), PAGE)
        size = min(host_bytes, 16 * self._load_bytes) // PAGE * PAGE
        self._host = host_buffer(size)
        self._space = _Space(size)
        self._waiter = ThreadPoolExecutor(1, "hsdump-copy")
        self._writers = ThreadPoolExecutor(WRITER_THREADS, "hsdump-write")
        self._stage: torch.Tensor | None = None
        self._copied: torch.cuda.Event | None = None
        if device.type == "cuda":
            # Pinned in place: torch's own pinned allocator rounds up to a power of two.
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), size, 0)
            )
            self._stage = torch.empty(self._load_bytes, dtype=torch.uint8, device=device)
            self._side = torch.cuda.Stream(device)

    @property
    def device_bytes(self) -> int:
        return 0 if self._stage is None else self._stage.nbytes

    def rows_per_load(self, layout: Layout) -> int:
        return rows_that_fit(layout, self._load_bytes)

    def send(
        self, layout: Layout, states: Mapping[str, torch.Tensor], writes: Sequence[Write]
    ) -> None:
        """Call each write once, on a writer thread, when the rows are on the host.

        Blocks while the ring is full: a slow disk slows the engine, and memory stays flat.
        """
        num_rows = len(states[layout.slots[0]])
        size = packed_bytes(layout, num_rows)
        stretch = self._space.take(size)
        host = self._host[stretch[0] : stretch[0] + size]
        rows = copied = None
        try:
            copied = self._copy(layout, states, host)
            rows = PackedRows(layout, num_rows, host.numpy())
        finally:
            self._waiter.submit(self._fan_out, copied, rows, writes, stretch)

    def _copy(
        self, layout: Layout, states: Mapping[str, torch.Tensor], host: torch.Tensor
    ) -> "torch.cuda.Event | None":
        if self._stage is None:
            pack(layout, states, host)
            return None
        main = torch.cuda.current_stream()
        if self._copied:
            main.wait_event(self._copied)
        # On the main stream: a CUDA graph overwrites its outputs in the next step.
        pack(layout, states, self._stage)
        self._side.wait_stream(main)
        self._copied = torch.cuda.Event(blocking=True)
        try:
            torch.cuda.set_stream(self._side)
            host.copy_(self._stage[: len(host)], non_blocking=True)
            self._copied.record(self._side)
        finally:
            torch.cuda.set_stream(main)
        return self._copied

    def _fan_out(
        self,
        copied: "torch.cuda.Event | None",
        rows: PackedRows | None,
        writes: Sequence[Write],
        stretch: tuple[int, int],
    ) -> None:
        try:
            if copied:
                copied.synchronize()
        except RuntimeError:
            rows = None
        done = itertools.count(1)

        def write_then_release(write: Write) -> None:
            try:
                write(rows)
            finally:
                if next(done) == len(writes):
                    self._space.give_back(stretch)

        for write in writes:
            self._writers.submit(write_then_release, write)
