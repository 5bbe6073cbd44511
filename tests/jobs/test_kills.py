"""Signals, crashes and failing disks: the same command always completes the dump."""

import contextlib
import errno
import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest

import hsdump
from hsdump.common import commit
from support.commands import call, state_files
from support.data import assert_matches_transformers, token_rows, write_jsonl
from support.models import tiny_model
from support.watching import is_gone, wait_until

ROWS = token_rows(4)
MANY_ROWS = token_rows(150, lengths=(50, 200))


def command(folder, *flags, rows=ROWS):
    folder.mkdir(exist_ok=True)
    if not (rows_file := folder / "rows.jsonl").exists():
        write_jsonl(rows_file, rows)
    places = "--input-file", rows_file, "--output-dir", folder / "dump"
    usual = "--model", tiny_model(), "--engine", "transformers", "--shard-size", "100KiB"
    return [str(arg) for arg in ("run", *places, *usual, *flags)]


def assert_completes(capsys, folder, args, rows=ROWS):
    before = state_files(folder / "dump")
    outcome = call(capsys, *args)
    assert outcome.status == 0, outcome.err
    assert state_files(folder / "dump").items() >= before.items()
    assert not list((folder / "dump").glob(".partial/*"))
    assert hsdump.verify(folder / "dump").faults == []
    assert [item["input_ids"].tolist() for item in hsdump.open(folder / "dump")] == [
        row["input_ids"] for row in rows
    ]


# Runs the command once per step, in a child that is killed just before its Nth step.
KILL_AT_EACH_STEP = """
import itertools, os, sys
from hsdump.cli.main import main

def die_before(step):
    count = itertools.count()
    def wrap(real):
        return lambda *args, **kwargs: (
            os.kill(os.getpid(), 9) if next(count) == step else real(*args, **kwargs)
        )
    for name in ("fsync", "link", "rename", "replace", "unlink"):
        setattr(os, name, wrap(getattr(os, name)))

main([*sys.argv[2:], "--output-dir", sys.argv[1] + "-warm"])  # so that no child has to import
for step in itertools.count():
    if not os.fork():
        die_before(step)
        os._exit(main([*sys.argv[2:], "--output-dir", f"{sys.argv[1]}/{step}/dump"]))
    if status := os.waitstatus_to_exitcode(os.wait()[1]):
        assert status == -9, status
    else:
        break
"""


@pytest.mark.slow
@pytest.mark.parametrize("format", ["shards", "modelopt"])
def test_a_kill_at_each_step_of_every_commit(tmp_path, capsys, format):
    rows = ROWS[:2]
    args = command(tmp_path, "--format", format, rows=rows)
    steps = tmp_path / "steps"
    subprocess.run([sys.executable, "-c", KILL_AT_EACH_STEP, steps, *args], check=True, timeout=900)
    assert len(list(steps.iterdir())) > 20
    for folder in steps.iterdir():
        assert_completes(capsys, folder, [*args, "--output-dir", folder / "dump"], rows)


def fail_for_states(monkeypatch, name, number):
    """Make a call fail for the second file of states, or any later one."""
    real, seen = getattr(os, name), []

    def failing(descriptor, *args):
        if os.fstat(descriptor).st_size > 10_000:
            seen.append(os.fstat(descriptor).st_size)
            if seen[-1] != seen[0]:
                raise OSError(number, os.strerror(number))
        return real(descriptor, *args)

    monkeypatch.setattr(os, name, failing)


@pytest.mark.parametrize(
    ("name", "number", "remedy"),
    [("fsync", errno.EIO, "Check the mount"), ("pwrite", errno.EDQUOT, "Free some space")],
)
def test_a_failed_write_or_sync_names_no_file(tmp_path, capsys, monkeypatch, name, number, remedy):
    args = command(tmp_path)
    with monkeypatch.context() as patch:
        fail_for_states(patch, name, number)
        outcome = call(capsys, *args, "--timeout", 0.1)
    (error,) = outcome.errors
    assert outcome.status == 1 and remedy in error
    assert len(state_files(tmp_path / "dump")) <= 1
    assert_completes(capsys, tmp_path, args)


