"""Filling the feed's cache: each new segment becomes a piece of work for the driver."""

import asyncio
import contextlib
import math
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hsdump.common.commit import remove_dead_temps
from hsdump.common.errors import HsdumpError, OutageError, UsageError
from hsdump.common.tasks import run_all
from hsdump.common.terminal import format_bytes, log
from hsdump.dataset.feed_protocol import FeedInfo
from hsdump.engines.base import PROBE_TOKENS, Engine
from hsdump.engines.vllm.channel import new_key
from hsdump.jobs.activity import DumpProgress
from hsdump.jobs.driver import Driver
from hsdump.jobs.feed.backends import Backend
from hsdump.jobs.feed.cache import Lease, Segment, StateCache
from hsdump.jobs.feed.request import Request
from hsdump.jobs.options import DriverOptions
from hsdump.jobs.pool import ServerState, WorkItem, WorkQueue
from hsdump.jobs.work import Work
from hsdump.store.containers.container import PAGE
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats import FORMATS
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import MISSING_ROWS, OUTAGE, Fault, Order

WATCH_SECONDS = 2
STARTING = "its engines are starting"


class NoStatesError(HsdumpError):
    """The engines cannot give the states of these tokens."""


class Producer:
    """Gives callers their states, and has the engines compute what the cache lacks.

    `info` and `cache` exist once `is_ready`, when the first engine has passed its start-up checks.
    """

    def __init__(self, backend: Backend, memory: int, folder: Path) -> None:
        self.backend, self.settings = backend, backend.settings
        self.progress = DumpProgress(quiet=True)
        self.is_ready = False
        self._became_ready = asyncio.Event()
        self.num_recomputed = 0
        self._memory, self._folder = memory, folder
        self._queue = WorkQueue[Work]()
        self._salt = new_key() if backend.shares_prefixes else None  # for vLLM's prefix cache
        self._loop = asyncio.get_running_loop()
        self._setup_lock = threading.Lock()

    async def run(self, engines: Sequence[Engine], options: DriverOptions, timeout: float) -> None:
        """Drive the engines until a signal or the deadline. Raise once no engine is left."""
        self._driver = _EndlessDriver(engines, options, timeout, self.progress, self._accept)
        await self._driver.drive(self._queue)

    async def wait_until_ready(self) -> None:
        await self._became_ready.wait()

    async def why_unavailable(self) -> str | None:
        """Say why a new conversation would not be computed now, or return None if it would."""
        if not self.is_ready:
            return STARTING
        if not self._driver.is_open:
            return "it is stopping"
        if not self._driver.engines_up or not await self._has_live_server():
            return "its engines are restarting"
        return None

    async def revive_idle_engines(self) -> None:
        """Restart servers that died with no work in flight. The driver notices only by sending."""
        await self.wait_until_ready()
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if self._driver.engines_up and not await self._has_live_server():
                uncached = np.random.default_rng().choice(np.array(PROBE_TOKENS, np.int32), 8)
                with contextlib.suppress(NoStatesError):
                    async with self.states(Request.of(uncached[: self.settings.max_seq_len])):
                        pass

    async def _has_live_server(self) -> bool:
        servers = self.backend.servers
        return not servers or any(await run_all(server.client.healthy() for server in servers))

    @contextlib.asynccontextmanager
    async def states(self, request: Request, extra_bytes: int = 0) -> AsyncIterator[Lease]:
        """Yield a lease whose rows are all written. Only then must `extra_bytes` be released."""
        while True:
            async with self.cache.lease(request.conversation.keys, extra_bytes) as lease:
                try:
                    has_rows = await self._wait_for_rows(lease, request)
                except BaseException:
                    self.cache.release(extra_bytes)
                    raise
                if has_rows:
                    yield lease
                    return
                self.cache.release(extra_bytes)

    async def _wait_for_rows(self, lease: Lease, request: Request) -> bool:
        """Return False if a shared prefix failed. Retry then: its fault may lie past the prefix."""
        new = lease.new
        if new:
            finish = partial(self._finish_from_thread, new)
            self._queue.append(_SegmentWork(new, request, self.settings, self._salt, finish))
            self._driver.wake()
        for segment, _ in lease.pieces:
            await segment.done.wait()
        if new and new.fault:
            raise NoStatesError(new.fault)
        return not any(segment.fault for segment, _ in lease.pieces)

    def _finish_from_thread(
        self, segment: Segment, fault: str | None, was_recomputed: bool
    ) -> None:
        self._loop.call_soon_threadsafe(self._finish, segment, fault, was_recomputed)

    def _finish(self, segment: Segment, fault: str | None, was_recomputed: bool) -> None:
        self.num_recomputed += was_recomputed
        self.cache.finish(segment, fault)

    def _accept(self, record: EngineRecord) -> EngineRecord:
        """Check an engine against the first one. Runs in a thread, at each start and restart."""
        remove_dead_temps(self._folder)
        with self._setup_lock:
            if not self.is_ready:
                self._set_up(record)
        if conflict := self.info.engine.conflict(record, self._folder):
            lead = "an engine gives other states than the feed's first one did:"
            raise UsageError("\n".join([lead, *conflict.split("\n")[1:]]))
        return self.info.engine

    def _set_up(self, record: EngineRecord) -> None:
        settings, shares = self.settings, self.backend.shares_prefixes
        self.info = FeedInfo(
            settings=settings,
            engine=record,
            tokenizer=self.backend.tokenizer,
            images=self.backend.images,
            needs_pixels=self.backend.image_token is not None,
        )
        row_bytes = self.info.layout.row_bytes + FORMATS[settings.format].token_bytes
        file_bytes = 4 * PAGE + 8 * settings.hidden_size  # the header, the tables and the norm
        self.cache = StateCache(
            self._folder, self._memory, row_bytes, file_bytes, shares_prefixes=shares
        )
        self.is_ready = True
        self._loop.call_soon_threadsafe(self._became_ready.set)
        log(f"The feed is ready, with {format_bytes(self._memory)} for states.")


