"""Start-up checks that an engine's states are right. They need no second copy of the model.

Head: the LM head, applied to the captured last state, gives the engine's own log-probabilities.
Step: a token has the same states alone in a small step as early in a long prompt in a large batch.
Layer: across pipeline stages, each slot holds what the block of its number received.
Row: no state is all zeros or non-finite. The writer checks that again for every row.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from hsdump.common.dtypes import ELEMENTS
from hsdump.common.errors import HsdumpError
from hsdump.common.lazy import torch
from hsdump.engines.trial import KEPT_TOKENS, Trial
from hsdump.store.dump.engine_record import KnownState, Proofs
from hsdump.store.states.layout import POST, PRE, slot_label
from hsdump.store.states.norm import NormFit

TOP_TOKENS = 5
NUM_SHORT_PROMPTS = 3
KNOWN_TOKENS = 256  # whose log-probabilities are kept, for the proof of the teacher
# The state after the norm is what the model really computed, so its change between steps measures
# the model's own rounding. A captured layer may change by ROUNDING_FACTOR times as much, kept
# between a floor and a ceiling.
STEP_FLOORS = {"fp32": 0.005, "fp16": 0.02, "bf16": 0.02, "quantized": 0.08}
STEP_CEILINGS = {"fp32": 0.1, "fp16": 0.3, "bf16": 0.3, "quantized": 0.5}
ROUNDING_FACTOR = 3
SAME_DIRECTION = 0.999  # a cosine
_TINY = np.finfo(np.float32).tiny


class ProofError(HsdumpError):
    def __init__(self, engine: str, proof: str, found: str, cause: str) -> None:
        super().__init__(
            f"{engine} fails the proof of the {proof}: {found}. The likely cause: {cause}. Nothing "
            "more is taken from it. Try another vLLM version, `-- --model-impl transformers` or "
            "--engine transformers; --skip-proofs dumps these states anyway"
        )


def trial_prompts(long_lengths: Sequence[int], longest: int) -> tuple[list[int], list[list[int]]]:
    """Return a prompt to send alone, and longer ones with the same start to send together."""
    rng = random.Random(0)
    lengths = [*long_lengths, *(KEPT_TOKENS + 5 * n for n in range(1, NUM_SHORT_PROMPTS + 1))]
    tokens = [rng.randrange(30, 128) for _ in range(min(max(lengths), longest))]
    return tokens[:KEPT_TOKENS], [tokens[:length] for length in lengths]


@dataclass(frozen=True)
class Prover:
    """Judges the trials of one engine. A failed proof raises ProofError."""

    engine: str
    dtype: str  # the model's compute dtype
    is_quantized: bool
    norm_fit: NormFit | None  # None if a formula fits, or if the model shows no norm

    @np.errstate(all="ignore")  # non-finite values fail a proof anyway
    def prove(self, alone: Trial, others: Sequence[Trial]) -> Proofs:
        trials, proofs = [alone, *others], Proofs()
        for trial in trials:
            self._check_rows(trial)
        heads = [self._head(trial) for trial in trials if trial.logits is not None]
        if heads:
            proofs.head, proofs.head_tolerance = max(heads, key=_share_of_tolerance)
            self._check_norm_input(alone)
            proofs.known_state = self._known_state(alone)
        steps = [self._step(alone, trial) for trial in others]
        proofs.step, proofs.step_tolerance = max(steps, key=_share_of_tolerance)
        if alone.witnesses:
            proofs.layer = max(map(self._layer, trials))
        return proofs

    def _layer(self, trial: Trial) -> float:
        """Return the layer proof's error. A slot and its witness differ only by one rounding."""
        changes = {
            slot: _change(witness, trial.states[slot][:, : witness.shape[1]])
            for slot, witness in sorted(trial.witnesses.items())
        }
        for slot, change in changes.items():
            if not change <= STEP_FLOORS[self.dtype]:
                found = f"{slot_label(slot)} differs by {change:.1%} from the stream at that block"
                cause = "the model numbers its layers otherwise on a pipeline's stages"
                raise ProofError(self.engine, "layer", found, cause)
        return max(changes.values())

    def _known_state(self, alone: Trial) -> KnownState:
        """Keep the last token's state, with tokens from all over the range of its logits."""
        assert alone.logits is not None
        possible = np.flatnonzero(np.isfinite(alone.logits))
        ranked = possible[np.argsort(-alone.logits[possible], kind="stable")]
        spread = np.linspace(0, len(ranked) - 1, KNOWN_TOKENS - TOP_TOKENS).astype(int)
        token_ids = np.union1d(ranked[:TOP_TOKENS], ranked[spread])
        total = np.logaddexp.reduce(alone.logits[possible].astype(float))
        return KnownState(
            pre=alone.states[PRE][-1],
            post=alone.states[POST][-1],
            token_ids=token_ids,
            logprobs=alone.logits[token_ids] - total,
            dtype=self.dtype,
        )

    def _check_rows(self, trial: Trial) -> None:
        for slot, states in trial.states.items():
            if not np.isfinite(states).all():
                found = f"{slot_label(slot)} holds NaN or infinity for a test prompt"
                raise ProofError(self.engine, "row", found, "broken weights, or too narrow a dtype")
            empty = (~states.any(-1)).sum()
            if empty and slot != "0":  # an embedding may be zero
                found = f"{slot_label(slot)} is zero for {empty} of a prompt's first tokens"
                cause = "the engine computes that layer only for a window at the prompt's end"
                raise ProofError(self.engine, "row", found, cause)

    def _head(self, trial: Trial) -> tuple[float, float]:
        """Return the head proof's error and tolerance."""
        assert trial.logits is not None
        logits = np.nan_to_num(trial.logits.astype(float), nan=-np.inf, neginf=-np.inf)
        ours, served = logits[list(trial.served)], np.array(list(trial.served.values()))
        # A server's --logprobs-mode may make it answer with logits.
        shifts = np.logaddexp.reduce(logits), 0
        error = min(float(np.abs(ours - shift - served).max()) for shift in shifts)
        largest = float(np.abs(logits).max(initial=0, where=np.isfinite(logits)))
        one_step = torch.finfo(ELEMENTS[self.dtype].dtype).eps * largest
        tolerance = 0.002 + one_step * (2 if self.is_quantized else 1)
        if not error <= tolerance:
            found = (
                f"the LM head on the captured last state is {error:.3g} away from the engine's own "
                f"log-probabilities, and rounding explains {tolerance:.3g}"
            )
            raise ProofError(self.engine, "head", found, self._head_cause(trial, ours, served))
        return error, tolerance

    def _head_cause(self, trial: Trial, ours: np.ndarray, served: np.ndarray) -> str:
        ours, served = ours - ours.mean(), served - served.mean()
        if self.norm_fit and _cosine(trial.states[PRE], trial.states[POST]) > SAME_DIRECTION:
            return "the last state lacks the final norm"
        if self.norm_fit and self.norm_fit.twice > max(self.norm_fit.once, SAME_DIRECTION):
            return "the final norm is applied twice"
        norm_fits = self.norm_fit and self.norm_fit.once > SAME_DIRECTION
        if norm_fits or _cosine(ours, served) > SAME_DIRECTION:
            return f"the last state has a scale of about {norm(ours) / norm(served):.2f}"
        return "the rows are shifted, or are another layer's or another token's"

    def _check_norm_input(self, trial: Trial) -> None:
        if not self.norm_fit or self.norm_fit.once > SAME_DIRECTION:
            return
        found = (
            "the model's final norm does not turn the captured state before it into the one after "
            f"(cosine {self.norm_fit.once:.4f})"
        )
        cause = "the layers' rows are shifted, or the last layer is not the norm's input"
        if _cosine(trial.states[PRE], trial.states[POST]) > SAME_DIRECTION:
            cause = "it is normed already, so a trainer would apply the norm twice"
        raise ProofError(self.engine, "head", found, cause)

    def _step(self, alone: Trial, other: Trial) -> tuple[float, float]:
        """Return the step proof's error and tolerance."""
        changes = {
            slot: _change(states, other.states[slot]) for slot, states in alone.states.items()
        }
        kind = "quantized" if self.is_quantized else self.dtype
        ceiling, rounding = STEP_CEILINGS[kind], changes.get(POST, STEP_CEILINGS[kind])
        tolerance = min(max(STEP_FLOORS[kind], ROUNDING_FACTOR * rounding), ceiling)
        slot = max(changes, key=changes.__getitem__)
        if changes[slot] > tolerance:
            found = (
                f"{slot_label(slot)} of the same tokens differs by {changes[slot]:.1%} between "
                f"steps of {alone.step_tokens:,} and {other.step_tokens:,} tokens, and rounding "
                f"explains {tolerance:.1%}"
            )
            cause = "it is one rank's partial sum, or is computed only for some of a step's rows"
            raise ProofError(self.engine, "step", found, cause)
        return changes[slot], tolerance


def _change(first: np.ndarray, second: np.ndarray) -> float:
    """The median relative change: rounding alone can route a few tokens to other experts."""
    return _lower_median(norm(first - second, axis=-1) / norm(first, axis=-1).clip(_TINY))


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    lengths = norm(first, axis=-1) * norm(second, axis=-1)
    return _lower_median((first * second).sum(-1) / lengths.clip(_TINY))


def _lower_median(values: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, method="lower"))


def _share_of_tolerance(result: tuple[float, float]) -> float:
    error, tolerance = result
    return error / tolerance
