"""One dump never holds the states of two sets of weights."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import hsdump
from hsdump.common.weights import same_weights, sampled_part, weights_revision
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


def flip_a_bit(path, at=-1000):
    """Change a byte in place, and put the file's time back, as `rsync --inplace -t` would."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(at, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "more/weights.safetensors", "own.py", "hf_quant_config.json"]
)
def test_one_bit_of_any_file_that_decides_the_states_is_noticed(tmp_path, name):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "more").mkdir()
    for other in "more/weights.safetensors", "own.py", "hf_quant_config.json", "notes.txt":
        (model / other).write_bytes(b" " * 2000)
    index = {"weight_map": {"a": "model.safetensors", "b": "more/weights.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    (model / "config.json").write_text(json.dumps({"auto_map": {"AutoModel": "own.Model"}}))
    before = weights_revision(str(model))
    flip_a_bit(model / "notes.txt")
    assert weights_revision(str(model)) == before
    flip_a_bit(model / name)
    after = weights_revision(str(model))
    assert sampled_part(after) == sampled_part(before) and not same_weights(after, before)


def as_released(root):
    """Cut the dump's revisions down to what release 0.1 recorded."""
    for path in [root / "dump.json", root / "engine.json", *root.glob("engines/*")]:
        record = json.loads(path.read_text())
        revision = None if path.parent.name == "engines" else sampled_part(record["revision"])
        path.write_text(json.dumps(record | {"revision": revision}))
        if not revision:
            path.rename(path.with_stem("0" * 16))


@pytest.mark.parametrize("was_released", [False, True])
def test_a_dump_refuses_weights_that_differ_by_a_bit(tmp_path, was_released):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    options = {"model": model, "engine": "transformers"}
    dump_rows(tmp_path, ROWS[:2], **options)
    if was_released:  # then its first resume records the full hash
        as_released(tmp_path / "dump")
    hsdump.select(hsdump.SelectConfig(dumps=tmp_path / "dump", output_dir=tmp_path / "view"))
    assert dump_rows(tmp_path, ROWS[:3], **options).complete
    assert len(hsdump.open(tmp_path / "view")) == 2 and hsdump.verify(tmp_path / "dump").ok

    dump_rows(tmp_path / "other", token_rows(1, seed=1), **options)
    both = [tmp_path / "dump", tmp_path / "other" / "dump"]
    hsdump.select(hsdump.SelectConfig(dumps=both, output_dir=tmp_path / "merged"))
    assert len(hsdump.open(tmp_path / "merged")) == 4

    flip_a_bit(model / "model.safetensors")
    with pytest.raises(hsdump.UsageError, match=r"weights: .?files:"):
        dump_rows(tmp_path, ROWS, **options)
    assert len(hsdump.open(tmp_path / "dump")) == 3


def test_another_node_or_a_later_command_reads_the_weights_no_more(tmp_path, monkeypatch):
    model, size = shutil.copytree(tiny_model(), tmp_path / "model"), 64 << 20
    os.truncate(model / "model.safetensors", size)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    rows_file = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    hsdump.plan(hsdump.RunConfig(model=model, input_file=rows_file, output_dir=tmp_path / "dump"))
    script = (
        "import pathlib, psutil, sys; from hsdump.common import weights; "
        "weights.recall_hashes(pathlib.Path(sys.argv[2])); "
        "print(weights.weights_revision(sys.argv[1]), psutil.Process().io_counters().read_chars)"
    )

    def reads_in_full(cache, dump):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        command = [sys.executable, "-c", script, model, tmp_path / dump]
        revision, num_read = subprocess.check_output(command, text=True).split()
        assert revision == json.loads((tmp_path / "dump/dump.json").read_text())["revision"]
        return int(num_read) > size

    assert not reads_in_full("first", "no dump")
    assert not reads_in_full("second", "dump")
    assert reads_in_full("third", "no dump")
