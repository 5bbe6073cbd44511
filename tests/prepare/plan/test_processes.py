"""The worker pool, rival planners, and being stopped."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from hsdump.common.errors import HsdumpError, StorageError
from hsdump.prepare.plan import processes
from hsdump.prepare.plan.scanner import Scanner
from hsdump.store.dump.plan import Plan
from support.plans import Job, chat

ROWS = [chat(n % 500) if n % 7 else "broken" for n in range(1000)]


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(processes, "num_cores", lambda: 3)


def test_the_pool_plans_what_one_process_does(job, tmp_path, monkeypatch, encoded):
    job.plan(ROWS[:600])
    assert len(encoded) < 300  # the rest was tokenized in workers
    job.plan(ROWS[::-1])
    monkeypatch.setattr(processes, "num_cores", lambda: 1)
    alone = Job(job.model, tmp_path)
    alone.root = tmp_path / "alone"
    alone.plan(ROWS[:600])
    alone.plan(ROWS[::-1])
    assert job.rows() == alone.rows()
    for ours, theirs in zip(job.conversations(), alone.conversations(), strict=True):
        assert ours.input_ids.tolist() == theirs.input_ids.tolist()


def test_a_killed_worker_is_one_message_and_binds_nothing(job, monkeypatch):
    parent, scan = os.getpid(), Scanner.__call__

    def dying(scanner, records):
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return scan(scanner, records)

    monkeypatch.setattr(Scanner, "__call__", dying)
    with pytest.raises(HsdumpError, match="tokenizing process was killed"):
        job.plan(ROWS)
    assert [path.name for path in job.root.rglob("*")] == [".partial"]


def test_a_failed_sync_commits_no_part(job, monkeypatch):
    def failing(descriptor):
        raise OSError(5, "Input/output error")

    job.plan([chat("a")])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        with pytest.raises(StorageError, match="Check the mount"):
            job.plan([chat("a"), chat("b")], timeout=0.1)
    assert len(Plan(job.root).parts) == 1
    assert job.plan().num_conversations == 2


def test_planners_that_start_together_agree(job):
    context = multiprocessing.get_context("fork")
    barrier, answers = context.Barrier(4), context.Queue()

    def planner(shard_size):
        barrier.wait()
        answers.put(job.plan(shard_size=shard_size).units.num_conversations.tolist())

    job.write(ROWS[:200])
    job.plan(output_dir=job.root.with_name("warm-up"))  # imports, which the forks then share
    rivals = [context.Process(target=planner, args=(10_000 * n,)) for n in range(1, 5)]
    for rival in rivals:
        rival.start()
    seen = [answers.get(timeout=120) for _ in rivals]
    for rival in rivals:
        rival.join()
    assert seen == [Plan(job.root).units.num_conversations.tolist()] * 4
    assert os.listdir(job.root / "plan") == ["0000"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_script_without_a_guard_stops_cleanly(job, tmp_path, number):
    job.write(chat(n) for n in range(200_000))
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom hsdump.cli.main import main\nfrom hsdump.prepare.plan import processes\n"
        "processes.num_cores = lambda: 2\nsys.exit(main(sys.argv[1:]))\n"
    )
    argv = [sys.executable, script, *job.argv()]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        while len(workers := psutil.Process(process.pid).children()) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        errors = process.communicate(timeout=60)[1]  # the pipe ends when the workers have too
    assert len(workers) == 2 and "Traceback" not in errors
    assert ("Interrupted" in errors) == (number == signal.SIGINT)
    assert job.plan(limit=5, max_seq_len=99).num_conversations == 5
    assert not list((job.root / ".partial").iterdir())
