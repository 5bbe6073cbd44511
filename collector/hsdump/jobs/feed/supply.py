"""Filling the store: each new segment is a piece of work for the driver."""

import asyncio
import contextlib
import math
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.terminal import format_bytes, log
from hsdump.dataset.feed_protocol import FeedInfo
from hsdump.engines.base import Engine
from hsdump.engines.vllm.channel import new_key
from hsdump.jobs.activity import DumpProgress
from hsdump.jobs.driver import Driver
from hsdump.jobs.feed.origins import Origin
from hsdump.jobs.feed.request import Request
from hsdump.jobs.feed.store import Lease, Segment, Store
from hsdump.jobs.options import DriverOptions
from hsdump.jobs.work import Work
from hsdump.store.containers.container import PAGE
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats import FORMATS
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import MISSING_ROWS, Fault, Order


class NoStatesError(HsdumpError):
    """The engines cannot give the states of these tokens."""


class Supply:
    """It has `info` and `store` from when its first engine has passed the proofs."""

    def __init__(self, origin: Origin, memory: int, folder: Path) -> None:
        self.settings, self.progress = origin.settings, DumpProgress(quiet=True)
        self.is_ready, self.num_recomputed = False, 0
        self.origin, self._memory, self._folder = origin, memory, folder
        self._queue, self._salt = _Queue(), new_key() if origin.shares_prefixes else None
        self._loop, self._opening = asyncio.get_running_loop(), threading.Lock()

    async def run(self, engines: Sequence[Engine], options: DriverOptions) -> None:
        """Until a signal or the deadline. Raises once no engine is left."""
        self._driver = _EndlessDriver(engines, options, self.progress, self._accept)
        await self._driver.drive(self._queue)

    @contextlib.asynccontextmanager
    async def states(self, request: Request, extra: int = 0) -> AsyncIterator[Lease]:
        """`extra` is as for `Store.lease`, but is released here if the states never come."""
        while True:
            async with self.store.lease(request.conversation.keys, extra) as lease:
                try:
                    is_whole = await self._fill(lease, request)
                except BaseException:
                    self.store.release(extra)
                    raise
                if is_whole:
                    yield lease
                    return
                self.store.release(extra)

    async def _fill(self, lease: Lease, request: Request) -> bool:
        """False if a conversation with the same start has failed, maybe for its own end."""
        if new := lease.new:
            end = partial(self._end_from_thread, new)
            self._queue.append(_SegmentWork(new, request, self.settings, self._salt, end))
            self._driver.wake()
        for segment, _ in lease.pieces:
            await segment.ended.wait()
        if new and new.fault:
            raise NoStatesError(new.fault)
        return not any(segment.fault for segment, _ in lease.pieces)

    def _end_from_thread(self, segment: Segment, fault: str | None, was_recomputed: bool) -> None:
        self._loop.call_soon_threadsafe(self._end, segment, fault, was_recomputed)

    def _end(self, segment: Segment, fault: str | None, was_recomputed: bool) -> None:
        self.num_recomputed += was_recomputed
        self.store.end(segment, fault)

    def _accept(self, record: EngineRecord) -> EngineRecord:
        """On a thread, for each engine's start and restart."""
        remove_dead_temps(self._folder)
        with self._opening:
            if not self.is_ready:
                self._open(record)
        if conflict := self.info.engine.conflict(record, self._folder):
            lead = "an engine gives other states than the feed's first one did:"
            raise UsageError("\n".join([lead, *conflict.split("\n")[1:]]))
        return self.info.engine

    def _open(self, record: EngineRecord) -> None:
        settings, shares = self.settings, self.origin.shares_prefixes
        self.info = FeedInfo(
            settings=settings,
            engine=record,
            tokenizer=self.origin.tokenizer,
            images=self.origin.images,
            needs_pixels=self.origin.image_token is not None,
        )
        row_bytes = self.info.layout.row_bytes + FORMATS[settings.format].token_bytes
        file_bytes = 4 * PAGE + 8 * settings.hidden_size  # the header, the tables and the norm
        self.store = Store(self._folder, self._memory, row_bytes, file_bytes, shares=shares)
        self.is_ready = True
        log(f"The feed is ready, with {format_bytes(self._memory)} for states.")


class _EndlessDriver(Driver):
    max_failure_streak = math.inf  # each caller hears of its own, and none may end the feed

    @property
    def expects_more(self) -> bool:
        return self.is_open


class _Queue(deque[Work]):
    """An iterator that gives more after it has run dry."""

    def __iter__(self) -> Iterator[Work]:
        return self

    def __next__(self) -> Work:
        if not self:
            raise StopIteration
        return self.popleft()


class _SegmentWork(Work):
    def __init__(
        self,
        segment: Segment,
        request: Request,
        settings: DumpSettings,
        salt: str | None,
        end: Callable[[str | None, bool], object],
    ) -> None:
        super().__init__()
        self._segment, self._settings, self._salt, self._end = segment, settings, salt, end
        self._request = request
        self._fault: str | None = None
        self._was_recomputed = self._has_ended = False

    def work_around(self, fault: Fault) -> bool:
        """vLLM has cached tokens whose rows the store no longer has. A fresh salt hides them."""
        if fault.reason != MISSING_ROWS or not self._salt:
            return False
        self._salt, self._was_recomputed = None, True
        return True

    def next_order(self, engine: EngineRecord) -> Order | None:
        segment = self._segment
        if self._has_ended:  # the pool sends work again that ended just as its engine died
            return None
        if self._fault or segment.path.exists():
            self._has_ended = True
            self._end(self._fault, self._was_recomputed)
            return None
        order = Order(
            root=segment.path.parent,
            files=[segment.path.name],
            format=self._settings.format,
            norm=engine.norm,
            conversations=[self._request.conversation],
            gather_images=self._request.gather_images,
            first_token=segment.start,
            cache_salt=self._salt,
            **asdict(self._settings.spec),
        )
        segment.offsets = order.outputs()[0].contents().container.offsets
        return order

    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        self._fault = f"{fault.reason}: {fault.detail}"
