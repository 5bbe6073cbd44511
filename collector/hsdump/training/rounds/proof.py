"""The proof of the round: vLLM must accept the drafts that the trainer's own model would make.

With greedy sampling a draft is accepted just when it is the reply's next token. So the trainer's
model, given the target's states of a reply, says how many drafts each round accepts.

Rounding changes some rounds too, in bf16 about as many as wrong layers do. So a count of the rounds
that differ decides nothing. A drafter fails if a suspect explains the rounds clearly better than
the trained settings, or if too many rounds differ where the trainer's model was in no doubt.
"""

import contextlib
import importlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from hsdump.training.rounds.base import Predictor, Variant
from hsdump.training.rounds.checkpoint import CannotProveError, Checkpoint
from hsdump.training.rounds.suspects import Suspect, usual_suspects

MAX_TOKENS = 8192  # that a predictor reads at once, since its masks are dense
CLEAR_GAP = 0.5  # between two logits: rounding does not change their order
MAX_CLEAR_SHARE = 0.02  # of the rounds may differ beyond rounding
MIN_EVIDENCE = 4.0  # standard deviations, for a suspect to explain the rounds better
MIN_ACCEPTING_ROUNDS = 20  # below this, a wrong setting could not show


@dataclass(frozen=True)
class ServedRounds:
    """One conversation, and the rounds in which vLLM wrote its reply."""

    ids: np.ndarray
    anchors: np.ndarray  # for each round, the index of the last token that the target had chosen
    accepted: np.ndarray


@dataclass(frozen=True)
class SuspectCounts:
    """How a suspect's predictions compare with those of the trained settings."""

    setting: str
    description: str
    rounds_that_differ: int
    beyond_rounding: int
    explained: int  # rounds that only the suspect predicts
    spoiled: int  # rounds that only the trained settings predict
    evidence: float  # explained less spoiled, in standard deviations of a fair coin


@dataclass(frozen=True)
class RoundProof:
    """The outcome of the proof of the round. Its counts are of the rounds that it compared."""

    status: Literal["passed", "failed", "skipped", "error"]
    reason: str = ""  # for any status but "passed"
    setting: str | None = None  # the one that explains a failure, if any does
    trainer: str | None = None
    rounds: int | None = None
    rounds_that_differ: int | None = None
    beyond_rounding: int | None = None
    served_length: float | None = None
    expected_length: float | None = None
    suspects: list[SuspectCounts] = field(default_factory=list)  # the likeliest first


class RoundProver:
    def __init__(self, checkpoint: Checkpoint, drafter: str, depth: int) -> None:
        """Load the trainer's model. `drafter` is the served folder, and `depth` the target's."""
        with _trainer_at_work():
            module = importlib.import_module(f"{__package__}.{checkpoint.trainer}")
            self._predictor: Predictor = module.load_predictor(checkpoint)
        self._trainer = checkpoint.trainer
        self._suspects = usual_suspects(self._predictor.trained, drafter, depth)
        self._variants = [self._predictor.trained, *(each.variant for each in self._suspects)]
        self.layers = sorted({layer for variant in self._variants for layer in variant.layers})

    def can_read(self, rounds: ServedRounds) -> bool:
        """Whether the conversation fits, or else all of it that the drafter's window reaches."""
        reach = self._predictor.reach or len(rounds.ids)
        return bool(len(rounds.ids) - max(rounds.anchors[0] - 1 - reach, 0) <= MAX_TOKENS)

    def prove(
        self, served: Sequence[ServedRounds], states: Iterable[torch.Tensor], num_drafts: int
    ) -> RoundProof:
        """`states` has each conversation's [tokens, `layers`, hidden]."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._predictor.model.to(device).eval()
        vocabularies = [torch.tensor(each.vocabulary, device=device) for each in self._variants]
        outcomes: list[list[torch.Tensor]] = [[] for _ in self._variants]
        with _trainer_at_work(), torch.no_grad():
            for rounds, own in zip(served, states, strict=True):
                own = own[-MAX_TOKENS:].to(device, torch.float32)
                for each in zip(outcomes, self._variants, vocabularies, strict=True):
                    outcome, variant, vocabulary = each
                    outcome.append(self._predict(rounds, own, num_drafts, variant, vocabulary))
        predictions = [Prediction(*torch.cat(each, 1).numpy(force=True)) for each in outcomes]
        accepted = np.concatenate([rounds.accepted for rounds in served])
        return judge(self._trainer, accepted, predictions, self._suspects)

    def _predict(
        self,
        rounds: ServedRounds,
        states: torch.Tensor,
        num_drafts: int,
        variant: Variant,
        vocabulary: torch.Tensor,
    ) -> torch.Tensor:
        """Return a Prediction's two rows. RoPE is relative, so a cut conversation starts at 0."""
        start, device = len(rounds.ids) - len(states), states.device
        ids, anchors, accepted = (
            torch.tensor(each, dtype=torch.long, device=device)
            for each in (rounds.ids[start:], rounds.anchors - start, rounds.accepted)
        )
        chosen = states[:, [self.layers.index(layer) for layer in variant.layers]].flatten(1)
        logits = self._predictor.logits(ids, chosen, anchors, num_drafts, variant)
        steps = torch.arange(num_drafts, device=device)
        is_wanted = vocabulary == ids[anchors[:, None] + 1 + steps, None]
        # How far the reply's token is ahead of all others. Below zero, the draft is another.
        wanted, others = (logits.where(kept, -math.inf).amax(2) for kept in (is_wanted, ~is_wanted))
        lead = wanted - others
        expected = (lead > 0).long().cumprod(1).sum(1)
        # What the logits lack for the served outcome: drafts accepted, and then one rejected.
        lack = torch.where(steps < accepted[:, None], -lead, lead)
        lack = lack.where(steps <= accepted[:, None], -math.inf)
        return torch.stack([expected.float(), lack.amax(1)])


