"""`hsdump submit` on a real Slurm cluster."""

import json
import re
import shutil

import psutil
import pytest

import hsdump
from hsdump.cli.main import main
from hsdump.store.replies.status import regeneration_of
from support.clusters import (
    assert_regenerated_once_and_dumped,
    assert_whole_and_right,
    job_flags,
    regenerating_flags,
    shards,
    unfinished_shards,
)
from support.data import token_rows, write_jsonl
from support.images import assert_images_match, image_job_flags, image_rows
from support.models import tiny_model
from support.slurm import (
    MAX_ARRAY_SIZE,
    await_state,
    cancel_every_job,
    field,
    release,
    slurm,
    slurm_cluster,
)
from support.watching import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster():
        yield


@pytest.fixture
def submit(cluster, capsys):
    def submit(*flags):
        assert main(["submit", "--gpus-per-task", "0", *flags]) == 0
        return re.findall(r"Submitted job (\d+)", capsys.readouterr().out)[-1]

    yield submit
    cancel_every_job()


def log_of(root, task):
    return (root / "logs" / f"slurm-{task}.log").read_text()


@pytest.mark.vllm
def test_a_task_of_each_stage_is_warned_of_its_time_limit_commits_and_requeues(submit, tmp_path):
    def requeue(task, has_begun):
        wait_until(has_begun, lambda: log_of(root, task))
        slurm("scancel", "--batch", "--signal=USR1", task)
        await_state(task, "PENDING", restarts=1)
        assert "Stopping." in log_of(root, task)
        committed = shards(root)
        release(task)
        await_state(task, "COMPLETED", restarts=1)
        return committed

    root = tmp_path / "dump"
    job = submit(*regenerating_flags(tmp_path, root), "--tasks", "2")
    (first,) = set(slurm("squeue", "--noheader", "--format=%F").split()) - {job}
    for name in ("chat", "code"):
        (tmp_path / f"{name}.jsonl").unlink()  # tasks go by the plan

    assert not requeue(f"{first}_0", lambda: regeneration_of(root).is_begun(0))
    before = requeue(f"{job}_0", lambda: 0 in shards(root))
    for array in first, job:
        await_state(f"{array}_1", "COMPLETED", restarts=0)

    logs = log_of(root, f"{job}_0") + log_of(root, f"{job}_1")
    counts = [int(count) for count in re.findall(r"This run dumped (\d+)", logs)]
    assert len(counts) == 3 and sum(counts) == 320
    assert before.items() <= shards(root).items()
    assert_regenerated_once_and_dumped(root)


