"""The embedded engine: Transformers in this process, batched by length."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata

import torch

from hsdump.capture.order import Order
from hsdump.capture.receipt import Fault, Receipt
from hsdump.capture.writer import UnitWriter
from hsdump.config import RunConfig
from hsdump.core.weights import weights_revision
from hsdump.dump.engine_record import EngineRecord
from hsdump.dump.settings import DumpSettings
from hsdump.engines.base import Advance
from hsdump.engines.hooked_model import HookedModel
from hsdump.engines.vllm_engine import PROBE_TOKENS

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 16384
MOST_PADDING = 0.1


class TransformersEngine:
    def __init__(self, config: RunConfig, settings: DumpSettings, device: str) -> None:
        self.name = f"Transformers on {device}"
        self._arguments = config, settings, device
        self._batch_tokens = CPU_BATCH_TOKENS if device == "cpu" else GPU_BATCH_TOKENS
        self._computing = threading.Lock()
        self._open_orders = 0

    async def start(self) -> EngineRecord:
        self._model = await asyncio.to_thread(HookedModel, *self._arguments)
        norm = await asyncio.to_thread(self._model.fit_norm, PROBE_TOKENS)
        config = self._arguments[0]
        return EngineRecord(
            engine=f"Transformers {metadata.version('transformers')}",
            revision=weights_revision(config.model, config.revision),
            norm=norm,
        )

    restart = start

    def wants_more(self) -> bool:
        return self._open_orders < 2  # one computes while the other is committed

    async def dump(self, order: Order, advance: Advance, careful: bool) -> Receipt:
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def report(tokens: int) -> None:
            if not cancelled.is_set():
                loop.call_soon_threadsafe(advance, tokens)

        self._open_orders += 1
        try:
            return await asyncio.to_thread(self._write, order, report, careful, cancelled)
        finally:
            cancelled.set()
            self._open_orders -= 1

    def _write(
        self, order: Order, advance: Advance, careful: bool, cancelled: threading.Event
    ) -> Receipt:
        writer = UnitWriter(order)
        lengths = [len(conversation) for conversation in order.conversations]
        faults: dict[int, Fault] = {}
        storing: Future[None] | None = None
        try:
            with ThreadPoolExecutor(1) as pool, self._computing:
                batches = list(batch_by_length(lengths, 0 if careful else self._batch_tokens))
                while batches and not (cancelled.is_set() or writer.receipt.done()):
                    slots = batches.pop(0)
                    try:
                        states = self._model.forward(
                            [order.conversations[s].input_ids for s in slots]
                        )
                    except (RuntimeError, IndexError, MemoryError) as error:
                        if len(slots) > 1:  # out of memory, as a rule
                            batches[:0] = [[slot] for slot in slots]
                        else:
                            faults[slots[0]] = Fault(reason="refused", detail=str(error)[:300])
                        continue
                    if storing:
                        storing.result()
                    storing = pool.submit(_store, writer, slots, states)
                    advance(sum(lengths[slot] for slot in slots))
            if storing:
                storing.result()
        finally:
            writer.close()
        receipt = writer.receipt.result()
        return Receipt(faults=receipt.faults | faults) if faults else receipt


def _store(writer: UnitWriter, slots: Sequence[int], states: dict[str, torch.Tensor]) -> None:
    for row, slot in enumerate(slots):
        writer.add(slot, {name: batch[row] for name, batch in states.items()})


def batch_by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Groups of positions, longest first, each within the budget and with little padding."""
    batch: list[int] = []
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        width = lengths[batch[0]] if batch else 0
        full = (len(batch) + 1) * width > budget
        if batch and (full or lengths[position] < (1 - MOST_PADDING) * width):
            yield batch
            batch = []
        batch.append(position)
    yield batch
