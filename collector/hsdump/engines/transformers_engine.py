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
from hsdump.core.options import ModelOptions
from hsdump.core.weights import weights_revision
from hsdump.dump.engine_record import EngineRecord, Proofs
from hsdump.dump.settings import DumpSettings
from hsdump.engines.base import PROBE_TOKENS, Advance
from hsdump.engines.hooked_model import HookedModel
from hsdump.engines.proofs import Prover, trial_prompts

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 16384
MOST_PADDING = 0.1
TRIAL_TOKENS = 64  # nothing is scheduled here, so only a batch's padding is on trial


class TransformersEngine:
    def __init__(
        self,
        model: ModelOptions,
        adapter: str | None,
        settings: DumpSettings,
        device: str,
        proves: bool,
    ) -> None:
        self.name = f"Transformers on {device}"
        self._arguments = model, adapter, settings, device
        self._batch_tokens = CPU_BATCH_TOKENS if device == "cpu" else GPU_BATCH_TOKENS
        self._proves = proves
        self._computing = threading.Lock()
        self._open_orders = 0

    async def start(self) -> EngineRecord:
        self._model = await asyncio.to_thread(HookedModel, *self._arguments)
        norm = await asyncio.to_thread(self._model.fit_norm, PROBE_TOKENS)
        proofs = await asyncio.to_thread(self._prove) if self._proves else Proofs()
        self._model.drop_head()
        model = self._arguments[0]
        return EngineRecord(
            engine=f"Transformers {metadata.version('transformers')}",
            revision=weights_revision(model.model, model.revision),
            norm=norm,
            proofs=proofs,
        )

    restart = start

    def _prove(self) -> Proofs:
        model = self._model
        first, others = trial_prompts([TRIAL_TOKENS], model.max_tokens)
        (alone,), together = model.trials([first]), model.trials(others)
        return Prover(self.name, model.dtype, model.is_quantized, model.norm_fit).prove(
            alone, together
        )

    def wants_more(self) -> bool:
        return self._open_orders < 2  # one computes while the other is committed

    async def dump(self, order: Order, advance: Advance, isolated: bool) -> Receipt:
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def report(tokens: int) -> None:
            if not cancelled.is_set():
                loop.call_soon_threadsafe(advance, tokens)

        self._open_orders += 1
        try:
            return await asyncio.to_thread(self._write, order, report, isolated, cancelled)
        finally:
            cancelled.set()
            self._open_orders -= 1

    def _write(
        self, order: Order, advance: Advance, isolated: bool, cancelled: threading.Event
    ) -> Receipt:
        writer = UnitWriter(order)
        lengths = [len(conversation) for conversation in order.conversations]
        faults: dict[int, Fault] = {}
        storing: Future[None] | None = None
        try:
            with ThreadPoolExecutor(1) as pool, self._computing:
                batches = list(batch_by_length(lengths, 0 if isolated else self._batch_tokens))
                while batches and not (cancelled.is_set() or writer.receipt.done()):
                    positions = batches.pop(0)
                    try:
                        states = self._model.forward(
                            [order.conversations[at].input_ids for at in positions]
                        )
                    except (RuntimeError, IndexError, MemoryError) as error:
                        if len(positions) > 1:  # usually out of memory
                            batches[:0] = [[position] for position in positions]
                        else:
                            faults[positions[0]] = Fault(reason="refused", detail=str(error)[:300])
                        continue
                    if storing:
                        storing.result()
                    storing = pool.submit(_store, writer, positions, states)
                    advance(sum(lengths[position] for position in positions))
            if storing:
                storing.result()
        finally:
            writer.close()
        receipt = writer.receipt.result()
        return Receipt(faults=receipt.faults | faults) if faults else receipt


def _store(writer: UnitWriter, positions: Sequence[int], states: dict[str, torch.Tensor]) -> None:
    for row, position in enumerate(positions):
        writer.add(position, {name: batch[row] for name, batch in states.items()})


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
