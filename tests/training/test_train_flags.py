"""What `hsdump train` fills in, and what it refuses, before any trainer starts."""

import json
import shlex
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from hsdump.common.errors import UsageError
from hsdump.common.layers import resolve_layers
from hsdump.training.trainers import RUNNABLE_TRAINERS
from hsdump.training.trainers.hooks import replaced
from support.commands import call
from support.data import token_rows, write_jsonl
from support.models import tiny_model

IDS = "eagle.eagle_architecture_config.eagle_aux_hidden_state_layer_ids"
DFLASH_IDS = "dflash.dflash_architecture_config.target_layer_ids"


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(*flags):
        model, rows = (
            tiny_model(num_hidden_layers=12),
            write_jsonl(tmp_path / "r.jsonl", token_rows(3)),
        )
        files = "--input-file", rows, "--output-dir", tmp_path / "a dump"
        assert call(capsys, "plan", "--model", model, *files, *flags).status == 0
        return tmp_path / "a dump"

    return plan


@pytest.mark.parametrize(
    ("spec", "layers"),
    [
        ("eagle3,dflash", (2, 10, 18, 26, 33, 34)),
        ("EAGLE3, 7,18", (2, 7, 18, 33)),
        ("final,eagle3", (2, 18, 33)),
    ],
)
def test_presets_and_ids_join(spec, layers):
    assert resolve_layers(spec, 36) == layers


@pytest.mark.parametrize(
    ("layers", "line", "wanted"),
    [
        ("eagle3,dflash", "speculators", "--target-layer-ids 2 6 9 --data-path"),
        ("eagle3,dflash", "speculators --speculator-type=dspark", "ids 2 4 6 8 10 --"),
        ("eagle3", "speculators --speculator-type dflash", "ids 2 6 9 --"),
        ("1,5,7,11", "speculators", "ids 1 5 7 11 --"),
        ("eagle3", "speculators --draft-vocab-size 9 --save-path o", "/o/from-hsdump/d2t-9.npy"),
        ("eagle3,dflash", "modelopt", f"{IDS}=[1,5,8]"),
        ("eagle3,dflash", "modelopt --config general/dspark", f"{DFLASH_IDS}=[1,3,5,7,9]"),
        ("final", "modelopt", "use_aux_hidden_state=false"),
        ("eagle3", "modelopt", "training.answer_only_loss=true"),
        ("eagle3", "specforge training.seed=1 --plan", "--plan data.hidden_states_path="),
    ],
)
def test_a_dry_run_prints_the_trainers_arguments(plan, capsys, tmp_path, layers, line, wanted):
    root, (trainer, *words) = plan("--layers", layers), line.split()
    before = sorted(tmp_path.rglob("*"))
    outcome = call(capsys, "train", trainer, root, "--dry-run", "--", *words)
    printed = " ".join(shlex.split(outcome.out))
    assert outcome.status == 0 and wanted in printed and str(root) in printed
    assert (
        str(tiny_model(num_hidden_layers=12)) in printed and sorted(tmp_path.rglob("*")) == before
    )


def test_the_trainers_config_file_is_heeded(plan, capsys, tmp_path):
    values = {"speculator_type": "xpress", "data": {"total_seq_len": 64}}
    (tmp_path / "run.yaml").write_text(json.dumps({"train": values}))
    words = "train", "speculators", plan("--layers", "eagle3,dflash"), "--dry-run", "--"
    printed = call(capsys, *words, "--config", "run.yaml").out
    assert "ids 2 4 6 8 10 --" in printed and "--total-seq-len" not in printed


