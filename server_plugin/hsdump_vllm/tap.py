"""Routes each step's rows to their writers, and starts their copy. Runs on the engine's thread."""

import time
from collections import defaultdict
from functools import partial

import torch

from hsdump.engines.vllm.channel import KEY_ARG, ServerInfo
from hsdump.store.states.layout import POST, PRE, Layout
from hsdump.store.writer.order import Fault
from hsdump.store.writer.packing import PackedRows
from hsdump.store.writer.writer import Piece, UnitWriter
from hsdump_vllm.attempts import Attempt, Attempts, Binding, Probe
from hsdump_vllm.modelopt_protocol import ModelOptProtocol
from hsdump_vllm.ring import Ring
from hsdump_vllm.runners import Span, Step

PIECE_BYTES = 32 << 20  # small enough that one long conversation keeps every writer busy
Placed = tuple[int, UnitWriter, Piece]  # a piece's first row in the step, its writer, and the piece


class Tap:
    def __init__(
        self,
        layers: tuple[int, ...],
        info: ServerInfo,
        ring: Ring,
        attempts: Attempts,
        modelopt: ModelOptProtocol | None = None,
    ) -> None:
        self._layers, self._info = layers, info
        self._ring, self._attempts, self._modelopt = ring, attempts, modelopt
        self._bound: dict[str, Binding | Probe] = {}

    def capture(self, step: Step) -> None:
        self._follow_requests(step)
        spans = [span for span in step.spans if span.request_id in self._bound]
        if not spans:
            return
        states = name_states(self._layers, self._info, step)
        placed: dict[Layout, list[Placed]] = defaultdict(list)
        ended: list[Attempt] = []
        for span in spans:
            binding = self._bound[span.request_id]
            if isinstance(binding, Probe):
                self._answer(binding, span, states)
            elif isinstance(states, Fault):
                binding.attempt.writer.close(states)
            else:
                placed[binding.attempt.writer.order.layout] += self._claim(binding, span)
                if not binding.attempt.unfinished:
                    ended.append(binding.attempt)
        for layout, pieces in placed.items():
            assert not isinstance(states, Fault)
            self._send(layout, states, pieces)
        for attempt in ended:
            attempt.writer.close()
            if attempt.synchronous:
                attempt.writer.receipt.result()

    def _follow_requests(self, step: Step) -> None:
        for request_id in step.finished:
            binding = self._bound.pop(request_id, None)
            # A keyed request may be sent again; ModelOpt's protocol has no second try.
            if isinstance(binding, Binding) and binding.attempt.synchronous:
                binding.attempt.writer.close(Fault(reason="aborted", detail="it was aborted"))
        if self._modelopt:
            self._modelopt.finish(step.finished)
        for request in step.new:
            if request.id in self._bound:
                continue
            if KEY_ARG in request.extra_args:
                binding = self._attempts.bind(request)
            elif self._modelopt:
                binding = self._modelopt.bind(request)
            else:
                continue
            if binding:
                self._bound[request.id] = binding

    def _answer(self, probe: Probe, span: Span, states: dict[str, torch.Tensor] | Fault) -> None:
        del self._bound[span.request_id]
        if not isinstance(states, Fault):
            rows = slice(span.first_row, span.first_row + span.count)
            states = {slot: tensor[rows] for slot, tensor in states.items()}
        self._attempts.answer_probe(probe, states)

    def _claim(self, binding: Binding, span: Span) -> list[Placed]:
        """Reserve the span's rows in its writer, and return the pieces to write."""
        attempt, writer = binding.attempt, binding.attempt.writer
        attempt.active_at = time.monotonic()
        left = len(writer.order.conversations[binding.position]) - span.first_token
        if left <= span.count:  # the prompt ends here, and generated tokens are not dumped
            attempt.unfinished.discard(binding.position)
            del self._bound[span.request_id]
        layout = writer.order.layout
        max_rows = min(PIECE_BYTES // layout.row_bytes, self._ring.rows_per_load(layout))
        if max_rows < 1:
            writer.close(Fault(reason="unsupported", detail="raise --host-buffer: no row fits"))
            return []
        pieces = writer.claim(binding.position, span.first_token, min(left, span.count), max_rows)
        return [(span.first_row + p.first_token - span.first_token, writer, p) for p in pieces]

    def _send(self, layout: Layout, states: dict[str, torch.Tensor], pieces: list[Placed]) -> None:
        """Send the pieces in one copy, or several if the ring is small or the dtype is wider."""
        capacity = self._ring.rows_per_load(layout)
        while pieces:
            low = pieces[0][0]
            load = [placed for placed in pieces if placed[0] + placed[2].count - low <= capacity]
            pieces = pieces[len(load) :]
            high = load[-1][0] + load[-1][2].count
            writes = [partial(_write, writer, piece, row - low) for row, writer, piece in load]
            try:
                self._ring.send(layout, {s: states[s][low:high] for s in layout.slots}, writes)
            except RuntimeError as error:
                for _, writer, _ in load:
                    writer.close(Fault(reason="internal", detail=repr(error)))


def _write(writer: UnitWriter, piece: Piece, start: int, rows: PackedRows | None) -> None:
    writer.write(piece, rows, start)


def name_states(
    layers: tuple[int, ...], info: ServerInfo, step: Step
) -> dict[str, torch.Tensor] | Fault:
    """Return a step's states by slot, or a fault if the model returned unexpected shapes."""
    rows, width = sum(span.count for span in step.spans), info.hidden_size
    tensors = [*step.aux, *([] if step.post is None else [step.post])]
    fits = all(t.ndim == 2 and len(t) >= rows and t.shape[1] == width for t in tensors)
    if len(tensors) != len(layers) + 1 or not fits:
        shapes = [list(tensor.shape) for tensor in step.aux]
        detail = (
            f"for layers {list(layers)} of {rows} tokens, vLLM's model returns {shapes}: "
            "use --engine transformers"
        )
        return Fault(reason="unsupported", detail=detail)
    states = dict(zip([*map(str, layers), POST], tensors, strict=True))
    if info.final_state:
        states[PRE] = states[str(info.num_layers)] if step.pre is None else step.pre
    return states
