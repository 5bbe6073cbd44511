"""Imported into a real vLLM worker, where it spoils the captured states as a file says."""

import os
from dataclasses import replace
from pathlib import Path

from hsdump_vllm import pipeline
from hsdump_vllm.families import CapturedModel

WINDOW, LARGE_STEP = 64, 100
_mend, _keep_reported = CapturedModel.mend, pipeline._keep_reported


class Planter:
    """`--worker-extension-cls` names this class, only to have the module imported."""


def _partial_sum(step, norm):
    """As if only large steps summed over the ranks: a tenth of a layer is missing in small ones."""
    if len(step.post) >= LARGE_STEP:
        return step
    return replace(step, aux=[step.aux[0], step.aux[1] - 0.1 * step.aux[0], *step.aux[2:]])


def _zeroed_window(step, norm):
    late = step.aux[-2].clone()
    for span in step.spans:
        late[span.first_row : span.first_row + max(span.count - WINDOW, 0)] = 0
    return replace(step, aux=[*step.aux[:-2], late, step.aux[-1]])


FAULTS = {
    "no norm": lambda step, norm: replace(step, post=step.aux[-1]),
    "doubled norm": lambda step, norm: replace(step, post=norm(step.post)),
    "normed already": lambda step, norm: replace(step, pre=step.post),
    "scale": lambda step, norm: replace(step, post=step.post * 1.125),
    "shifted row": lambda step, norm: replace(
        step, aux=[states.roll(1, 0) for states in step.aux], post=step.post.roll(1, 0)
    ),
    "shifted layers": lambda step, norm: replace(step, aux=[s.roll(1, 0) for s in step.aux]),
    "partial sum": _partial_sum,
    "zeroed window": _zeroed_window,
}

# The numbers that the model reports in place of the true ones. The stages meet at layer 4.
MISNUMBERINGS = {
    "early end of the first stage": {3: 4, 4: 3},
    "late start of the second stage": {5: 6, 6: 5},
}


def _fault():
    return Path(os.environ["PLANTED_FAULT"]).read_text()


def _misnumbered(decoder, found, number, *states):
    if _fault().startswith("late") == (decoder.start_layer > 0):
        number = MISNUMBERINGS.get(_fault(), {}).get(number, number)
    return _keep_reported(decoder, found, number, *states)


def _spoiled(self, step):
    step, fault = _mend(self, step), _fault()
    return FAULTS[fault](step, self.decoder.norm) if fault in FAULTS and step.spans else step


if "PLANTED_FAULT" in os.environ:
    CapturedModel.mend = _spoiled
    pipeline._keep_reported = _misnumbered