def test_pre_emption_requeues_scancel_does_not_and_the_rest_is_dealt_anew(submit, tmp_path):
    root = tmp_path / "dump"
    flags = job_flags(tmp_path, root, 3000)
    task = submit(*flags) + "_0"
    wait_until(lambda: shards(root), lambda: log_of(root, task))

    slurm("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    await_state(task, "PENDING", restarts=1)
    done = len(shards(root))
    release(task)
    wait_until(lambda: len(shards(root)) > done, lambda: log_of(root, task))
    slurm("scancel", task)
    await_state(task, "CANCELLED", restarts=1)
    assert log_of(root, task).count("This run dumped") == 2  # both times it ended in good order
    assert list((root / ".partial").iterdir()) == []

    (first,) = (root / "submissions").iterdir()
    (planned,) = json.loads(first.read_text())["units"]
    submit(*flags, "--tasks", "3", "--sbatch-option", "hold")
    (second,) = set((root / "submissions").iterdir()) - {first}
    shares = json.loads(second.read_text())["units"]
    assert sorted(u for share in shares for u in share) == sorted(set(planned) - set(shards(root)))
    assert len(shares) == 3 and max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_task_refuses_weights_that_changed_while_it_waited(submit, tmp_path):
    root, model = tmp_path / "dump", tmp_path / "model"
    flags = job_flags(tmp_path, root, 10)
    shutil.copytree(flags[1], model)
    setup = f"cp {tiny_model(seed=1)}/model.safetensors {model}"
    task = submit(*flags, "--model", str(model), "--setup", setup) + "_0"
    await_state(task, "FAILED", restarts=0)
    assert field(task, "ExitCode") == "2:0"
    assert "are not those that" in log_of(root, task) and not shards(root)


def test_requeues_are_bounded_and_only_for_a_task_that_was_stopped(submit, tmp_path):
    root = tmp_path / "dump"
    exits = "sh -c 'exit $((SLURM_ARRAY_TASK_ID ? 1 : 138))'"
    flags = "--tasks", "2", "--container", exits, "--max-requeues", "1"
    job = submit(*job_flags(tmp_path, root, 20), *flags)
    await_state(f"{job}_0", "PENDING", restarts=1)
    release(f"{job}_0")
    await_state(f"{job}_0", "FAILED", restarts=1)
    await_state(f"{job}_1", "FAILED", restarts=0)
    assert "--max-requeues (1) is used up" in log_of(root, f"{job}_0")


@pytest.mark.parametrize("name", ["a 'b' \"c\" #d 5%j $HOME `e` {f} é", "a\\b\n#SBATCH --hold"])
def test_users_text_stays_text(submit, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    comment = 'it\'s "5%" of $HOME \\ #1'
    flags = "--container", r"printf '<%s>'", "--sbatch-option", f"comment={comment}"
    job = submit(*job_flags(tmp_path, name, 10), *flags, "--setup", "echo one\r\necho two")
    assert slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%k") == comment
    await_state(f"{job}_0", "COMPLETED", restarts=0)
    (job_file,) = (tmp_path / name / "submissions").iterdir()
    arguments = f"<python3><-P><-m><hsdump.jobs.launchers.slurm_task><{job_file}><0>"
    assert log_of(tmp_path / name, f"{job}_0") == "one\ntwo\n" + arguments


def test_a_task_reads_the_images_from_the_input(submit, tmp_path):
    task = submit(*image_job_flags(tmp_path, root := tmp_path / "dump")) + "_0"
    await_state(task, "COMPLETED", restarts=0)
    assert_images_match(root, image_rows(tmp_path))


def test_a_failed_set_up_line_fails_the_task(submit, tmp_path):
    root = tmp_path / "dump"
    task = submit(*job_flags(tmp_path, root, 10), "--setup", "false") + "_0"
    await_state(task, "FAILED", restarts=0)
    assert not shards(root)


def test_slurms_refusal_is_passed_on(cluster, tmp_path, capsys):
    flags = job_flags(tmp_path, tmp_path / "dump", 10)
    assert main(["submit", *flags, "--gpus-per-task", "0", "--partition", "none"]) == 2
    assert "invalid partition" in capsys.readouterr().err.lower()


@pytest.mark.vllm
def test_scancel_in_the_middle_of_a_unit_commits_it_within_the_grace(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("KEEP_SPAWN", "1")
    root, rows = tmp_path / "dump", token_rows(2400, lengths=(100, 120))
    flags = [*job_flags(tmp_path, root, 0, engine="vllm"), "--max-seq-len", "128"]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    task = submit(*flags, "--shard-size", "30MB", "--grace", "25") + "_0"
    in_flight = wait_until(
        lambda: shards(root) and unfinished_shards(root), lambda: log_of(root, task)
    )
    slurm("scancel", task)
    await_state(task, "CANCELLED", restarts=0)

    committed = {inode for inode, _ in shards(root).values()}
    assert in_flight <= committed, log_of(root, task)
    stopped_at = int(re.search(r"This run dumped ([\d,]+)", log_of(root, task))[1].replace(",", ""))
    assert stopped_at == len(hsdump.open(root)) < len(rows)
    assert "back into the queue" not in log_of(root, task) and not unfinished_shards(root)


def test_an_array_is_throttled_and_fits_the_clusters_limit(submit, tmp_path, capsys):
    flags = [*job_flags(tmp_path, tmp_path / "dump", 100), "--sbatch-option", "hold"]
    assert main(["submit", *flags, "--gpus-per-task", "0", "--tasks", str(MAX_ARRAY_SIZE + 1)]) == 2
    assert f"at most {MAX_ARRAY_SIZE} tasks (MaxArraySize)" in capsys.readouterr().err
    job = submit(*flags, "--tasks", str(MAX_ARRAY_SIZE), "--max-running-tasks", "2")
    assert field(job, "ArrayTaskThrottle") == "2"


@pytest.mark.vllm
@pytest.mark.extended
def test_one_engine_on_two_nodes_restarts_as_one(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("KEEP_SPAWN", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    root = tmp_path / "dump"
    flags = [*job_flags(tmp_path, root, 300, engine="vllm"), "--max-seq-len", "128"]
    task = submit(*flags, "--nodes-per-task", "2", "--", "-tp", "2") + "_0"
    wait_until(
        lambda: shards(root) or field(task, "JobState") == "FAILED", lambda: log_of(root, task)
    )
    assert field(task, "NumNodes") == "2" and shards(root), log_of(root, task)

    (folder,) = (root / ".workers").glob("nodes-*")
    port = str(json.loads((folder / "start-000001").read_text())["port"])
    commands = ((each, each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
    (second,) = (each for each, words in commands if {"--headless", port} <= set(words))
    assert second.environ()["SLURMD_NODENAME"] == "n2"
    second.kill()
    await_state(task, "COMPLETED", restarts=0)
    assert log_of(root, task).count("Starting vLLM") == 4
    assert_whole_and_right(root, 300)
