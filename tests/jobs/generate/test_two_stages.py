"""Drawing prompts, and regenerating and dumping as one job. A stand-in writes the replies."""

import json
import re
import shutil
from collections import Counter

import pytest

import hsdump
from hsdump.jobs.watching import Monitor, render
from support.commands import call
from support.data import token_rows, write_jsonl
from support.generation import read_lines
from support.models import tiny_model
from support.stub_vllm import Stub, refusal

MIX = "--sample", 12, "--weights", "2,1"


@pytest.fixture
def stub():
    with Stub(str(tiny_model()), tokens=(*range(30, 40), 2)).serving() as server:
        yield server


@pytest.fixture
def inputs(tmp_path):
    """Two files, whose ids both begin at 0."""
    flags = []
    for seed, (name, count) in enumerate({"chat": 30, "code": 10}.items()):
        rows = token_rows(count, seed=seed)
        rows = [{"id": at, "input_ids": row["input_ids"]} for at, row in enumerate(rows)]
        flags += ["--input-file", write_jsonl(tmp_path / f"{name}.jsonl", rows)]
    return flags


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dump"


@pytest.fixture
def run(stub, inputs, root, capsys):
    line = "--model", tiny_model(), *inputs, "--output-dir", root, "--regenerate"
    line += "--engine", "transformers", "--base-url", stub.url, "--shard-size", "200KB"
    return lambda *flags, command="run": call(capsys, command, *line, "--skip-proofs", *flags)


def rows_by_status(capsys, root):
    lines = call(capsys, "status", root, "--rows").out.splitlines()
    found = Counter(json.loads(line)["status"] for line in lines)
    counts = hsdump.status(root).counts()
    assert all(found[name] == counts[name] for name in ("dumped", "pending", "invalid", "failed"))
    assert found.total() == counts["rows"]
    return dict(found)


def test_only_drawn_prompts_are_answered_and_a_larger_draw_adds_to_them(
    stub, inputs, tmp_path, capsys
):
    output = tmp_path / "own.jsonl"

    def generate(*flags):
        return call(capsys, "generate", *inputs, "-o", output, "--base-url", stub.url, *flags)

    assert generate(*MIX).status == 0 and stub.count == 12
    first = read_lines(output)
    assert Counter(line["hsdump"]["source"][-10:] for line in first) == {
        "chat.jsonl": 8,
        "code.jsonl": 4,
    }
    assert generate("--sample", 6, "--weights", "2,1").status == 2
    assert generate().status == 0 and stub.count == 40
    lines = read_lines(output)
    assert lines[:12] == first and len({line["id"] for line in lines}) == 40
    assert {line["id"] for line in lines} >= {"3", "code.jsonl:3"}

    assert generate("--overwrite", "--token-budget", 600).status == 0
    assert 500 < sum(line["loss_mask"].count(0) for line in read_lines(output)) <= 600
    line = "--model", tiny_model(), "--input-file", output, "--output-dir", tmp_path / "plan"
    assert call(capsys, "plan", *line).status == 0
    chosen = call(
        capsys, "select", tmp_path / "plan", "--source", "*code*", "--output-dir", tmp_path / "v"
    )
    from_code = sum("code" in line["hsdump"]["source"] for line in read_lines(output))
    assert from_code and f"Chose {from_code} of" in chosen.out


def test_copies_of_a_prompt_are_paid_for_once(command, stub):
    rows = [{"id": at, "input_ids": [5, at % 2, at], "loss_mask": [0, 0, 1]} for at in range(6)]
    assert len(command.lines("generate", rows, "--base-url", stub.url, "--drop-duplicates")) == 2


