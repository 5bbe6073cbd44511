"""The engine that runs Transformers in this process, in batches of similar length."""

import asyncio
import contextlib
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib import metadata

import torch

from hsdump.common.errors import UsageError
from hsdump.common.options import ModelOptions
from hsdump.common.tasks import check_all, num_cores
from hsdump.common.weights import weights_revision
from hsdump.engines.base import PROBE_TOKENS, Advance
from hsdump.engines.hooked_model import HookedModel
from hsdump.engines.proofs import Prover, trial_prompts
from hsdump.prepare.images.processor import ImageProcessor
from hsdump.prepare.rows.conversation import RowError
from hsdump.store.dump.engine_record import EngineRecord, Proofs
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.states.conversation import Conversation, ReadImage
from hsdump.store.writer.order import Fault, Order, Receipt
from hsdump.store.writer.writer import UnitWriter

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 16384
MAX_PADDING = 0.1  # as a fraction of a batch's longest conversation
MAX_IMAGE_THREADS = 4
TRIAL_TOKENS = 64  # short, since without a scheduler the step proof only tests padding

States = dict[str, torch.Tensor]
Computed = tuple[list[int], States | Fault]  # positions in an order, and their states [B, T, H]


class TransformersEngine:
    def __init__(
        self,
        model: ModelOptions,
        adapter: str | None,
        settings: DumpSettings,
        images: ImageSetup | None,
        device: str,
        proves: bool,
    ) -> None:
        self.name = f"Transformers on {device}"
        self._source, self._images = model, images
        self._load_model = partial(HookedModel, model, adapter, settings, device, bool(images))
        self._batch_tokens = CPU_BATCH_TOKENS if device == "cpu" else GPU_BATCH_TOKENS
        self._proves = proves
        self._computing = threading.Lock()
        self._open_orders = 0

    async def start(self) -> EngineRecord:
        if self._images:
            self._processor = await asyncio.to_thread(self._load_processor, self._images)
        self._model = await asyncio.to_thread(self._load_model)
        norm = await asyncio.to_thread(self._model.fit_norm, PROBE_TOKENS)
        proofs = await asyncio.to_thread(self._prove) if self._proves else Proofs()
        self._model.drop_head()
        return EngineRecord(
            engine=f"Transformers {metadata.version('transformers')}",
            revision=weights_revision(self._source.model, self._source.revision),
            norm=norm,
            conditions=self._model.conditions,
            proofs=proofs,
        )

    restart = start

    def _load_processor(self, planned: ImageSetup) -> ImageProcessor:
        model = self._source
        own = ImageSetup.of(model, planned.kwargs)
        if own != planned:
            raise UsageError(f"{model.model} has {own}, but the dump was planned with {planned}")
        return ImageProcessor(model, planned.kwargs)

    def _prove(self) -> Proofs:
        model = self._model
        first, others = trial_prompts([TRIAL_TOKENS], model.max_tokens)
        (alone,) = model.trials([first])
        prover = Prover(self.name, model.dtype, model.is_quantized, model.norm_fit)
        return prover.prove(alone, model.trials(others))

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
        read_image = order.image_reader()
        writer = UnitWriter(order)
        faults: dict[int, Fault] = {}
        storing: Future[None] | None = None
        try:
            computed = self._compute(order.conversations, read_image, isolated)
            with ThreadPoolExecutor(1) as pool, self._computing, contextlib.closing(computed):
                while not (cancelled.is_set() or writer.receipt.done()):
                    batch = next(computed, None)
                    if not batch:
                        break
                    positions, states = batch
                    if isinstance(states, Fault):
                        faults[positions[0]] = states
                        continue
                    if storing:
                        storing.result()
                    storing = pool.submit(_store, writer, positions, states)
                    advance(sum(len(order.conversations[at]) for at in positions))
            if storing:
                storing.result()
        finally:
            writer.close()
        receipt = writer.receipt.result()
        return Receipt(faults=receipt.faults | faults) if faults else receipt

    def _compute(
        self, conversations: Sequence[Conversation], read_image: ReadImage | None, isolated: bool
    ) -> Generator[Computed, None, None]:
        """Run text in batches, then conversations with images singly, preprocessed in threads."""
        texts = {at: len(each) for at, each in enumerate(conversations) if not each.images}
        for positions in batch_by_length(texts, 0 if isolated else self._batch_tokens):
            yield from self._forward(conversations, positions, {})

        def prepare(position: int) -> States | Fault:
            assert read_image
            try:
                return self._processor.model_inputs(conversations[position], read_image)
            except RowError as error:
                return Fault(reason=error.reason, detail=error.detail)

        others = [at for at in range(len(conversations)) if at not in texts]
        workers = min(num_cores(), MAX_IMAGE_THREADS)
        for position, inputs in zip(others, check_all(prepare, others, workers), strict=True):
            if isinstance(inputs, Fault):
                yield [position], inputs
            else:
                yield from self._forward(conversations, [position], inputs)

    def _forward(
        self, conversations: Sequence[Conversation], positions: list[int], image_inputs: States
    ) -> Iterator[Computed]:
        states: States | Fault
        try:
            batch = [conversations[at].input_ids for at in positions]
            states = self._model.forward(batch, **image_inputs)
        except (RuntimeError, IndexError, ValueError, MemoryError) as error:
            states = Fault(reason="refused", detail=str(error)[:300])
        if isinstance(states, Fault) and len(positions) > 1:  # usually out of memory
            for position in positions:
                yield from self._forward(conversations, [position], image_inputs)
        else:
            yield positions, states


def _store(writer: UnitWriter, positions: Sequence[int], states: dict[str, torch.Tensor]) -> None:
    for row, position in enumerate(positions):
        writer.add(position, {name: batch[row] for name, batch in states.items()})


def batch_by_length(lengths: Mapping[int, int], budget: int) -> Iterator[list[int]]:
    """Yield batches of positions, longest first, within `budget` tokens and with little padding."""
    batch: list[int] = []
    for position in sorted(lengths, key=lambda position: -lengths[position]):
        width = lengths[batch[0]] if batch else 0
        full = (len(batch) + 1) * width > budget
        if batch and (full or lengths[position] < (1 - MAX_PADDING) * width):
            yield batch
            batch = []
        batch.append(position)
    if batch:
        yield batch
