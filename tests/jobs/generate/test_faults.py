"""The work loop and the batch files, against a server that is slow, refuses or dies on demand."""

import asyncio
import json
import os
import signal
import time

import pytest
from aiohttp import web

import hsdump
from hsdump.cli.main import main
from hsdump.engines.vllm.base import RemoteServer
from hsdump.jobs.generate import reply_driver, transfer
from support.data import write_jsonl
from support.generation import read_lines, request
from support.stub_vllm import Stub, refusal


def requests(count):
    return [request(at, prompt=[at]) for at in range(count)]


def token_rows(count):
    return [{"id": at, "input_ids": [at]} for at in range(count)]


def test_a_slow_row_keeps_the_order_and_holds_up_no_other(command, stub):
    written = []

    async def before(body):
        if body["prompt"] == [0]:
            while stub.count < 200:
                await asyncio.sleep(0.01)
            written.append(command.output.read_bytes())

    stub.before = before
    lines = command.lines("batch", requests(200), "--base-url", stub.url, "--max-inflight", 3)
    assert [line["custom_id"] for line in lines] == [str(at) for at in range(200)]
    assert stub.peak <= 3 and written == [b""]


def test_an_ordered_output_ends_before_the_first_row_that_a_stop_has_cut_off(command, stub):
    async def before(body):
        if body["prompt"] == [3]:
            while stub.count < 30:
                await asyncio.sleep(0.01)
            os.kill(os.getpid(), signal.SIGUSR1)
            await asyncio.sleep(1)

    stub.before, flags = before, ("--base-url", stub.url, "--grace", 0.2)
    assert command.status("batch", requests(30), *flags) == 1
    assert [line["custom_id"] for line in read_lines(command.output)] == ["0", "1", "2"]
    stub.before = None
    assert command.status("batch", None, *flags) == 0 and stub.count == 31
    assert [line["custom_id"] for line in read_lines(command.output)] == [*map(str, range(30))]


def test_the_deadline_drains_and_the_log_counts(command, stub, monkeypatch):
    now, skipped = time.time, [0]

    async def before(_):
        if stub.count == 6:
            skipped[0] = 7200
        await asyncio.sleep(0.1)

    stub.before = before
    monkeypatch.setattr(time, "time", lambda: now() + skipped[0])
    monkeypatch.setattr(reply_driver, "LOG_SECONDS", 0.01)
    paths = {
        "input_file": write_jsonl(command.input, token_rows(10)),
        "output_file": command.output,
    }
    summary = hsdump.generate(
        hsdump.GenerateConfig(**paths, base_url=stub.url, max_inflight=2, deadline="1h")
    )
    assert (summary.submitted, summary.finished, summary.pending) == (6, 6, 4)
    assert (summary.gen_tokens, summary.exit_status(), len(read_lines(command.output))) == (
        18,
        1,
        6,
    )
    log = read_lines(command.output.with_name("out.progress.jsonl"))
    assert (log[0]["minutes_to_deadline"], log[-1]["minutes_to_deadline"]) == (60, -60)
    assert (log[-1]["submitted"], log[-1]["chain_tokens_max"]) == (6, 3)
    stub.before = None
    assert command.status("generate", None, "--base-url", stub.url) == 0
    assert stub.count == 10


def test_a_dead_servers_rows_go_to_the_others(command, stub):
    with Stub(stub.model).serving() as dead:
        dead.is_up = False
        urls = ("--base-url", dead.url, "--base-url", stub.url)
        lines = command.lines("batch", requests(20), *urls)
    assert dead.count and [line["error"] for line in lines] == [None] * 20


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_server_that_dies_costs_no_row(command, stub, comes_back):
    async def before(_):
        if stub.count == 5:
            stub.is_up = False
            if comes_back:
                asyncio.get_running_loop().call_later(0.3, setattr, stub, "is_up", True)

    stub.before = before
    flags = ("--base-url", stub.url, "--max-inflight", 2)
    patience = ("--timeout", 10 if comes_back else 0.3)  # also for the server's return
    assert command.status("batch", requests(10), *flags, *patience) == (0 if comes_back else 1)
    stub.is_up = True
    assert command.status("batch", None, *flags) == 0
    lines = read_lines(command.output)
    assert [(line["custom_id"], line["error"]) for line in lines] == [
        (str(at), None) for at in range(10)
    ]