class _EndlessDriver(Driver):
    max_failure_streak = math.inf  # a failure goes to its caller, and must not end the feed

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.engines_up: set[Engine] = set()

    async def start(self, server: Engine) -> None:
        await super().start(server)
        self.engines_up.add(server)

    async def restart(self, server: Engine) -> None:
        self.engines_up.discard(server)
        await super().restart(server)
        self.engines_up.add(server)

    async def attempt(self, item: WorkItem[Work], state: ServerState[Engine]) -> bool:
        try:
            return await super().attempt(item, state)
        except OutageError as error:  # it has outlasted --timeout, and goes to its callers
            assert isinstance(item.work, _SegmentWork)
            item.work.fail(Fault(reason=OUTAGE, detail=str(error)))
            return False

    @property
    def expects_more(self) -> bool:
        return self.is_open


class _SegmentWork(Work):
    """Computes one segment, then calls `finish` with its fault and whether it was recomputed."""

    def __init__(
        self,
        segment: Segment,
        request: Request,
        settings: DumpSettings,
        salt: str | None,
        finish: Callable[[str | None, bool], object],
    ) -> None:
        super().__init__()
        self._segment, self._request, self._settings = segment, request, settings
        self._salt, self._finish = salt, finish
        self._fault: str | None = None
        self._was_recomputed = self._is_finished = False

    def work_around(self, fault: Fault) -> bool:
        """If vLLM skipped tokens whose rows the feed has evicted, retry with a fresh cache salt."""
        if fault.reason != MISSING_ROWS or not self._salt:
            return False
        self._salt, self._was_recomputed = None, True
        return True

    def next_order(self, engine: EngineRecord) -> Order | None:
        segment = self._segment
        if self._is_finished:  # the pool retries work that finished just as its engine died
            return None
        if self._fault or segment.path.exists():
            self._is_finished = True
            self._finish(self._fault, self._was_recomputed)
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
            excerpt_of=self._request.excerpt_of,
            **asdict(replace(self._settings.spec, window=None)),  # the caller chooses the rows
        )
        segment.offsets = order.outputs()[0].contents().container.offsets
        return order

    def give_up(self, conversation: Conversation, fault: Fault) -> None:
        self.fail(fault)

    def fail(self, fault: Fault) -> None:
        self._fault = f"{fault.reason}: {fault.detail}"