def test_a_file_system_without_hard_links(tmp_path, capsys, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(os, "link", refuse)
    assert_completes(capsys, tmp_path, command(tmp_path))
    assert not commit.commit_bytes(tmp_path, tmp_path / "dump" / "dump.json", b"a second writer")
    assert len(hsdump.open(tmp_path / "dump")) == len(ROWS)


# Runs in a mount namespace of its own, where any user may mount a tmpfs.
ON_A_SMALL_DISK = """
import subprocess, sys
from hsdump.cli.main import main

disk, args = sys.argv[1], sys.argv[2:]
def run(options, *flags):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", disk], check=True)
    print("status", main([*args, *flags]), file=sys.stderr, flush=True)

run("size=1m")
run("remount,size=1m", "--ignore-free-space")
run("remount,ro,size=64m")
run("remount,rw")
sys.exit(main(["verify", disk + "/dump"]))
"""


@pytest.mark.slow
def test_a_full_disk_and_a_read_only_one(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    args = command(tmp_path, "--output-dir", disk / "dump", rows=MANY_ROWS[:20])
    namespace = ["unshare", "--mount"] + ["--map-root-user"] * bool(os.geteuid())
    done = subprocess.run(
        [*namespace, sys.executable, "-c", ON_A_SMALL_DISK, disk, *args],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    too_small, full, read_only, mended, _ = done.stderr.split("status ")
    assert "--ignore-free-space" in too_small
    assert "No space left on device. Free some space" in full
    assert "Read-only file system" in read_only
    assert "error" not in mended
    assert [int(text[0]) > 0 for text in (full, read_only, mended, _)] == [True, True, True, False]


def test_only_dead_writers_temporary_files_are_removed(tmp_path):
    live = commit.temp_path(tmp_path)
    host = live.name.partition("-")[0]
    ended = subprocess.Popen([sys.executable, "-IS", "-c", ""])
    ended.wait()
    dead = live.with_name(f"{host}-{ended.pid}-{0:012}.tmp")
    elsewhere, long_idle = (live.with_name(f"{0:08}-1-{number:012}.tmp") for number in (0, 1))
    users = live.with_name("my-1-notes.tmp")
    for path in (live, dead, elsewhere, long_idle, users):
        path.touch()
    for path in (long_idle, users):
        os.utime(path, (0, time.time() - 2 * commit.FOREIGN_TEMP_SECONDS))
    commit.remove_dead_temps(tmp_path)
    assert set(live.parent.iterdir()) == {live, elsewhere, users}


@contextlib.contextmanager
def running(args):
    process = subprocess.Popen(
        [sys.executable, "-m", "hsdump", *args],
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def await_files(process, root, count):
    def has_enough():
        assert process.poll() is None, process.stderr.read()
        return len(state_files(root)) >= count

    wait_until(has_enough, every=0.005)


@pytest.mark.slow
def test_ctrl_c_stops_cleanly(tmp_path, capsys):
    args = command(tmp_path, rows=MANY_ROWS)
    with running(args) as process:
        await_files(process, tmp_path / "dump", 2)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=120)
    assert process.returncode == 1 and "Traceback" not in err and "The same command" in err
    assert out.startswith("150 rows: ") and " 0 pending" not in out
    assert not list((tmp_path / "dump").glob(".partial/*"))
    assert_completes(capsys, tmp_path, args, MANY_ROWS)


@pytest.mark.slow
def test_two_jobs_on_one_dump(tmp_path, capsys):
    args = command(tmp_path, rows=MANY_ROWS)
    with running(args) as first, running(args) as second:
        assert [process.wait(600) for process in (first, second)] == [0, 0]
    assert_completes(capsys, tmp_path, args, MANY_ROWS)


def await_death(processes):
    wait_until(
        lambda: all(map(is_gone, processes)), lambda: f"left behind: {processes}", seconds=60
    )


@pytest.mark.vllm
def test_sigkill_of_the_server_and_of_the_driver_on_real_vllm(tmp_path, capsys):
    rng, root = random.Random(0), tmp_path / "dump"
    flags = "--engine", "vllm", "--max-seq-len", 256, "--", "--max-num-batched-tokens", 256
    args = command(tmp_path, *flags, rows=MANY_ROWS)
    with running(args) as process:
        await_files(process, root, rng.randint(5, 30))
        time.sleep(rng.uniform(0, 0.05))
        driver = psutil.Process(process.pid)
        first_server = driver.children(recursive=True)
        (front_end,) = [each for each in driver.children() if "--uds" in each.cmdline()]
        front_end.kill()
        before = state_files(root)
        await_death(first_server)

        await_files(process, root, len(state_files(root)) + rng.randint(5, 30))
        time.sleep(rng.uniform(0, 0.05))
        second_server = driver.children(recursive=True)
        process.kill()
        await_death(second_server)
    assert len(hsdump.open(root)) < len(MANY_ROWS)
    assert_completes(capsys, tmp_path, args, MANY_ROWS)
    assert state_files(root).items() > before.items()
    assert_matches_transformers(root, MANY_ROWS)
