"""The server's end of the proofs: collects each test prompt's states and the LM head's logits.

Every rank of the last pipeline stage does this, since the head is a collective. The writer answers.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from hsdump.common.errors import HsdumpError
from hsdump.engines.trial import KEPT_TOKENS, TRIAL_ARG, Trial
from hsdump.engines.vllm.channel import KEY_PATTERN, Answer, Channel
from hsdump.store.states.layout import POST
from hsdump.store.writer.order import Fault
from hsdump_vllm.runners import Span, Step

States = dict[str, torch.Tensor]


class _OpenTrial(NamedTuple):
    key: str
    prompt_length: int
    trial: Trial  # filled in step by step


class Trials:
    def __init__(
        self,
        name_states: Callable[[Step], States | Fault],
        head: Callable[[torch.Tensor], torch.Tensor | None] | None,
        channel: Channel | None,
        logger: logging.Logger,
    ) -> None:
        self._name_states, self._head = name_states, head
        self._channel, self._logger = channel, logger
        self.open: dict[str, _OpenTrial] = {}  # by request id

    def observe(self, step: Step) -> None:
        for request_id in step.finished:
            self.open.pop(request_id, None)
        for request in step.new:
            key = request.extra_args.get(TRIAL_ARG)
            if isinstance(key, str) and KEY_PATTERN.fullmatch(key) and request.token_ids:
                opened = _OpenTrial(key, len(request.token_ids), Trial({}, None, 0))
                self.open.setdefault(request.id, opened)
        spans = [span for span in step.spans if span.request_id in self.open]
        if spans:
            try:
                self._keep(step, spans)
            except Exception as error:  # a request must never take the engine down
                detail = f"the proofs cannot run ({error}); --skip-proofs does without them"
                for span in spans:
                    self._end(span.request_id, Fault(reason="probe", detail=detail))

    def _keep(self, step: Step, spans: list[Span]) -> None:
        states = self._name_states(step)
        if isinstance(states, Fault):
            raise HsdumpError(states.detail)
        ended = []
        for span in spans:
            _, length, trial = self.open[span.request_id]
            if not span.first_token:  # also after a preemption
                trial.step_tokens = sum(each.count for each in step.spans)
            _keep_first_rows(trial.states, states, span)
            # The layers come first among the states, in the order of their witnesses.
            _keep_first_rows(trial.witnesses, dict(zip(states, step.witnesses, strict=False)), span)
            if span.first_token + span.count >= length:
                ended.append(span)
        # One row per request, as the sampler passes them: a LoRA head accepts no other shape.
        last_rows = [span.first_row + span.count - 1 for span in step.spans]
        logits = self._head(states[POST][last_rows]) if self._head and ended else None
        for span in ended:
            if logits is not None:
                own = logits[step.spans.index(span)]
                self.open[span.request_id].trial.logits = own.float().cpu().contiguous().numpy()
            self._end(span.request_id, None)

    def _end(self, request_id: str, fault: Fault | None) -> None:
        found = self.open.pop(request_id, None)
        if not found or not self._channel:
            return
        key, _, trial = found
        try:
            if not self._channel.meta_path(key).exists():  # a stray request must leave no file
                return
            if fault:
                self._channel.answer(key, Answer(error=fault))
            else:
                self._channel.answer_trial(key, trial)
        except (HsdumpError, OSError) as error:
            self._logger.error("hsdump: %s", error)


def _keep_first_rows(kept: dict[str, np.ndarray], tensors: States, span: Span) -> None:
    count = min(span.count, KEPT_TOKENS - span.first_token)
    if count > 0:
        for slot, tensor in tensors.items():
            rows = tensor[span.first_row : span.first_row + count].float().cpu().numpy()
            kept[slot] = np.concatenate([kept.get(slot, rows)[: span.first_token], rows])


def head_alone(model: torch.nn.Module, states: torch.Tensor) -> torch.Tensor | None:
    """Return the LM head's logits for the states, skipping any norm or scale before the head."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if "LogitsProcessor" in type(module).__name__:  # called with the head, then the states
                swap = module.register_forward_pre_hook(
                    lambda _, args: (args[0], states, *args[2:])
                )
                hooks.enter_context(swap)
        return model.compute_logits(states.clone())  # type: ignore[operator]
