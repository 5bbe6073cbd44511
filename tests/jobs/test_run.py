"""`hsdump run` on the embedded engine."""

import asyncio
import json
import random
import time

import pytest
import torch

import hsdump
from hsdump.engines import selection
from hsdump.engines.transformers_engine import batch_by_length
from support.commands import call, row_statuses, state_files
from support.data import (
    assert_matches_transformers,
    dump_rows,
    random_tokens,
    token_row,
    token_rows,
    write_jsonl,
)
from support.lora import make_adapter
from support.models import MULTIMODAL, edited_model, tiny_model

NEWER = pytest.mark.slow  # these need Transformers 5, and the quick tier also runs on 4.57
ROWS = token_rows(12)


@pytest.fixture
def run(tmp_path, capsys):
    def run(*flags, rows=ROWS):
        places = "--input-file", write_jsonl(tmp_path / "rows.jsonl", rows), "--output-dir"
        usual = "--model", tiny_model(), "--engine", "transformers", "--shard-size", "128KiB"
        return call(capsys, "run", *places, tmp_path / "dump", *usual, *flags)

    return run


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "gemma2", "gpt2", "qwen3_moe", "qwen3_next"),
        *(pytest.param(f, marks=[NEWER] if f in ("qwen3_5", "gemma4") else []) for f in MULTIMODAL),
    ],
)
def test_states_and_the_derived_norm_match_transformers(tmp_path, family):
    rows = token_rows(4) + token_rows(4, seed=1, lengths=(1, 4), prefix=random_tokens(50))
    dump_rows(tmp_path, rows, model=tiny_model(family), engine="transformers", layers="8,0,3")
    assert hsdump.open(tmp_path / "dump").layers == [0, 3, 8]
    norm = json.loads((tmp_path / "dump" / "engine.json").read_text())["norm"]
    assert norm["kind"] == ("layer" if family == "gpt2" else "rms")
    assert_matches_transformers(tmp_path / "dump", rows)


def test_where_no_formula_fits_the_norm_both_states_are_stored(run, tmp_path, monkeypatch):
    monkeypatch.setattr("hsdump.store.states.norm.MAX_ERROR", -1)
    assert run().status == 0
    assert json.loads((tmp_path / "dump" / "engine.json").read_text())["norm"] is None
    assert_matches_transformers(tmp_path / "dump", ROWS)


@pytest.mark.parametrize(
    "flags",
    [["--no-final-state"], ["--layers", "final"], ["--dtype", "fp8"], ["--dtype", "int4"]],
    ids=str,
)
def test_other_selections(run, tmp_path, flags):
    assert run(*flags).status == 0
    assert ("hidden_states" in hsdump.open(tmp_path / "dump")[0]) == (flags != ["--no-final-state"])
    assert_matches_transformers(tmp_path / "dump", ROWS)


@pytest.mark.parametrize("format", ["shards", "modelopt"])
def test_a_rerun_dumps_only_what_is_new(run, tmp_path, format):
    root = tmp_path / "dump"
    assert "This run dumped 3 conversations" in run("--format", format, "--limit", 3).out
    assert "This run dumped 9 conversations" in run("--format", format).out
    before = state_files(root)
    grown = random.Random(0).sample(ROWS + token_rows(2, seed=1), 14)
    assert "This run dumped 2 conversations" in run("--format", format, rows=grown).out
    again = run("--format", format, rows=grown[::-1])
    assert again.status == 0 and "This run" not in again.out
    assert state_files(root).items() > before.items()
    assert_matches_transformers(root, grown)


def test_a_trial_stays_small_after_a_full_plan_and_takes_new_rows(run, tmp_path):
    run("--shard-size", 1, "--deadline", time.time() - 1)  # plans, and dumps nothing
    assert "This run dumped 2 conversations" in run("--limit", 2).out
    assert "This run dumped 2 conversations" in run("--limit", 2, rows=token_rows(5, seed=1)).out
    assert hsdump.open(tmp_path / "dump").by_id("s1-c1")


def test_shares_are_disjoint_and_cover_the_dump(run, tmp_path):
    assert run("--num-shards", 4, "--shard-id-step", 2).status == 0
    first = len(hsdump.open(tmp_path / "dump"))
    assert 0 < first < len(ROWS)
    rest = run("--num-shards", 2, "--shard-id-begin", 1)
    assert f"This run dumped {len(ROWS) - first} conversations" in rest.out


