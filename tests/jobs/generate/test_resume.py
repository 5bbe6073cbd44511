"""No row is lost or repeated, wherever a command is stopped."""

import asyncio
import itertools
import json
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest
from aiohttp import web

import hsdump
from hsdump.engines.vllm.base import RemoteServer
from hsdump.store.replies.folder import ReplyFolder, folder_of
from hsdump.store.replies.records import Outcome
from support.data import write_jsonl
from support.generation import read_lines, request
from support.plans import TEMPLATE, save_model
from support.watching import wait_until

KILLED = {
    "generate": (lambda at: {"id": at, "prompt": "Hi"}, "source_id", ("--max-tokens", 2)),
    "batch": (lambda at: request(at, prompt="Hi", max_tokens=2), "custom_id", ()),
    "readout": (lambda at: {"id": at, "question": "?", "options": ["a", "b"]}, "id", ()),
}


def token_rows(count):
    return [{"id": at, "input_ids": [1, at]} for at in range(count)]


def start(command, *flags):
    line = [sys.executable, "-m", "hsdump", *command.arguments("generate", *flags)]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL)


def number_the_replies(stub, seconds=0.0):
    """Make every reply differ, so that a row which is answered twice shows."""
    numbers = itertools.count(10)

    async def before(body):
        await asyncio.sleep(seconds)
        choice = {"prompt_token_ids": body["prompt"], "token_ids": [next(numbers), 2]}
        return web.json_response({"choices": [choice | {"finish_reason": "stop"}]})

    stub.before = before


def test_the_output_may_end_at_any_byte(command, stub):
    flags = "--base-url", stub.url, "--n", 2
    command.lines("generate", token_rows(2), *flags)
    whole = command.output.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for size in {0, 1, 50, *ends, *(end - 1 for end in ends), *(end + 5 for end in ends[:-1])}:
        for padding in (b"", b"\0" * (len(whole) - size)):
            command.output.write_bytes(whole[:size] + padding)
            assert command.status("generate", None, *flags) == 0
            assert command.output.read_bytes() == whole
    assert stub.count == 4