@dataclass(frozen=True)
class Prediction:
    """For each round, what the trainer's model expects under one variant."""

    accepted: np.ndarray
    gap: np.ndarray  # by how much a logit would have to move for the round to go as it was served

    @property
    def num_beyond_rounding(self) -> int:
        return int((~(self.gap <= CLEAR_GAP)).sum())  # this counts NaN too


def judge(
    trainer: str, served: np.ndarray, predictions: Sequence[Prediction], suspects: Sequence[Suspect]
) -> RoundProof:
    """Decide, given the predictions of the trained settings and then of each suspect."""
    trained, *others = predictions
    differs = trained.accepted != served
    counts = [_count(*each, served, differs) for each in zip(suspects, others, strict=True)]
    counts.sort(key=lambda each: each.rounds_that_differ)
    allowed = max(MAX_CLEAR_SHARE * len(served), MIN_EVIDENCE)
    better = [each for each in counts if each.evidence >= MIN_EVIDENCE]
    cause = next((each for each in better if each.beyond_rounding <= allowed), None)
    status: Literal["passed", "failed"] = "failed"
    if cause:
        reason = f"vLLM serves the drafter with {cause.description}"
    elif better or trained.num_beyond_rounding > allowed:
        reason = (
            "vLLM drafts other tokens than the trainer's model, and no usual suspect explains it. "
            "Compare the served weights and config with the checkpoint's"
        )
    elif (served > 0).sum() < MIN_ACCEPTING_ROUNDS:
        raise CannotProveError(
            f"only {(served > 0).sum()} rounds accepted a draft, which is too few to compare"
        )
    else:
        status, reason = "passed", ""
    return RoundProof(
        status,
        reason,
        setting=cause.setting if cause else None,
        trainer=trainer,
        rounds=len(served),
        rounds_that_differ=int(differs.sum()),
        beyond_rounding=trained.num_beyond_rounding,
        served_length=1 + float(served.mean()),
        expected_length=1 + float(trained.accepted.mean(dtype=np.float64)),
        suspects=counts,
    )


def _count(
    suspect: Suspect, prediction: Prediction, served: np.ndarray, trained_differs: np.ndarray
) -> SuspectCounts:
    differs = prediction.accepted != served
    explained = int((trained_differs & ~differs).sum())
    spoiled = int((differs & ~trained_differs).sum())
    return SuspectCounts(
        suspect.setting,
        suspect.description,
        int(differs.sum()),
        prediction.num_beyond_rounding,
        explained,
        spoiled,
        evidence=round((explained - spoiled) / math.sqrt(max(explained + spoiled, 1)), 2),
    )


@contextlib.contextmanager
def _trainer_at_work() -> Iterator[None]:
    """Compiling for each length would take minutes, and stdout is for the report."""
    with torch.compiler.set_stance("force_eager"), contextlib.redirect_stdout(sys.stderr):
        yield
