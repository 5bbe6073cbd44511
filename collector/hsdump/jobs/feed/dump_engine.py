"""An engine that computes nothing: it looks conversations up in a dump, by tokens and images."""

import asyncio

import numpy as np
import xxhash

from hsdump.common.errors import DamagedError
from hsdump.dataset.dump_source import DumpSource
from hsdump.engines.base import Advance
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Fault, Order, Receipt
from hsdump.store.writer.writer import UnitWriter

MAX_READS = 8


class DumpEngine:
    def __init__(self, source: DumpSource, record: EngineRecord) -> None:
        self.name, self._source, self._record = str(source.root), source, record
        self._num_reads = 0

    async def start(self) -> EngineRecord:
        await asyncio.to_thread(self._index)
        return self._record

    restart = start

    def wants_more(self) -> bool:
        return self._num_reads < MAX_READS

    async def dump(self, order: Order, advance: Advance, isolated: bool) -> Receipt:
        self._num_reads += 1
        try:
            return await asyncio.to_thread(self._copy, order)
        finally:
            self._num_reads -= 1

    def _index(self) -> None:
        """Hash every conversation. The plan's hashes include the mask, which callers don't send."""
        hashes = np.zeros(len(self._source), "S16")
        for position, conversation in self._source.conversations():
            hashes[position] = _hash(conversation)
        self._positions = np.argsort(hashes, kind="stable")
        self._hashes = hashes[self._positions]

    def _copy(self, order: Order) -> Receipt:
        (conversation,) = order.conversations
        wanted = _hash(conversation)
        first = self._hashes.searchsorted(wanted, "left")
        if first == self._hashes.searchsorted(wanted, "right"):
            return _refusal("absent", "the dump has no states of these tokens")
        position = int(self._positions[first])
        try:
            states = self._source.read(position).slots(self._source.layers)
        except DamagedError as error:
            return _refusal("damaged", f"{error}. {self._source.remedy(position)}")
        writer = UnitWriter(order)
        try:
            writer.add(0, states)
        finally:
            writer.close()
        return writer.receipt.result()


def _hash(conversation: Conversation) -> bytes:
    return xxhash.xxh3_128_digest(conversation.keys.tobytes())


def _refusal(reason: str, detail: str) -> Receipt:
    return Receipt(faults={0: Fault(reason=reason, detail=detail)})
