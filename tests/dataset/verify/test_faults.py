"""Each planted fault must be named, and --repair must make the next run redo only that."""

import json
import os
import shutil

import pytest
import torch

import hsdump
from hsdump.cli.main import main
from hsdump.common.weights import sampled_part
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from support.dumps import (
    ROWS,
    copy_dump,
    cut,
    dump_rows,
    edit_tensors,
    first_file,
    flip_bit,
    shared_dump,
)
from support.models import edited_model, tiny_model
from support.watching import snapshot

FORMATS = ["shards", "modelopt", "speculators"]
GLOBS = ["*.pt", "*.ckpt", "*.ckpt.gz", "*.safetensors", "*.json"]


def fill_token(value):
    def edit(tensors):
        for name in {"states", "hidden_states", "aux_hidden_states"} & tensors.keys():
            tensors[name][3] = value

    return lambda path: edit_tensors(path, edit)


def edit_ids(tensors):
    tensors["input_ids" if "input_ids" in tensors else "token_ids"][2] += 1


def drop_last_row(tensors):
    name = "states" if "states" in tensors else "hidden_states"
    tensors[name] = tensors[name][:-1].clone()


FAULTS = {
    "flipped bit": (lambda path: flip_bit(path, path.stat().st_size // 2), "fails the checksum"),
    "cut": (lambda path: cut(path, path.stat().st_size - 100), "is cut short"),
    "empty": (lambda path: cut(path, 0), "is cut short"),
    "missing": (os.remove, "is missing"),
    "nan": (fill_token(torch.nan), "holds NaN or infinity in layer 2 at token 3"),
    "infinity": (fill_token(-torch.inf), "holds NaN or infinity in layer 2 at token 3"),
    "zeros": (fill_token(0), "has only zeros at token 3"),
    "other ids": (lambda path: edit_tensors(path, edit_ids), "from the plan in the token ids"),
    "short states": (lambda path: edit_tensors(path, drop_last_row), "row"),
}


def state_files(root):
    return snapshot(root / "shards") | snapshot(root / "data") | snapshot(root / "hidden_states")


@pytest.mark.parametrize("format", [*FORMATS, "specforge", "specforge-dflash", "eagle"])
def test_a_sound_dump_passes(format, capsys):
    assert main(["verify", str(shared_dump(format))]) == 0
    output = capsys.readouterr().out
    assert "Checked 9 conversations" in output and "No faults." in output


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(format, fault, tmp_path, capsys):
    root, (plant, words) = copy_dump(tmp_path, format), FAULTS[fault]
    path = first_file(root)
    plant(path)
    assert main(["verify", str(root)]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("fault:")]
    assert str(path) in line and words in line.replace(str(path), "")
    assert not (root / "damaged").exists()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", ["flipped bit", "cut", "missing"])
def test_after_a_repair_a_run_redoes_only_the_damage(format, fault, tmp_path):
    root = copy_dump(tmp_path, format)
    path = first_file(root)
    FAULTS[fault][0](path)
    untouched = {p: was for p, was in state_files(root).items() if p != path}
    assert not hsdump.verify(root, repair=True).ok
    assert not [found for glob in GLOBS for found in (root / "damaged").rglob(glob)]
    assert len(hsdump.open(root)) == len(ROWS) - len(Plan(root).read_unit(0))
    assert dump_rows(root, format=format).complete
    assert hsdump.verify(root, reference=True).faults == []
    now = state_files(root)
    assert now.keys() == {*untouched, path} and untouched.items() <= now.items()


@pytest.mark.parametrize("dtype", ["fp16", "fp32", "fp8"])
def test_nan_is_found_in_every_type_and_the_largest_value_is_not_one(dtype, tmp_path):
    root = copy_dump(tmp_path, dtype=dtype)

    def plant(value):
        def edit(tensors):
            states = tensors["states"]
            number = torch.finfo(states.dtype).max if value is None else value
            states[5, 3, 7:9] = torch.tensor([number, -number]).to(states.dtype)

        edit_tensors(first_file(root), edit)
        return hsdump.verify(root).faults

    assert plant(None) == []
    assert "NaN or infinity in the last state before the norm at token 5" in plant(torch.nan)[0]


def two_passes(tmp_path, format):
    """A dump whose first unit lost a conversation to a NaN, and got it in a second pass."""

    def poison(weights):
        weights["model.embed_tokens.weight"][505] = torch.nan

    rows = [{**ROWS[0], "input_ids": [505, *ROWS[0]["input_ids"][1:]]}, *ROWS[1:3]]
    root, flags = tmp_path / "dump", {"format": format, "shard_size": "1MB"}
    dump_rows(root, rows, model=edited_model(tiny_model(), tmp_path / "model", poison), **flags)
    settings = json.loads((root / "dump.json").read_text())
    changes = {"revision": None, "model": str(tiny_model())}
    (root / "dump.json").write_text(json.dumps(settings | changes))
    for path in [root / "engine.json", *root.glob("engines/*")]:  # so that mended weights pass
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"revision": sampled_part(record["revision"])}))
    assert dump_rows(root, rows, **flags).complete
    assert len(Dump(root).format.passes(0)) == 2 and hsdump.verify(root).ok
    return root, lambda: dump_rows(root, rows, **flags)