@pytest.mark.parametrize(
    ("flags", "line", "message"),
    [
        ("--layers dflash", "speculators", "has no layer 9"),
        ("--layers final", "speculators", "has no layer 2"),
        ("", "speculators --target-layer-ids 2 7", "--layers 2,6,7,9"),
        ("", "speculators --target-layer-ids 6 2", "must ascend"),
        ("", "speculators --target-layer-ids x", "whole numbers"),
        ("", "speculators --draft-vocab-size 513", "1 to 512 tokens"),
        ("", "speculators --data-path other", "leave out --data-path"),
        ("", "speculators --config absent.yaml", "cannot read the trainer's config"),
        ("--no-final-state", "speculators", "after the norm"),
        ("", "speculators --from-pretrained ./absent", "cannot read"),
        ("--no-final-state", "modelopt", "after the norm"),
        ("", "modelopt --config dflash", "has no layer 4"),
        ("", f"modelopt {IDS}=[2,6,9]", "has no layer 3"),
        ("", "specforge training.strategy=dspark", "has no layer 4"),
        ("", "specforge training.strategy=peagle", "not peagle"),
        ("--layers 1,2", "specforge", "reads three layers"),
        (
            "--layers dflash",
            "specforge training.strategy=dflash model.draft_num_hidden_layers=1",
            "layer 7",
        ),
        ("", "specforge model.draft_model_config=draft.json", "has no layer 1"),
        ("", "specforge", "holds no states yet"),
    ],
)
def test_what_cannot_work_is_refused_before_the_trainer_starts(
    plan, capsys, tmp_path, flags, line, message
):
    draft = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 5, 8]}}
    (tmp_path / "draft.json").write_text(json.dumps(draft))
    trainer, *words = line.split()
    outcome = call(capsys, "train", trainer, plan(*flags.split()), "--", *words)
    assert outcome.status == 2 and message in outcome.err


def test_a_missing_or_untested_trainer_gets_its_install_line(plan, capsys, monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    root = plan()
    for version, says in (missing, "error: modelopt is not"), (lambda _: "9.9", "9.9 is untested"):
        monkeypatch.setattr("hsdump.training.train.metadata.version", version)
        printed = call(capsys, "train", "modelopt", root).err
        assert says in printed and "pip install 'hsdump[modelopt]'" in printed


def test_each_trainer_has_an_extra_with_its_tested_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, trainer in RUNNABLE_TRAINERS.items():
        assert (
            f"{trainer.distribution}=={trainer.version}" in project["optional-dependencies"][name]
        )


def test_a_hook_that_a_trainer_lacks_stops_with_a_message():
    with pytest.raises(UsageError, match=r"has no json\.absent"), replaced(json, absent=None):
        pass


def test_a_key_is_not_printed(plan, capsys):
    outcome = call(
        capsys, "train", "specforge", plan(), "--dry-run", "--", "tracking.wandb_key=SECRET"
    )
    assert outcome.status == 0 and "SECRET" not in outcome.out + outcome.err


def test_modelopt_compiles_nothing_on_a_cpu(plan, capsys, monkeypatch):
    monkeypatch.setattr("hsdump.training.trainers.on_cpu.has_accelerator", lambda: False)
    words = "train", "modelopt", plan("--layers", "eagle3,dflash"), "--dry-run", "--"
    assert "eagle.eagle_use_torch_compile=false" in call(capsys, *words).out
    assert "eagle." not in call(capsys, *words, "--config", "dflash").out


def test_modelopt_pads_to_the_longest_conversation(plan, capsys):
    longest = max(len(row["input_ids"]) for row in token_rows(3))
    words = "train", "modelopt", plan("--layers", "eagle3,dflash"), "--dry-run", "--"
    printed = call(capsys, *words).out
    assert f"training_seq_len={longest} " in printed and f"position_embeddings={longest}" in printed
    printed = call(capsys, *words, "--config", "dflash", "dflash.dflash_block_size=25").out
    assert f"training_seq_len={longest + -longest % 25} " in printed


@pytest.mark.parametrize(
    "line",
    [
        "speculators --speculator-type xpress",
        "speculators --speculator-type dspark --markov-head-type rnn",
        "specforge training.strategy=domino",
        "modelopt --config dflash dflash.dflash_architecture_config.projector_type=domino",
    ],
)
def test_what_vllm_cannot_serve_is_said_before_the_start(plan, capsys, line):
    trainer, *words = line.split()
    outcome = call(capsys, "train", trainer, plan("--layers", "dflash"), "--dry-run", "--", *words)
    assert outcome.status == 0 and "vLLM cannot serve" in outcome.err


def test_a_dry_run_imports_no_trainer(plan):
    script = """
import sys
from hsdump.cli.main import main
names = "speculators", "modelopt", "specforge"
sys.modules |= dict.fromkeys(names)
sys.exit(any(main(["train", name, sys.argv[1], "--dry-run"]) for name in names))
"""
    subprocess.run([sys.executable, "-c", script, plan()], check=True)


def test_a_config_that_is_no_yaml_is_refused_with_its_line(plan, capsys, tmp_path):
    (tmp_path / "run.yaml").write_text("data:\n\ttotal_seq_len: 64\n")
    words = "train", "speculators", plan(), "--dry-run", "--", "--config", "run.yaml"
    (error,) = call(capsys, *words).errors
    assert "run.yaml" in error and r"'\t'" in error and "line 2" in error
