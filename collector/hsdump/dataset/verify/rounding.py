"""How far a model's own 16-bit arithmetic takes its states from those in float32.

In a deep model, or one with experts, that can be more than any fixed threshold allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from tqdm import tqdm

from hsdump.common.model_facts import read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.dataset.verify.options import VerifyOptions
from hsdump.dataset.verify.reference_model import ReferenceModel
from hsdump.dataset.verify.scores import Score, pool, score


@dataclass(frozen=True)
class Recomputed:
    input_ids: torch.Tensor
    of_images: dict[str, torch.Tensor]
    states: dict[str, torch.Tensor]  # by slot, as computed in float32


def rounding_cosines(options: VerifyOptions, sample: Sequence[Recomputed]) -> dict[str, float]:
    """Each slot's mean cosine between the two precisions. No stored state has a say in it."""
    model = options.part(ModelOptions)
    dtype = "fp16" if read_model_facts(model).dtype == "fp16" else "bf16"
    rounding_model = ReferenceModel(options.model_copy(update={"reference_dtype": dtype}))
    scores: dict[str, list[Score]] = {}
    for exact in tqdm(sample, "Measuring rounding", disable=None, leave=False):
        rounded = rounding_model.states(exact.input_ids, **exact.of_images)
        for slot, states in exact.states.items():
            scores.setdefault(slot, []).append(score(rounded[slot], slot, {slot: states}))
    return {slot: pool(every).fits[slot].cosine for slot, every in scores.items()}