def test_a_log_may_end_at_any_byte(command, stub, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    assert (
        command.status("generate", token_rows(2), "--base-url", stub.url, "--deadline", "0s") == 1
    )
    killed = ReplyFolder(command.output)
    killed.log(0, [Outcome(0, 0, text="first\n")])
    (log,) = killed.root.rglob("*.log")
    first = log.stat().st_size
    killed.log(0, [Outcome(1, 0, text="second\n")])
    whole = log.read_bytes()
    for size in range(len(whole) + 1):
        for padding in (b"", b"\0" * 40):
            log.write_bytes(whole[:size] + padding)
            kept = [outcome.text for outcome in ReplyFolder(command.output).commit(0).values()]
            # Zeros can stand in for the last bytes of a length.
            sure, possible = ((n >= first) + (n >= len(whole)) for n in (size, size + 3))
            assert kept in (["first\n", "second\n"][:count] for count in (sure, possible))
            for path in log.parent.iterdir():
                path.unlink()


def test_a_kill_loses_only_the_rows_in_flight_although_their_units_are_open(command, stub):
    async def hold_some(body):
        while body["prompt"][1] % 2 and holds.is_set():
            await asyncio.sleep(0.01)

    stub.before, holds = hold_some, threading.Event()
    holds.set()
    write_jsonl(command.input, token_rows(20))
    with start(command, "--base-url", stub.url) as process:
        root = folder_of(command.output)
        wait_until(lambda: stub.count == 20 and len(list(root.rglob("*.log"))) == 5, seconds=60)
        time.sleep(0.5)
        process.kill()
    holds.clear()
    assert command.status("generate", None, "--base-url", stub.url) == 0
    assert stub.count == 30 and len(read_lines(command.output)) == 20
    assert not list(root.rglob("*.log"))


def test_a_node_that_was_cut_off_doubles_no_row(command, stub):
    number_the_replies(stub)
    answer, cut_off = stub.before, threading.Event()

    async def stall_from_the_tenth(body):
        if stub.count == 10:
            cut_off.set()
            while cut_off.is_set():
                await asyncio.sleep(0.01)
        return await answer(body)

    stub.before, flags = stall_from_the_tenth, ("--base-url", stub.url, "--max-inflight", 1)
    write_jsonl(command.input, token_rows(40))
    with start(command, *flags) as first:
        wait_until(lambda: cut_off.is_set() and command.output.stat().st_size, seconds=60)
        assert command.status("generate", None, *flags) == 0
        finished, num_requests = command.output.read_bytes(), stub.count
        cut_off.clear()
    assert first.returncode == 0 and command.output.read_bytes() == finished
    assert sorted(line["index"] for line in read_lines(command.output)) == list(range(40))
    # It ends its unit of five rows, and the one of six that it had read ahead, but not the rest.
    assert stub.count <= num_requests + 4 + 6


@pytest.mark.slow
@pytest.mark.parametrize("in_shares", [True, False])
def test_random_kills_among_three_workers_lose_and_repeat_nothing(command, stub, in_shares):
    number_the_replies(stub, seconds=0.03)
    rng, num_rows, num_kills, seen = random.Random(0), 450, 5, {}
    write_jsonl(command.input, token_rows(num_rows))

    def worker(number):
        share = "--num-shards", 3, "--shard-id-step", 3, "--shard-id-begin", number
        return start(command, "--base-url", stub.url, "--max-inflight", 2, *share * in_shares)

    def note_the_committed():
        folder = ReplyFolder(command.output)
        for outcome in folder.read(folder.committed_files()):
            assert seen.setdefault(outcome.index, outcome.text) == outcome.text

    workers = [worker(number) for number in range(3)]
    for _ in range(num_kills):
        enough = stub.count + rng.randrange(10, 60)
        wait_until(lambda: stub.count >= enough, seconds=60)  # noqa: B023
        number = rng.randrange(3)
        workers[number].kill()
        workers[number].wait()
        workers[number] = worker(number)
        note_the_committed()
    assert [process.wait(120) for process in workers] == [0, 0, 0]
    lines = read_lines(command.output)
    assert sorted(line["index"] for line in lines) == list(range(num_rows))
    assert seen and all(
        line == json.loads(seen.get(line["index"], json.dumps(line))) for line in lines
    )
    assert not in_shares or stub.count < num_rows + num_kills * 70  # a second's worth each


def test_the_last_share_to_end_writes_the_output(command, stub, capsys):
    write_jsonl(command.input, [*token_rows(20), "invalid"])
    summaries = []
    for number in 1, 0:
        assert not command.output.exists() or not command.output.read_bytes()
        share = "--num-shards", 2, "--shard-id-step", 2, "--shard-id-begin", number
        assert command.status("generate", None, "--base-url", stub.url, *share) == 0
        summaries.append(json.loads(capsys.readouterr().out))
    assert [(each["rows"], each["invalid"]) for each in summaries] == [(8, 0), (13, 1)]
    assert [line["index"] for line in read_lines(command.output)] == list(range(20))
    assert stub.count == 20 and len(read_lines(command.errors)) == 1


def test_a_removed_output_is_begun_anew_and_so_is_one_without_an_answer(command, stub):
    flags = "--base-url", stub.url
    assert command.status("generate", token_rows(3), *flags, "--deadline", "0s", "--top-k", 9) == 1
    assert command.status("generate", None, *flags) == 0
    command.output.unlink()
    assert command.status("generate", None, *flags, "--top-k", 5) == 0
    assert [line["sampling"]["top_k"] for line in read_lines(command.output)] == [5] * 3


def test_a_wrong_input_overwrites_nothing(command, stub):
    lines = command.lines("generate", token_rows(3), "--base-url", stub.url)
    flags = "--base-url", stub.url, "--overwrite", "--id-column", "typo"
    assert command.status("generate", None, *flags) == 2
    assert command.status("generate", None, "--base-url", stub.url) == 0
    assert read_lines(command.output) == lines and stub.count == 3


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", KILLED)
def test_a_killed_command_resumes(command, thinker, name):
    make_row, key, flags = KILLED[name]
    write_jsonl(command.input, map(make_row, range(24)))
    arguments = command.arguments(name, *thinker.flags, *flags, "--max-inflight", 1)
    with subprocess.Popen([sys.executable, "-m", "hsdump", *arguments]) as process:
        while not command.output.exists() or command.output.read_bytes().count(b"\n") < 2:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    kept = command.output.read_bytes().splitlines(keepends=True)
    assert len(kept) < 24
    command.output.write_bytes(b"".join(kept)[:-9])
    assert command.status(name, None, *thinker.flags, *flags) == 0
    assert sorted(int(line[key]) for line in read_lines(command.output)) == list(range(24))
    assert command.output.read_bytes().startswith(b"".join(kept[:-1]))


def test_new_and_mended_rows_are_added(command, stub):
    rows = token_rows(5)
    assert command.status("generate", [rows[0], {"id": 1}, rows[2]], "--base-url", stub.url) == 0
    assert command.status("generate", rows, "--base-url", stub.url) == 0
    assert sorted(line["index"] for line in read_lines(command.output)) == list(range(5))
    assert stub.count == 5 and not command.errors.exists()


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (token_rows(3)[::-1], (), "changed, moved or left"),
        (token_rows(2), (), "changed, moved or left"),
        (token_rows(3), ("--top-k", 5), "--top-k: 0 then, 5 now"),
    ],
)
def test_a_resume_that_would_mix_results_is_refused(command, stub, capsys, rows, flags, message):
    before = command.lines("generate", token_rows(3), "--base-url", stub.url)
    assert command.status("generate", rows, "--base-url", stub.url, *flags) == 2
    assert message in capsys.readouterr().err
    assert read_lines(command.output) == before


