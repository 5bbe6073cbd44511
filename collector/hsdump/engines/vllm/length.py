"""The --max-model-len of a vLLM server that hsdump starts, and what to say if it does not fit."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from hsdump.common.model_facts import ModelFacts
from hsdump.store.dump.folder import Dump

LEAST_TOKENS = 4096  # the proofs need prompts of this length to fill a step
SMALL_CONTEXT = 8192  # above it, a model's whole context may not fit the KV cache
_FITS = re.compile(r"estimated maximum model length is (\d+)")


@dataclass(frozen=True, eq=False)
class Lengths:
    """What an engine must be able to read."""

    max_seq_len: int | None
    planned: np.ndarray | None = None  # each conversation's tokens; a feed has no plan

    @classmethod
    def of(cls, dump: Dump) -> Self:
        plan = dump.plan()
        planned = plan.catalog(["num_tokens"])[0].to_numpy()[~plan.removed]
        return cls(dump.settings.max_seq_len, planned)

    def max_model_len(self, facts: ModelFacts) -> str:
        if self.planned is None:
            limit = facts.length_limit(self.max_seq_len)
            if fits_itself(facts, limit):
                return "auto"
            longest = facts.longest(limit)
        else:
            assert self.max_seq_len
            # With LongRoPE the limit chooses the factors, however short the plan is.
            least = max(LEAST_TOKENS, facts.short_rope_length or 0)
            longest = min(facts.longest(self.max_seq_len), int(self.planned.max(initial=least)))
        # vLLM wants room for the sampled token too, though that token never enters the model.
        return str(longest + 1)

    def advise(self, error: str) -> str:
        """Add the counts and the remedy to vLLM's error, if the KV cache is too small."""
        match = _FITS.search(error)
        if not match:
            return error
        fits, counts = int(match[1]) - 1, ""
        if self.planned is not None:
            longer = self.planned[self.planned > fits]
            counts = (
                f", and {len(longer):,} of the {len(self.planned):,} planned conversations are "
                f"longer. They have {longer.sum() / self.planned.sum():.1%} of the tokens, and the "
                f"plan's longest has {self.planned.max():,}"
            )
        return (
            f"the KV cache holds a conversation of at most {fits:,} tokens{counts}. Give vLLM more "
            f"memory after `--`, as with -tp, or leave longer ones out with --max-seq-len {fits}"
        )


def fits_itself(facts: ModelFacts, limit: int) -> bool:
    """Whether vLLM is to take as long a context as fits: no plan and no user has set one."""
    return limit == facts.max_positions and limit > SMALL_CONTEXT and not facts.short_rope_length
