"""What an engine shows of one test prompt, for the proofs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Self

from hsdump.core.lazy import torch

TRIAL_ARG = "hsdump_trial"  # in vllm_xargs, in place of a key: the request is a test prompt
KEPT_TOKENS = 32  # all test prompts begin with the same so many


@dataclass
class Trial:
    states: dict[str, torch.Tensor]  # by slot, of the first tokens
    logits: torch.Tensor | None  # the LM head alone, on the captured last state of the last token
    step_tokens: int  # in the step that computed the first token
    served: dict[int, float] = field(default_factory=dict)  # the engine's own top log-probabilities

    def as_bytes(self) -> bytes:
        from safetensors.torch import save

        tensors = self.states | {"step_tokens": torch.tensor(self.step_tokens)}
        return save(tensors | ({} if self.logits is None else {"logits": self.logits}))

    @classmethod
    def parse(cls, data: bytes) -> Self:
        from safetensors.torch import load

        tensors = load(data)
        logits, step_tokens = tensors.pop("logits", None), int(tensors.pop("step_tokens"))
        return cls(tensors, logits, step_tokens)
