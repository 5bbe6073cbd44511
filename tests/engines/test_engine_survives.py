"""Rows that kill a server, clients that vanish and adapters that move."""

import contextlib
import os

import pytest
from aiohttp import web

from hsdump.engines.vllm import client
from hsdump.engines.vllm.channel import new_key
from support.data import token_rows
from support.faulty_job import Job
from support.faulty_server import CRASH_TOKEN
from support.lora import make_adapter
from support.models import tiny_model
from support.watching import wait_until


@pytest.fixture
def job(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.001)
    with contextlib.ExitStack() as stack:
        yield Job(tmp_path, capsys, stack)


def test_known_killers_do_not_keep_new_rows_from_the_trainer(job):
    async def crash(server, ids):
        if CRASH_TOKEN in ids:
            server.down = True
            return web.Response(status=503)

    rows = token_rows(20)
    for row in rows[::4]:
        row["input_ids"][3] = CRASH_TOKEN
    job.serve(fault=crash, comes_back=True)
    flags = "--format", "speculators", "--max-restarts"
    assert "15 dumped" in job.run(*flags, 50, rows=rows).out
    rerun = job.run(*flags, 1, rows=rows + token_rows(10, seed=1))
    assert rerun.status == 1 and "25 dumped" in rerun.out and "5 failed" in rerun.out
    assert len(os.listdir(job.root / "hidden_states")) == 25


def test_a_server_removes_the_channel_files_of_a_killed_client(job):
    job.serve(abandoned_seconds=0.1)
    assert job.run().status == 0
    folder = job.folder / "channel" / "default"
    lone, both = new_key(), new_key()
    for name in (f"{lone}.receipt", f"{both}.meta", f"{both}.receipt", "notes.meta"):
        (folder / name).write_text("{}")
    wait_until(lambda: os.listdir(folder) == ["notes.meta"])


@pytest.mark.parametrize("replacement", [None, "a file", "unreadable weights"])
def test_an_adapter_that_has_moved_fails_the_probe_and_not_the_engine(job, tmp_path, replacement):
    adapter, moved = make_adapter(tiny_model(), tmp_path / "adapter"), tmp_path / "moved"
    if replacement == "a file":
        moved.touch()
    elif replacement:
        (moved / "adapter_model.safetensors").mkdir(parents=True)
    server = job.serve(lora_path=str(moved))
    refused = job.run("--lora", f"tiny={adapter}")
    assert refused.status and "adapter" in refused.errors[0] and not server.engine_errors