@pytest.mark.parametrize("format", ["shards", "modelopt"])
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("spoil", [os.remove, lambda path: cut(path, 9)])
def test_a_unit_of_two_passes_is_redone_when_one_is_lost(format, number, spoil, tmp_path):
    root, run = two_passes(tmp_path, format)
    spoil(Dump(root).format.commit_path(0, number))
    assert not hsdump.verify(root, repair=True).ok
    assert spoil is os.remove or not Dump(root).survey().committed
    assert run().complete and hsdump.verify(root).ok and len(hsdump.open(root)) == 3


def test_a_damaged_marker_does_not_hide_a_damaged_file(tmp_path):
    root = copy_dump(tmp_path, "modelopt")
    cut(Dump(root).format.commit_path(0), 5)
    flip_bit(first_file(root), 9000)
    assert len(hsdump.verify(root, repair=True).set_aside) == 2
    assert dump_rows(root, format="modelopt").complete and hsdump.verify(root).ok


def test_a_second_repair_keeps_the_first_ones_file(tmp_path):
    root = copy_dump(tmp_path)
    for size in (10, 20):
        first_file(root).write_bytes(bytes(size))
        hsdump.verify(root, repair=True)
    assert sorted(path.stat().st_size for path in (root / "damaged").iterdir()) == [10, 20]


def test_a_shard_under_another_units_name_is_found(tmp_path):
    root = copy_dump(tmp_path)
    shutil.copy(Dump(root).format.commit_path(1), first_file(root))
    (fault,) = hsdump.verify(root).faults
    assert "unit-0000000.safetensors lists other conversations" in fault


def test_another_mask_than_the_plans_is_found(tmp_path):
    root = copy_dump(tmp_path)
    edit_tensors(first_file(root), lambda tensors: tensors["loss_mask"].fill_(1))
    (fault,) = hsdump.verify(root).faults
    assert "differs from the plan in the mask" in fault


@pytest.mark.parametrize(
    ("format", "name", "old", "new"),
    [
        ("shards", "dump.json", '"hidden_size": 128', '"hidden_size": 129'),
        ("shards", "dump.json", "    4,", "    3,"),
        ("shards", "engine.json", '"rms"', '"layer"'),
        ("modelopt", "dump.json", '"bf16"', '"fp16"'),
    ],
)
def test_a_wrong_record_does_not_cost_the_dump(format, name, old, new, tmp_path):
    root = copy_dump(tmp_path, format)
    (root / name).write_text((root / name).read_text().replace(old, new))
    result = hsdump.verify(root, repair=True)
    assert "no file agrees with dump.json, engine.json and plan/" in result.faults[-1]
    assert result.set_aside == []


@pytest.mark.parametrize("name", ["data-0000000.arrow", "state.json"])
def test_speculators_dataset_is_checked_and_rebuilt(name, tmp_path):
    root = copy_dump(tmp_path, "speculators")
    cut(root / name, (root / name).stat().st_size // 2)
    faults = hsdump.verify(root, repair=True).faults
    assert faults and all(name in fault for fault in faults)
    assert hsdump.verify(root).ok


def test_a_stray_file_that_the_trainer_would_load_is_named(tmp_path):
    root = copy_dump(tmp_path, "modelopt")
    torch.save(torch.zeros(3), root / "d2t.pt")
    (fault,) = hsdump.verify(root, repair=True).faults
    assert "d2t.pt is not in the plan" in fault and (root / "d2t.pt").exists()


def test_a_lost_plan_is_named(tmp_path):
    root = copy_dump(tmp_path)
    shutil.rmtree(root / "plan")
    result = hsdump.verify(root, repair=True)
    assert "restore plan/" in result.faults[0] and result.set_aside == []


@pytest.mark.parametrize(
    "flags",
    [["--sample-only"], ["--layers", "1,2"], ["--format", "modelopt"], ["--min-cosine", "2"]],
)
def test_a_wrong_call_exits_with_2(flags):
    assert main(["verify", str(shared_dump()), *flags]) == 2
