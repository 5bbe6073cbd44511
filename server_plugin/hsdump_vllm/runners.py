"""Every use of the internals of vLLM's scheduler and its two model runners.

scripts/check_vllm_names.py checks the names used here against a vLLM release.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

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

    def model(self) -> torch.nn.Module:
        return self._runner.get_model()

    def enable_aux_outputs(self) -> None:
        """Call this after `load_model`, or the second runner demands a speculative config."""
        self._runner.use_aux_hidden_state_outputs = True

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
