"""Every use of the internals of vLLM's scheduler and its two model runners.

scripts/check_vllm_names.py checks the names used here against a vLLM release.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch


@dataclass(frozen=True)
class NewRequest:
    id: str
    token_ids: list[int] | None
    extra_args: dict[str, Any]
    lora: str | None = None
    lora_path: str | None = None
    num_images: int = 0


@dataclass(frozen=True)
class Span:
    """The tokens of one request in one step."""

    request_id: str
    first_row: int  # in the step's tensors
    first_token: int  # in the request
    count: int


@dataclass(frozen=True)
class Step:
    finished: set[str]
    new: list[NewRequest]  # the second runner lists a request again after its preemption
    spans: list[Span]
    aux: list[torch.Tensor]  # [rows, H] per captured layer, ascending; rows may be padded
    post: torch.Tensor | None
    pre: torch.Tensor | None = None  # where the last layer is not the final norm's input
    witnesses: Sequence[torch.Tensor] = ()  # one for each layer, under pipeline parallelism


def _extra_args(request: Any) -> dict[str, Any]:
    return (request.sampling_params and request.sampling_params.extra_args) or {}


def _first_runner_order(runner: Any) -> list[str]:
    return list(runner.input_batch.req_ids)


def _second_runner_order(runner: Any) -> list[str]:
    return list(runner.execute_model_state.input_batch.req_ids)


class RunnerAdapter:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        # The first runner keeps a persistent batch; the second makes one per step.
        first = hasattr(runner, "input_batch")
        self.name = "runner 1" if first else "runner 2"
        self._row_order: Callable[[Any], list[str]] = (
            _first_runner_order if first else _second_runner_order
        )

    def missing_names(self) -> list[str]:
        needed = "use_aux_hidden_state_outputs", "execute_model_state", "get_model"
        return [name for name in needed if not hasattr(self._runner, name)]

    def model(self) -> Any:
        return self._runner.get_model()

    @contextlib.contextmanager
    def loading(
        self, on_built: Callable[[Any], None], on_loaded: Callable[[], None]
    ) -> Iterator[None]:
        """Have the worker's `load_model` call `on_built(model)` before it reads any weights.

        `on_loaded` is called before the worker fixes which tensors its pipeline stages exchange.
        """
        from vllm.model_executor.model_loader import base_loader

        build, load, built = base_loader.initialize_model, self._runner.load_model, []

        def build_and_tell(*args: Any, **kwargs: Any) -> Any:
            built.append(build(*args, **kwargs))
            on_built(built[-1])
            return built[-1]

        def load_and_tell(*args: Any, **kwargs: Any) -> None:
            load(*args, **kwargs)
            if not built:  # a few loaders build the model in a way of their own
                on_built(self.model())
            on_loaded()

        with (
            mock.patch.object(base_loader, "initialize_model", build_and_tell),
            mock.patch.object(self._runner, "load_model", load_and_tell),
        ):
            yield

    def enable_aux_outputs(self, count: int) -> None:
        """Call this after the runner's `load_model`, which would demand a speculative config."""
        self._runner.use_aux_hidden_state_outputs = True
        if handler := getattr(self._runner, "pp_handler", None):
            handler.num_aux_hidden_states = count  # which it checks since 0.35

    def expect_tensor(self, key: str, width: int) -> None:
        """Add a buffer, unless its width is 0, to those in which a later stage receives."""
        runner, dtype = self._runner, self._runner.model_config.dtype
        rows, device = runner.max_num_tokens, runner.device
        # The first runner makes its buffers only in a warm-up, which the CPU skips.
        if runner.intermediate_tensors is None:
            make = self.model().make_empty_intermediate_tensors
            runner.intermediate_tensors = make(batch_size=rows, dtype=dtype, device=device)
        if width:
            runner.intermediate_tensors[key] = torch.zeros(rows, width, dtype=dtype, device=device)
        if device.type != "cpu":
            self.count_memory(rows * width * dtype.itemsize)

    def count_memory(self, size: int) -> None:
        """Count a device buffer as model memory, so that the KV cache leaves room for it."""
        if size:
            self._runner.model_memory_usage += size

    def new_extra_args(self, scheduled: Any) -> Iterator[dict[str, Any]]:
        return map(_extra_args, scheduled.scheduled_new_reqs)

    def step(self, scheduled: Any) -> Step:
        """Return what the latest `execute_model` call computed."""
        new = [
            NewRequest(
                request.req_id,
                request.prompt_token_ids,
                _extra_args(request),
                request.lora_request.lora_name if request.lora_request else None,
                request.lora_request.lora_path if request.lora_request else None,
                len(request.mm_features or ()),
            )
            for request in scheduled.scheduled_new_reqs
        ]
        state = self._runner.execute_model_state
        if state is None or not scheduled.total_num_scheduled_tokens:
            return Step(scheduled.finished_req_ids, new, [], [], None)
        cached = scheduled.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        starts |= {r.req_id: r.num_computed_tokens for r in scheduled.scheduled_new_reqs}
        spans, row = [], 0
        for request_id in self._row_order(self._runner):  # not the scheduler's order
            count = scheduled.num_scheduled_tokens[request_id]
            spans.append(Span(request_id, row, starts[request_id], count))
            row += count
        aux = list(state.aux_hidden_states or [])
        return Step(scheduled.finished_req_ids, new, spans, aux, state.hidden_states)