def test_other_settings_are_refused_by_name(run):
    run()
    outcome = run("--layers", "1,2", "--dtype", "fp16", "--model", tiny_model(seed=1))
    assert outcome.status == 2
    assert all(name in outcome.err for name in ("--layers: [2, 4, 5]", "--dtype", "weights"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input-file", "absent.jsonl"], "'absent.jsonl': no such file"),
        (["--model", "./absent/model"], "'./absent/model': there is no such folder"),
        (["--layers", "2,9"], "layer 9 is out of range; this model has 0 to 8"),
        (["--layers", "2,2"], "repeats a layer"),
        (["--layers", "eagel3"], "expected eagle3"),
        (["--format", "modelopt", "--dtype", "fp8"], "reads no fp8"),
        (["--format", "speculators", "--dtype", "int4"], "reads no int4"),
        (["--format", "speculators", "--no-final-state"], "needs the final state"),
        (["--shard-size", "big"], "--shard-size"),
        (["--temperature", "0.5"], "no effect without --regenerate"),
    ],
)
def test_a_wrong_call_is_one_message_and_writes_nothing(run, tmp_path, flags, message):
    outcome = run(*flags)
    (error,) = outcome.errors
    assert outcome.status == 2 and message in error
    assert not (tmp_path / "dump").exists()


def test_an_output_folder_that_cannot_be_made(run, tmp_path):
    outcome = run("--output-dir", tmp_path / "rows.jsonl" / "dump")
    (error,) = outcome.errors
    assert outcome.status != 0 and "rows.jsonl" in error


@pytest.mark.parametrize("rows", [[], [token_row("short", [5, 6])]], ids=["empty", "skipped"])
def test_a_run_that_dumps_nothing_never_exits_0(run, rows):
    assert run(rows=rows).status == 1


def test_invalid_rows_fail_the_run_only_under_strict(run):
    rows = [*ROWS[:2], {"id": "bad"}]
    flags = [], ["--dismiss", "empty"], ["--dismiss", "empty", "--strict"]
    assert [run(*each, rows=rows).status for each in flags] == [1, 0, 1]


def test_a_nan_fails_its_row_and_no_other(run, tmp_path, capsys):
    def plant(weights):
        weights["model.embed_tokens.weight"][505] = torch.nan

    model = edited_model(tiny_model(), tmp_path / "model", plant)
    outcome = run("--model", model, rows=[token_row("nan", [*random_tokens(20), 505]), *ROWS])
    assert outcome.status == 1 and "NaN" in outcome.err
    assert row_statuses(capsys, tmp_path / "dump")["nan"] == ("failed", "not_finite")
    assert len(hsdump.open(tmp_path / "dump")) == len(ROWS)


def test_a_checkpoint_that_lacks_weights_is_refused(run, tmp_path):
    model = edited_model(tiny_model(), tmp_path / "model", lambda w: w.pop("model.norm.weight"))
    outcome = run("--model", model)
    assert outcome.status == 2 and "model.norm.weight" in outcome.errors[0]


@NEWER
def test_a_model_that_loads_but_cannot_run_is_one_message(run):
    outcome = run("--model", tiny_model("gemma4", pad_token_id=None))
    assert outcome.status == 2 and "Transformers cannot run" in outcome.errors[0]


def test_after_the_deadline_nothing_starts(run, tmp_path):
    assert run("--deadline", time.time() - 1).status == 1
    assert not state_files(tmp_path / "dump")


def test_an_adapter_changes_the_states_and_is_a_setting(run, tmp_path):
    adapter = make_adapter(tiny_model(), tmp_path / "adapter")
    assert run("--lora", f"tuned={adapter}").status == 0
    assert_matches_transformers(tmp_path / "dump", ROWS)
    without = run()
    assert without.status == 2 and "--lora" in without.err


def test_auto_says_which_engine_it_took(run, monkeypatch):
    monkeypatch.setattr(selection, "visible_gpus", list)
    assert "Engine: transformers, since there is no GPU." in run("--engine", "auto").err


def test_run_works_inside_a_running_event_loop(tmp_path):
    async def notebook_cell():
        return dump_rows(tmp_path, ROWS, model=tiny_model(), engine="transformers")

    assert asyncio.run(notebook_cell()).conversations == len(ROWS)


def test_each_tensor_parallel_group_gets_an_engine():
    assert selection.gpu_groups(list("01234"), 2, None) == [["0", "1"], ["2", "3"]]
    assert selection.gpu_groups(list("0123"), 2, 1) == [["0", "1"]]
    with pytest.raises(hsdump.UsageError, match="needs 6 GPUs"):
        selection.gpu_groups(list("0123"), 2, 3)


def test_batches_keep_to_the_budget_and_pad_little():
    assert list(batch_by_length(dict(enumerate([50, 100, 95, 98, 400])), 200)) == [
        [4],
        [1, 3],
        [2],
        [0],
    ]
