"""Every format, direct and exported, through its trainer's own flag parser and loader."""

import json

import pytest

from support.data import token_rows, write_jsonl
from support.models import SMOL, tiny_model
from support.trainer_dumps import dump_rows, export_dump, hsdump_cli, saved_flags
from support.trainer_loaders import (
    LOADERS,
    check_seen,
    modelopt_recipe,
    specforge_config,
    through_specforge,
    through_speculators,
)

pytestmark = pytest.mark.slow  # importing a trainer takes seconds

CASES = [
    ("modelopt", "--layers eagle3", [2, 4, 5, "post"]),
    ("modelopt", "--layers dflash", [2, 3, 4, 5, 6, "post"]),
    ("modelopt", "--layers final", ["post"]),
    ("speculators", "--layers eagle3", [2, 4, 5, "pre"]),
    ("speculators", "--layers 6,3", [3, 6, "pre"]),
    ("specforge", "--layers 2,3,6", [2, 3, 6, "post"]),
    ("specforge", "--layers dflash --no-final-state", [2, 3, 4, 5, 6]),
    ("specforge-dflash", "--layers eagle3", [2, 4, 5]),
    ("eagle", "--layers final", ["post"]),
]


@pytest.fixture(params=["direct", "exported"])
def make(request, rows, shards, tmp_path):
    def made(format, *flags):
        root = tmp_path / "it's: a #dump"
        if request.param == "direct":
            return dump_rows(root, rows, "--format", format, *flags)
        return export_dump(shards, root, format, *flags)

    return made


@pytest.mark.parametrize(("format", "flags", "slots"), CASES)
def test_the_trainer_gets_the_states_that_it_expects(make, rows, format, flags, slots):
    root = make(format, *flags.split())
    check_seen(LOADERS[format](root), rows, tiny_model(dtype="float32"), slots)
    assert hsdump_cli("verify", root) == 0


def test_dspark_reads_the_final_state_of_dflash_files(make, rows):
    seen = through_specforge(make("specforge", "--layers", "dflash"), "training.strategy=dspark")
    check_seen(seen, rows, tiny_model(dtype="float32"), [2, 3, 4, 5, 6, "post"])


def test_speculators_fp8_backend_applies_our_scales(make, rows):
    root = make("speculators", "--layers", "eagle3", "--dtype", "fp8")
    seen = through_speculators(root)
    check_seen(seen, rows, tiny_model(dtype="float32"), [2, 4, 5, "pre"], tolerance=0.035)


@pytest.mark.parametrize(("format", "last"), [("speculators", "pre"), ("modelopt", "post")])
def test_fp8_shards_stay_fp8_where_the_trainer_reads_it(rows, tmp_path, format, last):
    root = export_dump(
        dump_rows(tmp_path / "fp8", rows, "--dtype", "fp8"), tmp_path / "out", format
    )
    dtype = json.loads((root / "dump.json").read_text())["dtype"]
    assert dtype == ("fp8" if format == "speculators" else "bf16")
    model = tiny_model(dtype="float32")
    check_seen(LOADERS[format](root), rows, model, [2, 4, 5, last], tolerance=0.035)
    assert hsdump_cli("verify", root, "--reference") == 0


def test_the_check_tells_a_neighbouring_layer(shards, rows, tmp_path):
    root = export_dump(shards, tmp_path / "out", "speculators", "--layers", "3")
    flags = root / "trainer_flags.txt"
    flags.write_text(flags.read_text().replace("--target-layer-ids 3", "--target-layer-ids 4"))
    with pytest.raises(AssertionError):
        check_seen(through_speculators(root), rows, tiny_model(dtype="float32"), [4, "pre"], 0.035)


def test_the_flags_carry_the_model_and_a_length_that_cuts_nothing(rows, tmp_path):
    source = dump_rows(tmp_path / "shards", rows, "--max-seq-len", 300)
    model = str(tiny_model(dtype="float32"))
    longest = max(len(row["input_ids"]) for row in rows)
    padded = longest + -longest % 16
    recipe = modelopt_recipe(export_dump(source, tmp_path / "a", "modelopt"))
    assert (recipe.model.model_name_or_path, recipe.training.training_seq_len) == (model, padded)
    assert recipe.eagle.eagle_export_rope_scaling["original_max_position_embeddings"] == padded
    config = specforge_config(export_dump(source, tmp_path / "b", "specforge"))
    teacher = str(tmp_path / "b/teacher")  # SpecForge cannot read a model without an index
    assert (config.model.target_model_path, config.data.max_length) == (teacher, 8192)
    flags = " ".join(saved_flags(export_dump(source, tmp_path / "c", "speculators")))
    assert f"--verifier-name-or-path {model} " in flags
    assert "--total-seq-len 8192 " in flags


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("format", "last"), [("modelopt", "post"), ("speculators", "pre"), ("specforge", "post")]
)
def test_the_plugin_writes_what_the_trainer_loads(smol_server, tmp_path, format, last):
    rows = token_rows(3, lengths=(14, 24))
    data, root = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "dump"
    files = ["--input-file", data, "--output-dir", root, "--max-seq-len", 512]
    assert hsdump_cli("run", "--model", SMOL, *smol_server.flags, *files, "--format", format) == 0
    # bf16 against float32; a neighbouring layer is off by more than 0.2.
    check_seen(LOADERS[format](root), rows, SMOL, [2, 15, 27, last], tolerance=0.06)
