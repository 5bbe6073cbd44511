"""`hsdump run --launcher ray` on real Ray.

`ray start` listens on every interface, so Ray runs only in a network namespace that has nothing but
loopback. Without root, that takes a user namespace too.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import hsdump
from hsdump.jobs.activity import live_workers
from support.clusters import (
    ISOLATED,
    assert_regenerated_once_and_dumped,
    assert_whole_and_right,
    job_flags,
    num_answered,
    regenerating_flags,
    shards,
    unfinished_shards,
    with_system_programs,
)
from support.images import assert_images_match, image_job_flags, image_rows
from support.models import edited_model, tiny_model
from support.watching import WAIT_SECONDS, is_gone, kill_all, wait_until

pytestmark = pytest.mark.slow
SAME_USER = ["--user", "--preserve-credentials"] if os.geteuid() else []
# Gives the namespace's host an address that Ray takes for a network's. It leads nowhere.
NAMED = 'ip address add 192.0.2.1 dev lo && hostname 192.0.2.1 && exec "$@"'
WITH_ADDRESS = ["unshare", "--uts", "sh", "-c", NAMED, "sh"]
TOKEN = os.urandom(32).hex()  # of the clusters that these tests start
RUN = [sys.executable, "-m", "hsdump", "run", "--launcher", "ray"]


@contextlib.contextmanager
def started(command, log_file):
    with tempfile.TemporaryDirectory() as scratch, log_file.open("wb") as log:
        env = with_system_programs() | {"RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0"}
        env["RAY_AUTH_TOKEN"] = TOKEN
        env["RAY_worker_niceness"] = "0"  # else a busy machine starves the actors
        env.pop("RAY_ADDRESS", None)
        process = psutil.Popen(command, env=env, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                kill_all([process, *process.children(recursive=True)])
                process.wait()


@pytest.fixture(scope="module")
def run_on_cluster(tmp_path_factory):
    """The command that runs a job on an existing cluster, which claims to have two GPUs."""
    log = tmp_path_factory.mktemp("ray") / "log"
    head = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--block"]
    head += ["--include-dashboard=false", "--num-cpus=2", "--num-gpus=2", "--port=6379"]
    with started([*ISOLATED, "env", "PYTHONUNBUFFERED=1", *head], log) as ray:
        wait_until(lambda: "Ray runtime started" in log.read_text() or is_gone(ray), log.read_text)
        assert not is_gone(ray), log.read_text()
        inside = ["nsenter", f"--target={ray.pid}", *SAME_USER, "--net"]
        yield [*inside, *RUN, "--ray-address", "127.0.0.1:6379"]


def await_actors(run, root, log, num_actors, num_shards=4, stage="dump"):
    """Return the actors' processes once that many units are committed."""

    def actors():
        assert run.poll() is None, log.read_text()
        workers = [worker for worker in live_workers(root) if worker.stage == stage]
        return len(shards(root)) >= num_shards and len(workers) == num_actors and workers

    workers = wait_until(actors, log.read_text)
    return [psutil.Process(int(worker.name.rpartition(":")[2])) for worker in workers]


def listening_addresses(process):
    """The addresses on which something listens in the process's network, in the kernel's hex."""
    tables = [Path(f"/proc/{process.pid}/net/{name}") for name in ("tcp", "tcp6")]
    sockets = [line.split() for table in tables for line in table.read_text().splitlines()]
    return {local.partition(":")[0][-8:] for _, local, _, state, *_ in sockets if state == "0A"}


