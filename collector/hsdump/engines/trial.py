"""What an engine shows of one test prompt, for the proofs."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from safetensors.numpy import load, save

TRIAL_ARG = "hsdump_trial"  # in vllm_xargs, in place of a key: the request is a test prompt
KEPT_TOKENS = 32  # all test prompts begin with the same so many


@dataclass
class Trial:
    """In NumPy: on a busy node, torch's threads take seconds over the proofs' small sums."""

    states: dict[str, np.ndarray]  # by slot, of the first tokens
    logits: np.ndarray | None  # the LM head alone, on the captured last state of the last token
    step_tokens: int  # in the step that computed the first token
    served: dict[int, float] = field(default_factory=dict)  # the engine's own top log-probabilities

    def as_bytes(self) -> bytes:
        arrays = self.states | {"step_tokens": np.array(self.step_tokens)}
        return save(arrays | ({} if self.logits is None else {"logits": self.logits}))

    @classmethod
    def parse(cls, data: bytes) -> Self:
        arrays = load(data)
        logits, step_tokens = arrays.pop("logits", None), int(arrays.pop("step_tokens"))
        return cls(arrays, logits, step_tokens)