def die_of(stub, monkeypatch, is_fatal):
    """Take the stub down at each fatal request, until the job waits for it to come back."""
    restart = RemoteServer.restart

    async def before(body):
        stub.is_up &= not is_fatal(body["prompt"][0])
        await asyncio.sleep(0.01)

    async def come_back(server, patience):
        await asyncio.sleep(0.1)
        stub.is_up = True
        await restart(server, patience)

    stub.before = before
    monkeypatch.setattr(RemoteServer, "restart", come_back)


@pytest.mark.parametrize(("inflight", "killers"), [(1, [3]), (40, [0]), (40, [7, 8])])
def test_a_row_that_always_kills_the_server_costs_only_itself(
    command, stub, monkeypatch, inflight, killers
):
    die_of(stub, monkeypatch, lambda row: row in killers)
    flags = ("--base-url", stub.url, "--max-inflight", inflight)
    assert command.status("batch", requests(60), *flags) == 1
    answered = [int(line["custom_id"]) for line in read_lines(command.output)]
    assert answered == [at for at in range(60) if at not in killers]
    reasons = [error["reason"] for error in read_lines(command.errors)]
    assert len(reasons) == len(killers) and all("this row alone" in text for text in reasons)

    stub.before = None
    assert command.status("batch", None, *flags) == 0
    assert len(read_lines(command.output)) == 60


def test_a_server_that_dies_of_every_row_is_given_up(command, stub, monkeypatch, capsys):
    die_of(stub, monkeypatch, lambda row: True)
    assert command.status("batch", requests(60), "--base-url", stub.url, "--max-restarts", 3) == 1
    assert "run the same command again" in capsys.readouterr().err
    assert len(read_lines(command.errors)) <= 3


def test_no_row_is_blamed_for_one_sick_server(command, stub):
    async def slow(_):
        await asyncio.sleep(0.3)

    async def unavailable(_):
        return refusal(503, "busy")

    with Stub(stub.model).serving() as sick:
        stub.before, sick.before = slow, unavailable
        flags = ("--base-url", sick.url, "--base-url", stub.url, "--max-inflight", 2)
        lines = command.lines("batch", requests(8), *flags)
    assert [line["error"] for line in lines] == [None] * 8


def test_every_row_is_accounted_for_and_failures_are_tried_again(command, stub, capsys):
    async def before(body):
        other_prompt = {"prompt_token_ids": [9], "token_ids": [1], "finish_reason": "stop"}
        replies = {1: refusal(500, "oops"), 2: web.json_response({"choices": [other_prompt]})}
        return replies.get(body["prompt"][0])

    stub.before = before
    rules = {"input_ids": [1], "add_stop_char": ["a"], "fixed_content": []}
    rows = [*token_rows(3), *token_rows(1), "text", rules, {"input_ids": [1] * 10_000}]
    assert command.status("generate", rows, "--base-url", stub.url) == 1
    summary = json.loads(capsys.readouterr().out)
    assert [summary[key] for key in ("rows", "done", "failed", "invalid", "skipped")] == [
        7,
        1,
        2,
        3,
        1,
    ]
    reasons = {error["row"]: error["reason"] for error in read_lines(command.errors)}
    assert "changed the prompt" in reasons[2] and "duplicate_id" in reasons[3]
    stub.before = None
    assert command.status("generate", None, "--base-url", stub.url) == 0
    assert len(read_lines(command.output)) == 3


