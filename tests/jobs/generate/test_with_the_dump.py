"""Where generating meets dumping, on real vLLM."""

import json
import sys

import psutil
import pytest

import hsdump
from hsdump.cli.main import main
from support.commands import call
from support.data import token_rows, verify_strictly, write_jsonl
from support.generation import read_lines
from support.models import SMOL
from support.watching import WAIT_SECONDS, kill_all, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def test_run_regenerate_dumps_the_sampled_tokens(tmp_path, smol_server, capsys):
    rows = [{"name": name, "ask": f"Tell me about {name}"} for name in ("rain", "snow", "fog")]
    source, dump = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "dump"
    line = ["run", "--model", SMOL, *smol_server.flags, "--input-file", str(source)]
    line += ["--output-dir", str(dump), "--id-column", "name", "--prompt-column", "ask"]
    line += ["--regenerate", "--max-tokens", "4", "--n", "2", "--limit", "2"]
    assert main([*line, "--deadline", "0s"]) == 1
    assert main(line) == 0
    written = (dump / "regenerated.jsonl").read_bytes()
    expected = {row["id"]: row for row in map(json.loads, written.splitlines())}
    items = {item["conversation_id"]: item for item in hsdump.open(dump)}
    assert items.keys() == expected.keys() == {"rain:s0", "rain:s1", "snow:s0", "snow:s1"}
    for name, item in items.items():
        assert item["input_ids"].tolist() == expected[name]["input_ids"]
        assert item["loss_mask"].tolist() == expected[name]["loss_mask"]
    assert main(line) == 0
    assert (dump / "regenerated.jsonl").read_bytes() == written
    assert main([*line, "--temperature", "0.5"]) == 2
    assert "--temperature: 1.0 then, 0.5 now" in capsys.readouterr().err


@pytest.mark.extended
def test_a_server_of_its_own_that_dies_while_generating_costs_no_row(smol_files, tmp_path):
    rows = [{"id": str(count), "prompt": f"Count to {count}."} for count in range(100, 108)]
    dump, log = tmp_path / "dump", tmp_path / "log"
    line = [sys.executable, "-m", "hsdump", "run", "--model", SMOL, "--output-dir", dump]
    line += ["--input-file", write_jsonl(tmp_path / "in.jsonl", rows), "--max-seq-len", "128"]
    line += ["--regenerate", "--max-tokens", "8", "--max-inflight", "1"]
    replies = dump / "regenerated.jsonl"
    with log.open("wb") as sink, psutil.Popen(line, stdout=sink, stderr=sink) as run:
        try:
            wait_until(
                lambda: run.poll() is not None or (replies.exists() and replies.stat().st_size)
            )
            kill_all(run.children())
            assert run.wait(WAIT_SECONDS) == 0, log.read_text()
        finally:
            if run.poll() is None:
                run.kill()
    assert log.read_text().count("Starting vLLM") == 3
    assert sorted(row["id"] for row in read_lines(replies)) == [row["id"] for row in rows]
    result = verify_strictly(dump)
    assert (result.faults, result.num_compared) == ([], len(rows))


def test_a_stock_server_is_refused_for_a_dump(tmp_path, thinker, thinker_model, capsys):
    rows = write_jsonl(tmp_path / "in.jsonl", token_rows(2))
    places = "--input-file", rows, "--output-dir", tmp_path / "dump", "--channel-dir", tmp_path
    outcome = call(capsys, "run", "--model", thinker_model, *thinker.flags, *places)
    (error,) = outcome.errors
    assert outcome.status == 2 and "Start the server with `hsdump serve`" in error
    assert hsdump.status(tmp_path / "dump").pending == 2