@pytest.mark.vllm
def test_an_actor_per_gpu_and_one_of_them_killed_in_each_stage(
    run_on_cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_for_this_test")  # the cluster has started without it
    root, log = tmp_path / "dump", tmp_path / "log"
    with started([*run_on_cluster, *regenerating_flags(tmp_path, root)], log) as run:
        wait_until(lambda: num_answered(root) or is_gone(run), log.read_text)
        first = await_actors(run, root, log, num_actors=2, num_shards=0, stage="regenerate")
        assert {server.environ()["HF_TOKEN"] for server in first[0].children()} == {
            "hf_for_this_test"
        }
        first[0].kill()
        assert num_answered(root) < 320
        wait_until(lambda: shards(root) or is_gone(run), log.read_text)
        second = await_actors(run, root, log, num_actors=2, num_shards=1)
        second[0].kill()
        before = shards(root)
        assert run.wait(WAIT_SECONDS) == 0, log.read_text()
    wait_until(lambda: is_gone(first[1]) and is_gone(second[1]))
    assert log.read_text().count("Ray actors: 2, with 1 GPU each") == 2
    assert "hf_for_this_test" not in log.read_text()
    assert before.items() < shards(root).items()
    assert_regenerated_once_and_dumped(root)


def test_an_actor_reads_the_images_from_the_input(run_on_cluster, tmp_path):
    flags, log = image_job_flags(tmp_path, root := tmp_path / "dump"), tmp_path / "log"
    with started([*run_on_cluster, *flags, "--num-engines", "1"], log) as run:
        assert run.wait(WAIT_SECONDS) == 0, log.read_text()
    assert_images_match(root, image_rows(tmp_path))


def test_an_actors_fault_is_one_message_and_ends_the_actor(run_on_cluster, tmp_path):
    model = edited_model(tiny_model(), tmp_path / "model", lambda w: w.pop("model.norm.weight"))
    root, log = tmp_path / "dump", tmp_path / "log"
    with started([*run_on_cluster, *job_flags(tmp_path, root, 4), "--model", model], log) as run:
        (actor,) = await_actors(run, root, log, num_actors=1, num_shards=0)
        assert run.wait(WAIT_SECONDS) == 2, log.read_text()
    wait_until(lambda: is_gone(actor))  # it would hold its GPU
    assert "its files lack 1 weights" in log.read_text()
    assert "Traceback" not in log.read_text()


@pytest.mark.vllm
def test_vllm_lives_and_dies_with_its_actor_on_a_new_cluster_that_is_off_the_network(tmp_path):
    root, log = tmp_path / "dump", tmp_path / "log"
    flags = [*job_flags(tmp_path, root, 400, engine="vllm"), "--max-seq-len", "128"]
    with started([*ISOLATED, *WITH_ADDRESS, *RUN, *flags], log) as run:
        (actor,) = await_actors(run, root, log, num_actors=1)
        servers = actor.children(recursive=True)
        assert listening_addresses(run) == {"0100007F"}  # 127.0.0.1
        actor.send_signal(signal.SIGKILL)
        assert len(servers) > 2
        wait_until(lambda: all(map(is_gone, servers)), lambda: servers)
        before = shards(root)
        wait_until(lambda: len(shards(root)) > len(before) + 8 or is_gone(run), log.read_text)
        everything = run.children(recursive=True)
        assert run.wait(WAIT_SECONDS) == 0, log.read_text()
        wait_until(lambda: all(map(is_gone, everything)), lambda: everything)
    assert len(list((root / "logs").glob("vllm-*"))) == 2  # one start an actor, not one a batch
    assert before.items() < shards(root).items()
    assert_whole_and_right(root, 400)


def test_ctrl_c_commits_the_units_in_flight(run_on_cluster, tmp_path):
    root, log = tmp_path / "dump", tmp_path / "log"
    flags = [*job_flags(tmp_path, root, 4000), "--shard-size", "10MB"]
    with started([*run_on_cluster, *flags], log) as run:
        actors = await_actors(run, root, log, num_actors=2, num_shards=1)
        in_flight = wait_until(lambda: unfinished_shards(root))
        run.send_signal(signal.SIGINT)
        assert run.wait(WAIT_SECONDS) == 1, log.read_text()
    wait_until(lambda: all(map(is_gone, actors)))
    assert in_flight <= {inode for inode, _ in shards(root).values()}, log.read_text()
    assert f"This run dumped {len(hsdump.open(root)):,} " in log.read_text()
    assert hsdump.status(root).pending and not unfinished_shards(root)


def test_an_actor_that_ray_drops_ends_even_if_its_process_then_hangs():
    script = (
        "import time; from hsdump.jobs.launchers import ray_actor; ray_actor.EXIT_SECONDS = 1; "
        "ray_actor.StageActor(None, {}, {}, None); time.sleep(60)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGALRM
