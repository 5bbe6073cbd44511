"""Each fault ends in a clear message, and in a dump that the same command completes."""

import asyncio
import contextlib
import sys
from pathlib import Path
from typing import Literal

import psutil
import pytest
import torch
from aiohttp import web

import hsdump
from hsdump.engines.vllm import channel, client, engine
from hsdump.engines.vllm import owned as servers
from support import faulty_server
from support.commands import row_statuses, state_files
from support.data import random_tokens, token_row, token_rows
from support.faulty_job import ROWS, Job
from support.models import tiny_model
from support.servers import free_port

VICTIM = ROWS[5]["input_ids"]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.005)
    monkeypatch.setattr(engine, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(servers, "STOP_SECONDS", 0.2)


@pytest.fixture
def job(tmp_path, capsys):
    with contextlib.ExitStack() as stack:
        yield Job(tmp_path, capsys, stack)


def on_victim(reply, times=None):
    """A fault for one conversation, the first so many times that it is sent."""

    async def fault(server, ids):
        if ids == VICTIM and (times is None or server.prompts.count(VICTIM) <= times):
            return await reply(server)

    return fault


def status(code):
    async def reply(_):
        return web.json_response({"error": {"message": "no\x1b[2J"}}, status=code)

    return reply


async def hang(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize("code", [429, 502, 503])
def test_a_passing_fault_is_retried(job, code):
    server = job.serve(fault=on_victim(status(code), times=2))
    assert job.run().status == 0
    assert len(server.prompts) == len(ROWS) + 2
    job.assert_holds(ROWS)


@pytest.mark.parametrize("format", ["shards", "modelopt"])
def test_a_refused_conversation_is_isolated_and_the_next_run_adds_it(job, capsys, format):
    server = job.serve(fault=on_victim(status(400)))
    outcome = job.run("--format", format)
    assert (outcome.status, server.prompts.count(VICTIM)) == (1, 1)
    assert "\x1b" not in outcome.out + outcome.err
    assert row_statuses(capsys, job.root)["c5"] == ("failed", "refused")
    job.assert_holds(ROWS[:5] + ROWS[6:])

    before, server.fault, server.prompts = state_files(job.root), None, []
    assert job.run("--format", format).status == 0
    assert server.prompts == [VICTIM]
    assert state_files(job.root).items() > before.items()
    job.assert_holds(ROWS)
    assert hsdump.verify(job.root).faults == []


def test_a_refused_bundle_is_taken_apart(job):
    server = job.serve(fault=on_victim(status(400)), step_tokens=1024)
    assert job.run().status == 1
    assert server.prompts.count(VICTIM) == 2  # in a bundle, and then alone
    job.assert_holds(ROWS[:5] + ROWS[6:])


def test_a_conversation_beyond_the_servers_context_is_not_sent(job):
    server = job.serve()
    outcome = job.run(rows=[token_row("long", random_tokens(300)), *ROWS])
    assert outcome.status == 1 and "--max-model-len is 300" in outcome.err
    assert len(server.prompts) == len(ROWS)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda aux: [aux[0].index_fill(0, torch.tensor(3), torch.nan), *aux[1:]], "not_finite"),
        (lambda aux: [states.index_fill(0, torch.tensor(3), 0) for states in aux], "all_zero"),
        (lambda aux: [states[:-1] for states in aux], "unsupported"),
        (lambda aux: aux[1:], "unsupported"),
    ],
    ids=["NaN", "zeros", "short", "a layer missing"],
)
def test_wrong_states_are_never_committed(job, capsys, spoil, reason):
    job.serve(spoil=lambda ids, aux: spoil(aux) if ids == VICTIM else aux)
    assert job.run("--shard-size", "1").status == 1
    assert row_statuses(capsys, job.root)["c5"] == ("failed", reason)
    job.assert_holds(ROWS[:5] + ROWS[6:])


async def restart_silently(server):
    server.boot()


@pytest.mark.parametrize(
    "fault", [hang, status(200), restart_silently], ids=["hang", "lost", "restart"]
)
def test_a_hang_a_lost_receipt_or_a_restart_only_costs_time(job, fault):
    job.serve(fault=on_victim(fault, times=1))
    assert job.run("--timeout", 2).status == 0
    job.assert_holds(ROWS)


async def die(server):
    server.down = True
    return web.Response(status=500)


def test_a_dead_servers_units_go_to_the_others(job):
    async def slowly(*_):
        await asyncio.sleep(0.2)

    rows = token_rows(60)
    dead = job.serve(fault=lambda server, _: die(server))
    job.serve(fault=slowly)
    job.urls += ["--base-url", f"http://127.0.0.1:{free_port()}"]
    assert job.run(rows=rows).status == 0
    assert dead.down
    job.assert_holds(rows)


def test_when_the_only_server_stays_away_the_run_stops_and_resumes(job):
    server = job.serve(fault=on_victim(die, times=1))
    outcome = job.run("--timeout", 1)
    assert outcome.status == 1 and "did not come back" in outcome.errors[0]
    server.down = False
    assert job.run().status == 0
    job.assert_holds(ROWS)


def test_an_unreachable_server_is_one_message(job):
    outcome = job.run("--base-url", f"http://127.0.0.1:{free_port()}/v1")
    (error,) = outcome.errors
    assert outcome.status == 1 and "cannot be reached" in error and "hsdump serve" in error


def test_the_key_is_sent_and_neither_shown_nor_stored(job):
    job.serve(key="right-key")
    refused = job.run("--api-key", "wrong-key")
    assert refused.status == 2 and "--api-key" in refused.errors[0]
    done = job.run("--api-key", "right-key")
    assert done.status == 0
    assert "-key" not in (refused.err + done.out + done.err).replace("--api-key", "")
    files = [path for path in job.root.rglob("*") if path.is_file()]
    assert not any(b"right-key" in path.read_bytes() for path in files)


def test_only_vllms_own_variable_supplies_a_key(job, monkeypatch):
    job.serve(key="right-key")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "right-key")  # which is meant for another service
    assert job.run().status == 2
    monkeypatch.setenv("VLLM_API_KEY", "right-key")
    assert job.run().status == 0


@pytest.mark.parametrize("older", ["client", "server"])
def test_a_client_and_a_server_of_different_releases_refuse_each_other(job, monkeypatch, older):
    class FirstMeta(channel.Meta):
        protocol: Literal[1] = 1

    if older == "client":
        monkeypatch.setattr("hsdump.engines.vllm.engine.Meta", FirstMeta)
    else:  # which passes pydantic's words on

        def read_meta(self, key):
            return channel.read_message(self.meta_path(key), FirstMeta)

        monkeypatch.setattr(channel.Channel, "read_meta", read_meta)
    server = job.serve()
    outcome = job.run()
    assert outcome.status == 1 and "restart `hsdump serve`" in outcome.errors[0]
    assert not server.prompts


def test_a_key_never_goes_to_a_server_whose_log_is_kept(job):
    outcome = job.run("--", "--api-key", "secret")
    assert outcome.status == 2 and "secret" not in outcome.err


@pytest.fixture
def own_server(monkeypatch, tmp_path):
    """Have `run` start this command in place of vLLM; afterwards nothing of it may be left."""
    monkeypatch.setenv("HUNG_ONCE", str(tmp_path / "hung"))
    before = set(psutil.Process().children(recursive=True))

    def use(*command):
        monkeypatch.setattr(servers, "serve_command", lambda *_: [sys.executable, *command])

    use(faulty_server.__file__, str(tiny_model()))
    yield use
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_a_conversation_that_always_crashes_the_server_is_isolated(job, capsys, own_server):
    poison = token_row("poison", [*VICTIM, faulty_server.CRASH_TOKEN])
    assert job.run(rows=[poison, *ROWS]).status == 1
    assert row_statuses(capsys, job.root)["poison"] == ("failed", "crash")
    job.assert_holds(ROWS)


@pytest.mark.slow
def test_a_server_that_dies_at_work_is_reported_with_its_own_error(job, own_server):
    poison = token_row("poison", [*VICTIM, faulty_server.CRASH_TOKEN])
    (error,) = job.run("--max-restarts", 0, rows=[poison]).errors
    (log,) = (job.root / "logs").iterdir()
    assert f"killed by signal 9. Its last error: out of memory. Its log is {log}" in error


@pytest.mark.slow
def test_restarts_are_bounded_and_a_frozen_server_is_replaced(job, own_server):
    rows = [token_row("freezer", [*VICTIM, faulty_server.HANG_ONCE_TOKEN]), *ROWS]
    outcome = job.run("--timeout", 3, "--max-restarts", 0, rows=rows)
    assert outcome.status == 1 and "--max-restarts (0)" in outcome.errors[0]
    (job.folder / "hung").unlink()
    assert job.run("--timeout", 3, rows=rows).status == 0
    job.assert_holds(rows)


@pytest.mark.parametrize(
    ("family", "wanted", "unwanted"),
    [
        ("llama", "--skip-tokenizer-init", "--language-model-only"),
        ("llava", "--language-model-only", "--skip-tokenizer-init"),  # vLLM would not start
    ],
)
def test_a_multimodal_model_is_served_for_text_only(job, monkeypatch, family, wanted, unwanted):
    given = []
    monkeypatch.setattr(servers, "serve_command", lambda _, args: given.extend(args) or ["false"])
    job.run("--model", tiny_model(family))
    assert wanted in given and unwanted not in given


@pytest.mark.slow
def test_several_engines_share_one_queue(job, own_server):
    assert job.run("--num-engines", 2).status == 0
    assert len(list((job.root / "logs").iterdir())) == 2
    job.assert_holds(ROWS)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "raise ValueError('out of GPU memory')",
            "exited at start-up (status 1). Its last error: out of GPU memory",
        ),
        (
            "exit('ValidationError: 1 error\\n  Value error, no such model [type=value_error]')",
            "Its last error: no such model. Its log",
        ),
        (
            "exit('Found ulimit of 9, so expect `OSError: [Errno 24] Too many open files`')",
            "exited at start-up (status 1). Its log",
        ),
        ("import time; time.sleep(60)", "was not ready in 2 s"),
    ],
)
def test_a_server_that_does_not_start_is_one_message(job, own_server, script, message):
    own_server("-c", script)
    outcome = job.run("--startup-timeout", 2)
    (error,) = outcome.errors
    assert outcome.status == 1 and message in error
    assert Path(error.rpartition("Its log is ")[2]).is_file()


@pytest.mark.slow
def test_a_server_whose_files_fail_at_start_up_is_started_again(job, own_server, tmp_path):
    script = f"""
import os, sys
if not os.path.exists({str(tmp_path / "failed")!r}):
    open({str(tmp_path / "failed")!r}, "w")
    raise OSError(116, os.strerror(116), "model.safetensors")
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
    own_server("-c", script, faulty_server.__file__, str(tiny_model()))
    assert job.run().status == 0
    job.assert_holds(ROWS)


def test_a_start_that_keeps_failing_over_its_files_ends_as_an_outage(job, own_server):
    own_server("-c", "import os; raise OSError(5, os.strerror(5), 'config.json')")
    outcome = job.run("--timeout", 0.5)
    error = outcome.errors[-1]
    assert outcome.status == 1 and "'config.json'" in error and "waiting did not help" in error
