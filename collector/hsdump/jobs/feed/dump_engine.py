"""An engine that computes nothing: it looks conversations up in a dump, by tokens and images."""

import asyncio

import numpy as np
import torch
import xxhash

from hsdump.common.errors import DamagedError, UsageError
from hsdump.dataset.dump_source import DumpSource
from hsdump.engines.base import Advance
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Excerpt, Fault, Order, Receipt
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
        excerpt = order.excerpt_of or Excerpt(conversation, np.arange(len(conversation)))
        wanted, detail = _hash(excerpt.whole), "the dump has no states of these tokens"
        first, stop = (self._hashes.searchsorted(wanted, side) for side in ("left", "right"))
        for position in self._positions[first:stop].tolist():  # other masks keep other tokens
            try:
                stored = self._source.read(position, excerpt.position_ids.astype(np.int64))
            except DamagedError as error:
                return _refusal("damaged", f"{error}. {self._source.remedy(position)}")
            except UsageError:
                detail = "the dump has only windows of this conversation: use `hsdump train`"
                continue
            return _write(order, stored.slots(self._source.layers))
        return _refusal("absent", detail)


def _write(order: Order, states: dict[str, torch.Tensor]) -> Receipt:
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
