"""`status --watch`, the workers' files behind it, and the metrics."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hsdump.cli.main import main
from hsdump.jobs import activity, watching
from hsdump.jobs.activity import DumpProgress, WorkerReport, live_workers, reporting
from hsdump.jobs.watching import Monitor, render
from hsdump.store.dump.folder import Dump, Failure
from hsdump.store.dump.names import WORKERS
from hsdump.store.dump.plan import Plan
from support.clusters import job_flags
from support.servers import free_port
from support.watching import wait_until


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dump"


@pytest.fixture
def flags(tmp_path, root):
    """The `run` flags of a dump in which every second unit is done."""
    flags = job_flags(tmp_path, root, 20)
    assert main(["run", *flags, "--num-shards", "2", "--shard-id-step", "2"]) == 0
    return flags


def add_worker(root, name, rate, age=0):
    then = time.time() - age
    worker = WorkerReport(
        name=name, written_at=then, starting=False, tokens_per_second=rate, bytes_per_second=1e9
    )
    path = root / WORKERS / f"{rate:016}"
    path.parent.mkdir(exist_ok=True)
    path.write_text(worker.model_dump_json())
    os.utime(path, (then, then))
    return path


def fail_one(root):
    Dump(root).record_failure(Plan(root).read_unit(1)[0].index, Failure(1, "crash", "it died"))


def scrape(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_the_view_has_the_share_rates_time_left_and_failures(root, flags):
    add_worker(root, "n1:1", 3)
    add_worker(root, "n2\x1b[2J", 1)
    add_worker(root, "dead:1", 1000, age=activity.STALE_SECONDS + 1)
    (root / WORKERS / "torn").write_text('{"name": ')
    fail_one(root)
    tokens = Plan(root).units.num_tokens
    minutes, seconds = divmod(round(tokens[1::2].sum() / 4), 60)
    share = 1000 * tokens[::2].sum() // tokens.sum() / 10

    snapshot = Monitor(root).snapshot()
    lines = render(snapshot).split("\n")
    assert lines[0] == f"{share}% done, 4 tokens/s, 2.0 GB/s, 0:{minutes:02}:{seconds:02} left"
    assert lines[2].startswith("  1 failed, crash.")
    assert [line.split() for line in lines[-3:]] == [
        ["Workers:", "2"],
        ["n2\\x1b[2J", "1", "tokens/s"],
        ["n1:1", "3", "tokens/s"],
    ]
    assert render(snapshot, height=5).endswith("1 tokens/s\n  and 1 faster")


def test_watch_follows_a_run_to_its_end(root, flags, monkeypatch, capsys):
    class Time:
        monotonic = staticmethod(lambda: 0.0)  # counting takes no time, so no count is reused
        sleep = staticmethod(lambda _: main(["run", *flags]))

    monkeypatch.setattr(watching, "time", Time)
    assert main(["status", str(root), "--watch"]) == 0
    headlines = [line for line in capsys.readouterr().out.split("\n") if "% done" in line]
    assert len(headlines) == 2 and headlines[0] != headlines[1] == "100.0% done"


def test_a_worker_reports_its_rate_and_leaves_nothing_behind(tmp_path):
    stale = add_worker(tmp_path, "dead:1", 5, age=activity.STALE_SECONDS + 1)
    progress = DumpProgress(None, quiet=True)
    with reporting(tmp_path, progress, interval=0.2):
        (worker,) = wait_until(lambda: live_workers(tmp_path))
        assert worker.starting and worker.name == f"{socket.gethostname()}:{os.getpid()}"
        assert not stale.exists()
        progress.start()
        progress.advance(1000)
        (worker,) = wait_until(lambda: [w for w in live_workers(tmp_path) if w.tokens_per_second])
        assert not worker.starting and worker.tokens_per_second <= 1000 / 0.2
    wait_until(lambda: not list(tmp_path.iterdir()))


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_run_does_not_need_to_be_able_to_report(root, flags):
    (root / WORKERS).write_text("not a folder")
    assert main(["run", *flags]) == 0


def test_run_serves_metrics_while_it_runs(root, flags, monkeypatch):
    port, seen, committed = free_port(), [], DumpProgress.committed

    def scraping(*args):
        seen.append(scrape(port))
        committed(*args)

    monkeypatch.setattr(DumpProgress, "committed", scraping)
    assert main(["run", *flags, "--metrics-port", str(port)]) == 0
    assert seen[-1]["hsdump_workers",] == 1 and seen[-1]["hsdump_rows", "dumped"] > 10
    with pytest.raises(OSError):
        scrape(port)


def test_status_serves_metrics_on_loopback_until_interrupted(root, flags):
    fail_one(root)
    add_worker(root, 'n"1', 4)
    port, tokens = free_port(), Plan(root).units.num_tokens
    command = [sys.executable, "-m", "hsdump", "status", root, "--metrics-port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            (listener,) = wait_until(
                lambda: [each for each in psutil.net_connections() if each.pid == server.pid]
            )
            metrics = scrape(port)
        finally:
            server.send_signal(signal.SIGINT)
    assert tuple(listener.laddr) == ("127.0.0.1", port) and server.returncode == 0
    assert metrics["hsdump_rows", "failed"] == metrics["hsdump_failed_rows", "crash"] == 1
    assert metrics["hsdump_worker_tokens_per_second", 'n"1'] == 4
    assert metrics["hsdump_done_ratio",] == tokens[::2].sum() / tokens.sum()
    assert metrics["hsdump_remaining_seconds",] == tokens[1::2].sum() / 4


def test_a_port_in_use_is_refused_before_any_work(tmp_path, root, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["run", *job_flags(tmp_path, root, 4), "--metrics-port", port]) == 2
    assert "cannot serve metrics" in capsys.readouterr().err and not root.exists()
