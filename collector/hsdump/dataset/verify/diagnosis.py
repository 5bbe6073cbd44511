"""Turning the scores of `--reference` into sentences that say what a wrong slot really holds."""

from collections.abc import Mapping
from dataclasses import dataclass

from hsdump.dataset.verify.options import VerifyOptions
from hsdump.dataset.verify.reference_model import TWICE
from hsdump.dataset.verify.scores import EARLY, LATE, Fit, Score, pool
from hsdump.store.states.layout import POST, PRE, slot_label

# Tolerances, as distances from a cosine of 1. docs/verify.md has the measurements behind them.
BASE_SLACK, LOW_PRECISION_SLACK = 0.0005, 0.0005
CONVERSATION_FACTOR, MAX_MULTIPLIED_LOSS = 10, 0.0005
# A slot may be off by these multiples of the model's own rounding, itself capped at MAX_ROUNDING.
POOLED_ROUNDING_FACTOR, CONVERSATION_ROUNDING_FACTOR, MAX_ROUNDING = 2, 5, 0.005
MIX_UP_MARGIN = 0.9  # another state must fit clearly better, since two can be nearly equal
NAMED_CONVERSATIONS = 3


@dataclass(frozen=True)
class Thresholds:
    """The least cosines over the whole sample and in one conversation, and the scale's error."""

    pooled: float
    conversation: float
    scale_error: float

    @classmethod
    def choose(cls, options: VerifyOptions, codec_loss: float) -> "Thresholds":
        low_precision = options.reference_dtype != "fp32"
        slack = BASE_SLACK + codec_loss + LOW_PRECISION_SLACK * low_precision
        pooled = options.min_cosine or 1 - slack
        # A codec loses much the same on every token, so a large loss is not multiplied.
        steady = 0 if options.min_cosine else max(codec_loss - MAX_MULTIPLIED_LOSS, 0)
        allowed = CONVERSATION_FACTOR * (1 - pooled - steady) + steady
        return cls(pooled, options.min_conversation_cosine or 1 - allowed, options.max_scale_error)

    def allowing(self, rounding: float, codec_loss: float) -> "Thresholds":
        """Loosen these for a slot that 16-bit arithmetic alone moves by `rounding`."""
        rounding = min(rounding, MAX_ROUNDING)
        return Thresholds(
            min(self.pooled, 1 - codec_loss - POOLED_ROUNDING_FACTOR * rounding),
            min(self.conversation, 1 - codec_loss - CONVERSATION_ROUNDING_FACTOR * rounding),
            self.scale_error,
        )

    def accept(self, fit: Fit) -> bool:
        """Whether one conversation with this fit would pass."""
        return fit.cosine >= self.conversation and abs(fit.scale - 1) <= self.scale_error


@dataclass(frozen=True)
class Slot:
    name: str  # a layer's id, PRE or POST
    expected: str  # the same, except that layer L is PRE
    subject: str  # how a sentence refers to it


def diagnose(slot: Slot, scores: Mapping[str, Score], thresholds: Thresholds) -> list[str]:
    """Describe one slot's faults. `scores` maps each conversation's description to its score."""
    pooled = pool(list(scores.values()))
    problems = {}
    for place, one in scores.items():
        if problem := _problem(slot, one, thresholds):
            problems[place] = problem + _onset(one)
    overall = _problem(slot, pooled, thresholds)
    if overall and len(problems) == len(scores):
        return [overall]
    if problems:
        faults = [f"in {place}, {problem}" for place, problem in problems.items()]
        more = len(faults) - NAMED_CONVERSATIONS
        if more > 0:
            rest = f"{slot.subject} is wrong in {more} more of the {len(scores)} compared"
            faults[NAMED_CONVERSATIONS:] = [rest]
        return faults
    cosine = pooled.fits[slot.expected].cosine
    if cosine < thresholds.pooled:
        return [
            f"{slot.subject} is near {_label(slot)}, but its mean cosine {cosine:.5f} is below "
            f"{thresholds.pooled:.5g}: other weights, a quantized engine, or rounding in a small "
            "sample or a 16-bit reference (see --sample and --min-cosine)"
        ]
    return []


def _problem(slot: Slot, score: Score, thresholds: Thresholds) -> str | None:
    own = score.fits[slot.expected]
    name, best = min(score.fits.items(), key=lambda item: item[1].distance)
    if best.distance < MIX_UP_MARGIN * own.distance and thresholds.accept(best):
        figures = f"cosine {best.cosine:.5f} against {own.cosine:.5f}"
        if abs(own.scale - 1) > thresholds.scale_error:
            figures += f", at {own.scale:.3g} times the magnitude"
        return f"{slot.subject} {_mix_up(slot, name)} ({figures})"
    if thresholds.accept(own):
        return None
    if own.cosine >= thresholds.conversation:
        size = f"{own.scale:.3g} times its magnitude"
        return f"{slot.subject} has the direction of {_label(slot)}, but {size}"
    hint = "nor is it any other state of this model"
    if name not in (slot.expected, EARLY, LATE, TWICE):
        hint = f"nearest is {slot_label(name)}, at {best.cosine:.5f}"
    return f"{slot.subject} does not match {_label(slot)} (cosine {own.cosine:.5f}; {hint})"


def _mix_up(slot: Slot, found: str) -> str:
    if found in (EARLY, LATE):
        other = "t + 1" if found == EARLY else "t - 1"
        return f"is shifted by a token: row t holds the state of token {other}"
    if found == TWICE:
        return "has had the final norm applied twice"
    if (slot.name, found) == (POST, PRE):
        return "is before the norm, and should be after it"
    if (slot.name, found) == (PRE, POST):
        return "is after the norm, and should be before it"
    both_layers = found.isdecimal() and slot.name.isdecimal()
    return f"holds {slot_label(found)}, not {slot.name if both_layers else _label(slot)}"


def _label(slot: Slot) -> str:
    sides = {PRE: "the model's, before the norm", POST: "the model's, after the norm"}
    return sides.get(slot.name, f"layer {slot.name}")


def _onset(score: Score) -> str:
    return f", first at token {score.first_bad_token}" if score.first_bad_token else ""
