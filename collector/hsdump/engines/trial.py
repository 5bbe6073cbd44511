"""A trial: the states and logits that an engine returns for one test prompt of the proofs."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from safetensors.numpy import load, save

TRIAL_ARG = "hsdump_trial"  # in vllm_xargs, in place of a key: the request is a test prompt
KEPT_TOKENS = 32  # the length of the prefix that all test prompts share
_WITNESS = "witness."


@dataclass
class Trial:
    """Holds NumPy arrays: on a busy node, torch's threads take seconds for even small sums."""

    states: dict[str, np.ndarray]  # of the first KEPT_TOKENS tokens, by slot
    logits: np.ndarray | None  # from the LM head, applied to the last token's captured last state
    step_tokens: int  # the size of the step that computed the first token
    served: dict[int, float] = field(default_factory=dict)  # the engine's own top log-probabilities
    # Under pipeline parallelism: the first columns of what each layer's block received, by slot.
    witnesses: dict[str, np.ndarray] = field(default_factory=dict)

    def as_bytes(self) -> bytes:
        arrays = self.states | {"step_tokens": np.array(self.step_tokens)}
        arrays |= {_WITNESS + slot: rows for slot, rows in self.witnesses.items()}
        if self.logits is not None:
            arrays["logits"] = self.logits
        return save(arrays)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        arrays = load(data)
        logits, step_tokens = arrays.pop("logits", None), int(arrays.pop("step_tokens"))
        names = [name for name in arrays if name.startswith(_WITNESS)]
        witnesses = {name.removeprefix(_WITNESS): arrays.pop(name) for name in names}
        return cls(arrays, logits, step_tokens, witnesses=witnesses)
