"""The interface of a predictor: a trainer's own model, which says what each round will draft."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hsdump.training.trainers.hooks import replaced

# vLLM's names for the norms that an EAGLE-3 config can turn on.
RESIDUAL_NORM, OUTPUT_NORM = "norm_before_residual", "norm_output"
INPUT_NORM, LAYER_NORMS = "norm_before_fc", "fc_norm"
NORMS = RESIDUAL_NORM, OUTPUT_NORM, INPUT_NORM, LAYER_NORMS


@dataclass(frozen=True)
class Variant:
    """The settings that change a drafter's drafts without changing the shapes of its weights."""

    layers: tuple[int, ...]
    rope: dict[str, Any]  # `rope_parameters`, as Transformers has them
    vocabulary: tuple[int, ...]  # the target's id of each draft token
    norms: frozenset[str] | None = None  # those of NORMS that are on; None for DFlash
    window: int | None = None


class Predictor(ABC):
    """A trainer's model of a drafter, in float32."""

    model: torch.nn.Module
    trained: Variant
    reach: int | None = None  # how many tokens back a draft can depend on, if that is limited

    @abstractmethod
    def logits(
        self,
        ids: torch.Tensor,
        states: torch.Tensor,
        anchors: torch.Tensor,
        num_drafts: int,
        variant: Variant,
    ) -> torch.Tensor:
        """Return the logits [rounds, num_drafts, draft vocabulary] of rounds in one conversation.

        `states` [tokens, layers * hidden] are the target's. A round's anchor is the index of the
        last token that the target has chosen. Each draft is made as if those before it were right.
        At least `num_drafts` tokens follow every anchor.
        """


def vocabulary_of(d2t: torch.Tensor | None, size: int) -> tuple[int, ...]:
    """Convert a drafter's mapping, in which target id = draft id + d2t[draft id]."""
    return tuple(range(size) if d2t is None else (d2t + torch.arange(len(d2t))).tolist())


def with_rope(owner: Any, rope: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Replace `owner.rotary_emb`, which is one of Transformers' own."""
    own = owner.rotary_emb
    config = copy.copy(own.config)
    config.rope_parameters = dict(rope)
    return replaced(owner, rotary_emb=type(own)(config).to(own.inv_freq.device))


@contextlib.contextmanager
def residual_norm(layer: Any, is_on: bool) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yield what to apply to the input of an EAGLE-3 layer that has no RESIDUAL_NORM itself."""
    nothing = torch.nn.Identity()
    outside, inside = (layer.hidden_norm, nothing) if is_on else (nothing, layer.hidden_norm)
    with replaced(layer, hidden_norm=inside):
        yield outside
