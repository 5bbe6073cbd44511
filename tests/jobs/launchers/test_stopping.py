"""A task that is warned of its time limit must end soon enough to be requeued."""

import asyncio
import os
import signal
import subprocess

import pytest

from hsdump.common.options import ModelOptions
from hsdump.engines.vllm import owned
from hsdump.engines.vllm.options import ServerOptions
from hsdump.jobs.launchers import slurm_script
from hsdump.jobs.launchers.options import SlurmOptions
from support.watching import wait_until

NUM_SERVERS = 3
# It exits in good order only once every server has been told to stop.
WAITS_FOR_THE_OTHERS = """
trap 'touch told-$$' TERM
touch up-$$
until [ $(ls | grep -c told-) = {count} ]; do sleep 0.01; done
touch ended-$$
"""


def test_servers_stop_side_by_side(tmp_path, monkeypatch):
    command = ["sh", "-c", WAITS_FOR_THE_OTHERS.format(count=NUM_SERVERS)]
    monkeypatch.setattr(owned, "serve_command", lambda *_: list(command))
    monkeypatch.chdir(tmp_path)
    model, options = ModelOptions(model="none"), ServerOptions()

    def make():
        return [owned.OwnedServer(model, options) for _ in range(NUM_SERVERS)]

    async def start_and_stop():
        async with owned.open_servers(options, make) as servers:
            for server in servers:
                server._spawn()
            wait_until(lambda: len(list(tmp_path.glob("up-*"))) == NUM_SERVERS)

    asyncio.run(start_and_stop())
    assert len(list(tmp_path.glob("ended-*"))) == NUM_SERVERS


@pytest.mark.parametrize(
    ("on_warning", "status", "is_requeued"), [("", 138, True), ("exit 0", 0, False)]
)
def test_a_task_that_hangs_after_its_warning_is_requeued(
    on_warning, status, is_requeued, tmp_path, monkeypatch
):
    programs = {
        "task": f"trap '{on_warning}' USR1; touch up; while :; do sleep 0.01; done",
        "squeue": "echo RUNNING",
        "scontrol": 'echo "$@" > asked',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(slurm_script, "SHUTDOWN_SECONDS", slurm_script.REQUEUE_SECONDS)
    grace = 60 if on_warning else 1
    script = slurm_script.batch_script(
        SlurmOptions(python="task"), [], grace, tmp_path, 1, tmp_path
    )
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env |= {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}
    with subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=env) as job:
        wait_until((tmp_path / "up").exists)
        job.send_signal(signal.SIGUSR1)
    assert (job.returncode, (tmp_path / "asked").exists()) == (status, is_requeued)
