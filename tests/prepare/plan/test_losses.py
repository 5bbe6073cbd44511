"""A job that would lose over 5% of an input stops after planning, unless that was asked for."""

import json

import pytest

import hsdump
from hsdump.jobs.stage import Worker
from support.commands import call
from support.data import write_jsonl
from support.plans import MAX_POSITIONS, ask, chat, tokens

BAD = {"messages": [{"role": "agent", "content": "Hello there."}]}


def good(count):
    return [chat(number) for number in range(count)]


@pytest.fixture
def plan(job, capsys):
    def run(rows, *flags, command="plan"):
        if rows is not None:
            job.write(rows)
        return call(capsys, command, *job.argv(*flags)[1:])

    return run


@pytest.mark.parametrize("command", ["plan", "run", "submit"])
def test_the_plan_is_written_and_no_engine_starts(job, plan, monkeypatch, command):
    monkeypatch.delattr(Worker, "run")
    for rows in ([*good(18), BAD, "{broken"], None):  # the same command stops again
        outcome = plan(rows, command=command)
        assert outcome.status == 1 and f"{job.input} loses 10.0% of its rows" in outcome.err
        assert f"1 for unknown_role. First at {job.input} row 18" in outcome.err
        assert "--dismiss bad_json goes on without them" in outcome.err
    assert hsdump.status(job.root).pending == 18 and not (job.root / "submissions").exists()
    config = hsdump.SubmitConfig if command == "submit" else hsdump.RunConfig
    with pytest.raises(hsdump.HsdumpError, match="over 5% of an input") as raised:
        getattr(hsdump, command)(config(output_dir=job.root))
    assert raised.value.exit_status == 1


def test_dismissing_enough_goes_on_and_the_report_is_printed_either_way(job, plan, capsys):
    outcome = plan([*good(17), BAD, BAD, "{broken"], "--json", "--dismiss", "bad_json")
    assert outcome.status == 1 and json.loads(outcome.out)["invalid"] == 3
    assert "bad_json" not in outcome.err
    assert call(capsys, "plan", "--output-dir", job.root, "--dismiss", "unknown_role").status == 0
    assert call(capsys, "submit", "--output-dir", job.root, "--dry-run").status == 0


def test_a_few_long_rows_count_by_their_tokens(plan):
    outcome = plan([*good(99), tokens([1] * (MAX_POSITIONS + 1))])
    assert (
        outcome.status == 1 and "% of its tokens" in outcome.err and "its rows" not in outcome.err
    )
    assert plan(None, "--max-seq-len", 2 * MAX_POSITIONS).status == 1  # the model's limit is lower
    assert plan(None, "--max-seq-len", 100).status == 0


def test_each_input_counts_alone(plan, tmp_path):
    small = write_jsonl(tmp_path / "small.jsonl", [chat("x"), BAD])
    outcome = plan(good(100), "--input-file", small)
    assert outcome.status == 1 and f"{small} loses 50.0%" in outcome.err


def test_a_row_counts_once_however_many_turns_it_has(plan):
    assert plan([*[ask(*["Q", "A"] * 5)] * 9, BAD], "--per-turn").status == 1


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ([*good(19), BAD], []),
        (good(5) * 2, ["--drop-duplicates"]),
        ([*good(5), chat("wrong", label=False)], []),
        ([*good(5), BAD], ["--limit", 5]),
        ([*good(195), *[BAD] * 5], ["--sample", 10]),
        ([*good(5), chat("x" * 2000)], ["--on-too-long", "truncate"]),
    ],
    ids=["exactly 5%", "duplicates", "marks", "limit", "sample", "truncation"],
)
def test_small_losses_and_those_that_were_asked_for_pass(plan, rows, flags):
    assert plan(rows, *flags).status == 0


def test_a_draw_notices_a_lossy_input(plan):
    assert "loses 10.0% of its rows" in plan([*good(90), *[BAD] * 10], "--sample", 10).err


def test_a_dump_that_has_begun_resumes_but_a_trial_excuses_nothing(job, plan):
    assert plan([*good(5), BAD, "{broken"], "--limit", 6, "--dismiss", "unknown_role").status == 0
    job.commit(0)
    assert plan(None, "--limit", 6).status == 0
    outcome = plan(None)
    assert outcome.status == 1 and "bad_json" in outcome.err and "unknown_role" not in outcome.err


def test_rows_that_a_forgotten_dismiss_would_withdraw_stop_the_job(job, plan):
    rows = [{"prompt": f"Why {n}?", "response": "Because.", "context": "Tides"} for n in range(3)]
    assert plan([*rows, *good(3)], "--dismiss", "unused_context").status == 0
    job.commit(0)
    assert plan(None).status == 1
    assert plan(None, "--dismiss", "unused_context").status == 0
    assert hsdump.status(job.root).dumped == 6
