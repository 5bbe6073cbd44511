"""One dump never holds the states of two sets of weights."""

import shutil

import pytest

import hsdump
from hsdump.common.weights import weights_revision
from support.data import dump_rows, token_rows, write_jsonl
from support.models import edited_model, tiny_model

ROWS = token_rows(4)


def tuned(folder, layer=3):
    """As after merging an adapter: one small matrix differs, and the final norm does not."""
    name = f"model.layers.{layer}.self_attn.v_proj.weight"
    return edited_model(tiny_model(), folder, lambda weights: weights[name].mul_(2))


def test_a_change_to_one_matrix_is_noticed_and_a_move_is_not(tmp_path):
    folders = [tiny_model(), *(tuned(tmp_path / str(layer), layer) for layer in range(8))]
    assert len({weights_revision(str(folder)) for folder in folders}) == 9
    moved = shutil.copytree(tiny_model(), tmp_path / "moved")
    assert weights_revision(str(moved)) == weights_revision(str(tiny_model()))


def test_only_the_hubs_snapshots_go_by_their_names(tmp_path):
    first, second = (tuned(tmp_path / str(n) / "snapshots" / "step-100", n) for n in (1, 2))
    assert weights_revision(str(first)) != weights_revision(str(second))
    assert weights_revision(str(tuned(tmp_path / "snapshots" / ("ab" * 20)))) == "ab" * 20


def test_a_dump_planned_without_weights_keeps_to_the_first_that_it_ran_on(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "model.safetensors").unlink()
    rows_file = write_jsonl(tmp_path / "rows.jsonl", ROWS[:2])
    hsdump.plan(hsdump.RunConfig(model=model, input_file=rows_file, output_dir=tmp_path / "dump"))
    shutil.copy(tiny_model() / "model.safetensors", model)
    assert dump_rows(tmp_path, ROWS[:2], model=model, engine="transformers").complete
    shutil.copy(tuned(tmp_path / "tuned") / "model.safetensors", model)
    with pytest.raises(hsdump.UsageError, match="the model's weights: files:"):
        dump_rows(tmp_path, ROWS, model=model, engine="transformers")
    assert len(hsdump.open(tmp_path / "dump")) == 2