def test_given_tokens_have_their_trained_runs_replaced(command, stub):
    row = {"input_ids": [10, 11, 90, 91, 12, 92, 13], "loss_mask": [0, 0, 1, 1, 0, 1, 0]}
    (line,) = command.lines("generate", [row], "--base-url", stub.url)
    assert line["input_ids"] == [10, 11, 5, 6, 2, 12, 5, 6, 2]
    assert line["loss_mask"] == [0, 0, 1, 1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("first", "bad", "message"),
    [
        (request(0), "{oops", "not JSON"),
        (request(0), json.dumps(request(0)), "custom_id '0' is used twice"),
        (request(0), json.dumps(request(1) | {"body": []}), '"body" must be an object'),
        ({"text": "a"}, '{"prompt": "b"}', '"text" must be a string'),
        ({"text": "a"}, '{"text": "\udcff"}', "the text has the lone surrogate"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_sent(command, stub, capsys, first, bad, message):
    text = f"\ufeff{json.dumps(first)}\r\n  \r\n{bad}\r\n"
    command.input.write_bytes(text.encode(errors="surrogateescape"))
    assert command.status("batch", None, "--base-url", stub.url) == 2
    assert f"in.jsonl, line 3: {message}" in capsys.readouterr().err
    assert stub.count == 0 and not command.output.exists()


def test_audio_in_a_row_is_uploaded_and_none_is_fetched(command, stub):
    route, settings = "/v1/audio/transcriptions", {"timestamp_granularities": ["word", "segment"]}
    rows = [
        request("inline", route, file_url="data:audio/wav;base64,AAH/", temperature=0, **settings),
        request("remote", route, file_url=f"{stub.url}/files/a.wav"),
        request("broken", route, file_url="data:audio/wav;base64,A"),
    ]
    inline, *refused = command.lines("batch", rows, "--base-url", stub.url)
    assert inline["response"]["body"]["text"] == [
        ["file", "0001ff"],
        ["temperature", "0"],
        ["timestamp_granularities[]", "word"],
        ["timestamp_granularities[]", "segment"],
    ]
    assert ["must be a data URL" in row["error"] for row in refused] == [True, True]
    assert not stub.file_requests


def test_dynamo_without_a_tokenizer_on_a_server_that_refuses_the_limit(tmp_path, stub):
    async def before(body):
        assert body["temperature"] == 0.7
        if body["max_completion_tokens"] == 8192:
            return refusal(400, "This model's maximum context length is 10000 tokens.")

    stub.before = before
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "tokens_in": 4}])
    assert main(["batch", "-i", str(source), "--base-url", stub.url]) == 0
    (line,) = read_lines(output := tmp_path / "output.jsonl")
    assert (line["response"], line["tokens_in"], line["tokens_out"], stub.count) == (
        "Fine.",
        4,
        0,
        2,
    )
    assert main(["batch", "-i", str(output), "--base-url", stub.url, "--overwrite"]) == 2


def test_urls_are_retried_and_a_failed_upload_resumes(tmp_path, stub, monkeypatch, capsys):
    monkeypatch.setattr(transfer, "PAUSE_SECONDS", 0)
    stub.files["in"] = write_jsonl(tmp_path / "in.jsonl", requests(3)).read_bytes()
    staging = tmp_path / "staging"

    def run(source, signature):
        line = ["batch", "-i", f"{stub.url}/files/{source}", "--output-tmp-dir", str(staging)]
        line += ["-o", f"{stub.url}/files/out?{signature}", "--base-url", stub.url]
        return main([*line, "--api-key", "key"])

    assert run("absent", "secret1") == 2
    stub.file_statuses = [503, 200, *[500] * 5, 503]
    assert run("in", "secret1") == 1
    assert run("in", "secret2") == 0
    assert [json.loads(line)["custom_id"] for line in stub.files["out"].splitlines()] == list("012")
    methods, keys = zip(*stub.file_requests, strict=True)
    assert (stub.count, methods.count("PUT"), set(keys)) == (3, 6, {None})
    assert not list(staging.iterdir()) and "secret" not in capsys.readouterr().err