def test_status_accounts_for_every_row_through_both_stages(run, stub, root, capsys):
    async def fail_the_first(body):
        first.append(body["prompt"])
        return refusal(500, "oops") if body["prompt"] == first[0] else None

    assert run(*MIX, command="plan").status == 0 and not stub.count
    assert rows_by_status(capsys, root) == {"pending": 12}
    stub.before, first = fail_the_first, []
    outcome = run(*MIX, "--temperature", "0.6,1")
    assert outcome.status == 1 and "12 rows: 11 dumped, 0 pending" in outcome.out
    assert "Replies to 12 rows: 11 answered" in outcome.out and "1 failed, refused" in outcome.out
    assert rows_by_status(capsys, root) == {"dumped": 11, "failed": 1}

    stub.before = None
    assert call(capsys, "run", "--output-dir", root, "--skip-proofs").status == 0
    assert rows_by_status(capsys, root) == {"dumped": 12} and stub.count == 13
    replies = {row["id"]: row["input_ids"] for row in read_lines(root / "regenerated.jsonl")}
    assert {it["conversation_id"]: it["input_ids"].tolist() for it in hsdump.open(root)} == replies
    card = (root / "README.md").read_text()
    assert re.search(r"Regenerated +temperature 0.6,1.0, top_p 1.*thinking.*stop_tokens 2", card)
    chosen = call(capsys, "select", root, "--source", "*code*", "--output-dir", root.parent / "v")
    assert "Chose 4 of 12" in chosen.out


def test_shares_dump_once_all_have_regenerated(run, stub, root, capsys):
    def share(number):
        return run("--num-shards", 2, "--shard-id-step", 2, "--shard-id-begin", number)

    def screen():
        return render(Monitor(root).snapshot())

    assert "other shares have rows left" in share(0).err
    assert rows_by_status(capsys, root) == {"pending": 40}
    num_pending = hsdump.status(root).regenerated.pending
    assert 0 < num_pending < 40
    assert screen().startswith(f"Regenerating: {100 - num_pending * 2.5:.1f}% done")
    assert share(1).status == 0 and 0 < hsdump.status(root).dumped < 40
    assert screen().startswith("Dumping: ") and "Replies to 40 rows: 40 answered" in screen()
    assert share(0).status == 0
    assert rows_by_status(capsys, root) == {"dumped": 40} and stub.count == 40


def test_a_removed_file_of_replies_is_written_again_and_the_inputs_may_go(run, stub, root, capsys):
    assert run(*MIX).status == 0
    replies = root / "regenerated.jsonl"
    before = sorted(replies.read_text().splitlines())
    for path in replies, *root.parent.glob("*.jsonl"):
        path.unlink()
    shutil.rmtree(root / "shards")
    assert call(capsys, "run", "--output-dir", root, "--skip-proofs").status == 0
    assert sorted(replies.read_text().splitlines()) == before and stub.count == 12
    assert hsdump.status(root).dumped == 12


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (("--layers", "99"), 2, "99"),
        (("--max-seq-len", 60), 1, "--dismiss too_long goes on"),
        (("--regenerate-args", "--hf-token sesame"), 2, "give --hf-token after --"),
    ],
)
def test_what_would_spoil_the_dump_stops_the_job_before_any_reply(
    run, stub, flags, status, message
):
    outcome = run(*flags)
    assert (outcome.status, stub.count) == (status, 0)
    assert message in outcome.err and "sesame" not in outcome.err


def test_a_trial_projects_the_whole_inputs_bill(run, root):
    out = run(*MIX).out
    bill = out[out.index("This trial took 12 rows. The whole input's 40 would") :]
    assert re.search(r"regenerate +[\d.,]+ GPU-hours\n +dump +[\d.,]+ GPU-hours", bill)
    projected = int(re.search(r"([\d,]+) tokens", bill)[1].replace(",", ""))
    in_bf16 = float(re.search(r"bf16 +([\d.]+) MB", bill)[1]) * 1e6
    assert "The whole input" not in run().out
    whole = hsdump.status(root)
    assert projected == pytest.approx(whole.tokens, rel=0.25)
    assert in_bf16 / projected == pytest.approx(whole.bytes / whole.tokens, rel=0.1)
