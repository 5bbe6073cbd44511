"""Each kind of wrong state, planted in real vLLM, stops a run before its first conversation."""

import json
import os
from pathlib import Path

import pytest
import torch

import hsdump
from support.commands import call, row_statuses
from support.data import assert_matches_transformers, token_rows, write_jsonl
from support.models import tiny_model
from support.servers import SMALL_GPU_CACHE, serve

pytestmark = pytest.mark.vllm
ROWS = token_rows(2) + token_rows(1, seed=1, lengths=(100, 100))
ON_GPU = torch.cuda.is_available()
TWO_STAGES = pytest.mark.skipif(ON_GPU, reason="on one GPU the server has one pipeline stage")


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    (fault := tmp_path_factory.mktemp("planted") / "fault").touch()
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1])])
    flags = ["--skip-tokenizer-init", "--max-model-len", 512]
    flags += SMALL_GPU_CACHE if ON_GPU else ["--pipeline-parallel-size", 2]
    flags += ["--worker-extension-cls", "support.planting.Planter"]
    with serve(
        tiny_model(), *flags, env={"PYTHONPATH": path, "PLANTED_FAULT": str(fault)}
    ) as server:
        yield server, fault


@pytest.fixture
def run(planted, tmp_path, capsys):
    def run(fault, *flags):
        server, file = planted
        file.write_text(fault)
        places = "--input-file", write_jsonl(tmp_path / "rows.jsonl", ROWS), "--output-dir"
        command = "run", "--model", server.model, *server.flags, *places, tmp_path / "dump"
        return call(capsys, *command, *flags)

    return run


@pytest.mark.parametrize(
    ("fault", "proof", "cause"),
    [
        ("no norm", "head", "lacks the final norm"),
        ("doubled norm", "head", "applied twice"),
        ("normed already", "head", "normed already"),
        ("scale", "head", "a scale of about 1.1"),
        ("shifted row", "head", "rows are shifted"),
        ("shifted layers", "head", "rows are shifted"),
        ("partial sum", "step", "partial sum"),
        ("zeroed window", "row", "only for a window"),
        pytest.param("early end of the first stage", "layer", "layer 4 differs", marks=TWO_STAGES),
        pytest.param("late start of the second stage", "layer", "layer 5 diff", marks=TWO_STAGES),
    ],
)
def test_a_proof_stops_the_run_and_names_the_cause(run, tmp_path, fault, proof, cause):
    stopped = run(fault)
    assert stopped.status == 1 and f"fails the proof of the {proof}" in stopped.errors[0]
    assert cause in stopped.errors[0] and hsdump.status(tmp_path / "dump").dumped == 0
    assert not (tmp_path / "dump" / "engine.json").exists()


def test_the_dump_records_passed_and_skipped_proofs(run, tmp_path, capsys):
    assert run("", "--limit", 1).status == run("", "--skip-proofs").status == 0
    assert_matches_transformers(tmp_path / "dump", ROWS)
    shown = json.loads(call(capsys, "info", tmp_path / "dump", "--json").out)["proofs"]
    passed, skipped = sorted(shown, key=lambda proofs: proofs["skipped"])
    assert passed["head"] <= passed["head_tolerance"] and passed["step"] <= passed["step_tolerance"]
    assert ON_GPU or passed["layer"] == 0
    assert skipped["skipped"] and "skipped (vLLM" in call(capsys, "info", tmp_path / "dump").out


def test_no_zero_row_is_written_even_without_the_proofs(run, tmp_path, capsys):
    assert run("zeroed window", "--skip-proofs").status == 1
    assert row_statuses(capsys, tmp_path / "dump")["s1-c0"] == ("failed", "all_zero")
