"""The rule of the proof of the round, and its suspects. test_score.py has them on real vLLM."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hsdump.training.rounds.base import Variant
from hsdump.training.rounds.checkpoint import CannotProveError
from hsdump.training.rounds.proof import Prediction, judge
from hsdump.training.rounds.suspects import Suspect, usual_suspects

ROPE = {"rope_type": "default", "rope_theta": 5e5}
TRAINED = Variant((2, 15, 28), ROPE, (1, 3, 4), frozenset({"norm_before_fc"}), window=2048)
SERVED = np.arange(2000) % 4
LAYERS, VOCABULARY = (Suspect(name, f"other {name}", TRAINED) for name in ("layers", "vocabulary"))


def wrong_in(*rounds, gap=0.1, served=SERVED):
    differs = np.isin(np.arange(len(served)), [each for part in rounds for each in part])
    return Prediction(np.where(differs, (served + 1) % 4, served), np.where(differs, gap, -1))


def test_many_near_ties_are_rounding_unless_a_suspect_explains_them():
    rounding, mistake = range(100), range(100, 140)
    twin = wrong_in(range(8, 104))  # a setting that hardly matters is better only by chance
    assert judge("t", SERVED, [wrong_in(rounding), twin], [LAYERS]).status == "passed"
    proof = judge("t", SERVED, [wrong_in(rounding, mistake), wrong_in(rounding)], [LAYERS])
    assert (proof.status, proof.setting, proof.rounds_that_differ) == ("failed", "layers", 140)
    assert (proof.suspects[0].explained, proof.suspects[0].spoiled) == (40, 0)


@pytest.mark.parametrize("gap", [3.0, np.inf, np.nan])
def test_a_suspect_that_is_only_less_wrong_is_not_named(gap):
    trained, nearer = wrong_in(range(900), gap=gap), wrong_in(range(500), gap=gap)
    proof = judge("t", SERVED, [trained, nearer], [LAYERS])
    assert (proof.status, proof.setting) == ("failed", None)
    proof = judge("t", SERVED, [trained, nearer, wrong_in(range(9))], [LAYERS, VOCABULARY])
    assert proof.setting == "vocabulary"


def test_a_drafter_that_is_never_right_proves_nothing_unless_it_should_be():
    served = np.zeros(500, int)
    with pytest.raises(CannotProveError, match="only 0 rounds accepted"):
        judge("t", served, [wrong_in(served=served)], [])
    assert judge("t", served, [wrong_in(range(200), gap=3, served=served)], []).status == "failed"


def suspects_of(folder, d2t=(1, 2, 2), **changes):
    config = {"eagle_aux_hidden_state_layer_ids": [2, 15, 28], "sliding_window": 2048}
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5} | changes))
    save_file({"d2t": torch.tensor(d2t)}, folder / "model.safetensors")
    return {each.description: each.variant for each in usual_suspects(TRAINED, str(folder), 30)}


def test_the_usual_suspects_are_tried_whatever_the_folder_says(tmp_path):
    assert list(suspects_of(tmp_path)) == [
        "the layers 1,14,27 (off by one), not 2,15,28",
        "the layers 3,16,29 (off by one), not 2,15,28",
        "the layers 2,15,27 (vLLM's default), not 2,15,28",
        *(f"the RoPE base {base:,}, not base 500,000" for base in (5000, 50 * 10**6, 10**4, 10**6)),
        "norm_before_fc off",
        "norm_before_residual on",
        "norm_output on",
        "no window, not 2048",
        "no vocabulary map (d2t)",
    ]


def test_what_the_folder_says_differently_is_tried_alone_and_together(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 32.0}
    found = suspects_of(tmp_path, (4, 2, -1), rope_scaling=yarn, sliding_window=64).values()
    changes = {"rope": ROPE | yarn, "window": 64, "vocabulary": (4, 3, 1)}
    assert all(replace(TRAINED, **{name: value}) in found for name, value in changes.items())
    assert replace(TRAINED, **changes) in found
