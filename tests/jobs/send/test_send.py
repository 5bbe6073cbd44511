"""`send` in a folder that it, or ModelOpt's script, has begun."""

import contextlib
import json
import shutil

import pytest
import torch

from support.commands import call
from support.data import token_row, write_jsonl
from support.dumps import copy_dump, cut
from support.faulty_server import WIDTH, FaultyServer
from support.masks import TRL_TEMPLATES
from support.models import tiny_model
from support.plans import chat, save_model
from support.servers import serve_app
from support.spoiling import contents
from support.twin_chats import AGAIN, ANSWER, ASK, LAST

ROWS = [chat(f"Answer number {number}.") for number in range(3)]


@pytest.fixture
def send(tmp_path, capsys):
    tokenizer = save_model(tmp_path / "tokenizer")

    def send(rows=ROWS, seed=0, root=tmp_path / "out", flags=(), **info):
        server = FaultyServer(tiny_model(seed=seed), tmp_path / "channel" / "default", **info)
        with contextlib.ExitStack() as stack:
            return call(
                capsys,
                *("send", "--base-url", stack.enter_context(serve_app(server.app()))),
                *("--input-file", write_jsonl(tmp_path / "in.jsonl", rows), "--output-dir", root),
                *("--channel-dir", tmp_path / "channel", "--model-card", tokenizer, *flags),
            )

    return send


@pytest.fixture
def first(tmp_path):
    return tmp_path / "out" / "train-00001-00001" / "00000000.pt"


def write_as_modelopt(path, name="00000000", num_layers=3):
    path.parent.mkdir(parents=True, exist_ok=True)
    states = {"hidden_states": torch.ones(12, WIDTH), "input_ids": torch.arange(12)}
    states["aux_hidden_states"] = torch.ones(12, num_layers * WIDTH)
    torch.save(states | {"conversation_id": name}, path)


def test_a_folder_that_modelopt_began_is_continued(send, first):
    write_as_modelopt(first)
    before = first.read_bytes()
    assert send().out.startswith("3 rows: 2 dumped, 1 dumped before.")
    assert send().out.startswith("3 rows: 3 dumped before.") and first.read_bytes() == before


SPOILS = {
    "cut": lambda path: cut(path, path.stat().st_size // 2),
    "text": lambda path: path.write_text("mine"),
    "swapped": lambda path: shutil.copy(path.with_stem("00000001"), path),
    "another id": lambda path: write_as_modelopt(path, name="other"),
    "other layers": lambda path: write_as_modelopt(path, num_layers=2),
}


@pytest.mark.parametrize("spoil", SPOILS)
def test_a_file_that_does_not_hold_its_row_is_neither_counted_nor_replaced(send, first, spoil):
    assert send().status == 0
    sound = first.read_bytes()
    SPOILS[spoil](first)
    before, refused = first.read_bytes(), send()
    assert (refused.status, first.read_bytes()) == (1, before)
    assert str(first) in refused.err and "Move it away" in refused.err
    first.unlink()
    assert send().status == 0 and first.read_bytes() == sound


def test_numbered_rows_of_another_input_are_not_taken_for_dumped(send):
    send()
    other = send(ROWS[::-1])
    assert other.status == 1 and other.out.startswith("3 rows: 1 dumped before, 2 failed.")


def test_a_lost_record_comes_back_only_for_the_same_model(send, tmp_path):
    send(ROWS[:2])
    record = json.loads((path := tmp_path / "out" / "hsdump-send.json").read_text())
    path.unlink()
    assert send(seed=1).status == 2 and not path.exists()
    assert send().status == 0 and json.loads(path.read_text()) == record


def test_a_dump_of_run_is_refused(send, tmp_path):
    before = contents(root := copy_dump(tmp_path, "modelopt"))
    assert send(root=root).status == 2 and contents(root) == before


def test_a_row_of_4000_tokens_is_dumped_and_notes_are_printed(send):
    thought = chat("Yes.")
    thought["messages"][1]["reasoning_content"] = "Is it?"
    sent = send([token_row("long", [7] * 4000), thought], max_model_len=8193)
    assert sent.out.startswith("2 rows: 2 dumped.")
    assert "In 1 row: " in sent.out and "reasoning" in sent.out and "in.jsonl, row 1" in sent.out


def test_rows_are_left_out_and_split_as_in_a_plan(send, tmp_path):
    rows = [{"messages": [ASK, ANSWER, AGAIN, LAST]}, chat("Wrong answer.", label=False)]
    qwen3 = "--chat-template", TRL_TEMPLATES / "qwen3.jinja"
    for outcome in ("dumped", "dumped before"):
        sent = send(rows, flags=qwen3)
        assert sent.out.startswith(f"3 rows: 2 {outcome}, 1 skipped (marked_untrained).")
    as_0_1 = send(rows, root=tmp_path / "old", flags=(*qwen3, "--no-per-turn", "--dismiss", "*"))
    assert as_0_1.out.startswith("2 rows: 2 dumped.")
    assert send(rows, root=tmp_path / "old", flags=qwen3).out.startswith("2 rows: 2 dumped before.")


def test_a_missing_input_file_leaves_the_job_unfinished(send, tmp_path):
    (tmp_path / "inputs").mkdir()
    write_jsonl(tmp_path / "inputs" / "train-00001-00002.jsonl", ROWS)
    sent = send(flags=["--input-file", tmp_path / "inputs", "--num-shards", 2])
    assert sent.status == 1 and "3 dumped" in sent.out and "1 input files were missing" in sent.out


def test_a_folder_of_the_first_release_resumes_and_gains_the_full_hash(send, tmp_path):
    send(ROWS[:2])
    record = json.loads((path := tmp_path / "out" / "hsdump-send.json").read_text())
    path.write_text(json.dumps(record | {"model": record["model"].partition("+")[0]}))
    assert send().out.startswith("3 rows: 1 dumped, 2 dumped before.")
    assert json.loads(path.read_text()) == record