def test_files_that_are_not_its_own_work_are_left_alone(command, stub, capsys):
    lines = command.lines("generate", token_rows(3), "--base-url", stub.url)
    for message in ("did not write. Move all from line 1 on", "no record"):
        write_jsonl(command.output, lines[::-1])
        assert command.status("generate", None, "--base-url", stub.url) == 2
        assert message in capsys.readouterr().err
        assert read_lines(command.output) == lines[::-1]
        shutil.rmtree(folder_of(command.output), ignore_errors=True)
    command.output = command.input
    assert command.status("generate", None, "--base-url", stub.url, "--overwrite") == 2
    assert read_lines(command.input) == token_rows(3)


def test_batch_sets_another_tools_output_aside(command, stub):
    command.output.write_text("earlier\n")
    assert command.status("batch", [request(0, prompt=[1])], "--base-url", stub.url) == 0
    assert read_lines(command.output)[0]["custom_id"] == "0"
    assert command.output.with_name("out.jsonl.1.bak").read_text() == "earlier\n"


def test_an_output_in_the_input_folder_is_not_input(tmp_path, stub):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "rows.jsonl", [*token_rows(2), "invalid"])
    config = hsdump.GenerateConfig(
        input_file=folder, output_file=folder / "own.jsonl", base_url=stub.url
    )
    assert [hsdump.generate(config).rows for _ in range(2)] == [3, 3]


def test_lines_that_a_user_has_appended_stop_a_rerun(command, stub, capsys):
    command.lines("generate", token_rows(3), "--base-url", stub.url)
    command.output.write_bytes(command.output.read_bytes() + b'{"id": "mine"}\n')
    before = command.output.read_bytes()
    for rows in (token_rows(3), token_rows(4)):
        assert command.status("generate", rows, "--base-url", stub.url) == 2
        assert "Move all from line 4 on" in capsys.readouterr().err
        assert command.output.read_bytes() == before


def test_rows_that_kill_the_server_do_not_keep_a_rerun_from_new_rows(command, stub, monkeypatch):
    deaths = []

    async def before(body):
        if body["prompt"][1] in range(5, 50, 10) and stub.is_up:
            stub.is_up = False
            deaths.append(body["prompt"][1])

    async def restart(*_):
        stub.is_up = True

    monkeypatch.setattr(RemoteServer, "restart", restart)
    stub.before, flags = before, ("--base-url", stub.url, "--max-inflight", 1)
    assert command.status("generate", token_rows(60), *flags) == 1
    assert command.status("generate", token_rows(70), *flags, "--deadline", "0s") == 1
    deaths.clear()
    stub.is_up = True
    assert command.status("generate", None, *flags) == 1
    assert (len(read_lines(command.output)), len(read_lines(command.errors))) == (65, 5)
    assert deaths == [5, 15, 25, 35, 45]
    stub.before, stub.is_up = None, True
    assert command.status("generate", None, *flags) == 0 and not command.errors.exists()


def test_a_changed_template_is_noticed(command, stub, tmp_path, capsys):
    flags = "--base-url", stub.url, "--model", save_model(tmp_path / "chatty")
    command.lines("generate", [{"prompt": "Hi"}], *flags)
    save_model(tmp_path / "chatty", "Changed. " + TEMPLATE)
    assert command.status("generate", [{"prompt": "Hi"}, {"prompt": "Ho"}], *flags) == 2
    assert "chat template changed" in capsys.readouterr().err


def test_a_column_flag_that_matches_no_row_is_refused(command, stub, capsys):
    flags = "--base-url", stub.url, "--id-column", "uid"
    assert command.status("generate", token_rows(2), *flags) == 2 and not stub.count
    assert "no row has the column of --id-column 'uid'" in capsys.readouterr().err
