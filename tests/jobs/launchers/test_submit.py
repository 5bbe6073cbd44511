"""What `submit` and the Ray launcher decide before any cluster is involved."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

import hsdump
from hsdump.cli.flags import read_flags
from hsdump.cli.main import main, parse
from hsdump.common.options import split
from hsdump.jobs.job import Job
from hsdump.jobs.launchers import slurm_task as task
from hsdump.jobs.launchers.ray import pool_shape, split_batches
from support.clusters import assert_whole_and_right, job_flags
from support.models import tiny_model

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture(autouse=True)
def no_sbatch(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def job_file(script):
    return re.search(r"hsdump.jobs.launchers.slurm_task (\S+)", script)[1]


def test_one_config_file_serves_submit_plan_and_run(tmp_path, capsys):
    config = tmp_path / "job.yaml"
    config.write_text(
        "tasks: 2\npartition: gpu\naccount: a b\ntime: 4:00:00\nmem: 64G\ncpus_per_task: 8\n"
        "sbatch_option: [qos=high, --exclusive]\nsetup: |\n  module load cuda\n  export A=$B\n"
        "container: apptainer exec --nv x.sif\ngrace: 60\n"
    )
    flags = [*job_flags(tmp_path, tmp_path / "dump", 20), "--config", str(config)]
    assert main(["submit", *flags, "--dry-run"]) == 0
    script = capsys.readouterr().out
    wanted = "array=0-1 partition=gpu time=4:00:00 mem=64G cpus-per-task=8 gres=gpu:1 qos=high"
    for option in [*wanted.split(), "exclusive", "requeue", "signal=B:USR1@100", 'account="a b"']:
        assert f"\n#SBATCH --{option}\n" in script
    assert "\nmodule load cuda\nexport A=$B\n" in script
    assert "\napptainer exec --nv x.sif python3 -P -m hsdump" in script
    subprocess.run(["/bin/bash", "-n"], input=script, text=True, check=True)
    assert main(["plan", *flags]) == main(["run", *flags]) == 0
    assert main(["submit", *flags]) == 0
    assert "Nothing is left to dump" in capsys.readouterr().err


def test_tasks_need_neither_the_input_nor_the_working_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = [*job_flags(Path(), "dump", 12), "--model", os.path.relpath(tiny_model())]
    assert main(["submit", *flags, "--tasks", "64", "--api-key", "sesame", "--dry-run"]) == 0
    script = capsys.readouterr().out
    document = Path(job_file(script)).read_text()
    assert json.loads(document)["units"] == [[0], [1], [2]] and "--array=0-2\n" in script
    assert "sesame" not in script + document
    Path("rows.jsonl").write_text("edited")
    monkeypatch.chdir("/")
    assert [task.main(job_file(script), number) for number in "0120"] == [0] * 4
    assert_whole_and_right(tmp_path / "dump", 12)


def test_a_task_that_meets_the_deadline_does_not_ask_to_be_requeued(tmp_path, capsys):
    flags = job_flags(tmp_path, tmp_path / "dump", 12)
    assert main(["submit", *flags, "--deadline", "0s", "--dry-run"]) == 0
    assert task.main(job_file(capsys.readouterr().out), "0") == 1


def test_a_task_gets_a_tensor_parallel_group_of_gpus(tmp_path, capsys):
    flags = job_flags(tmp_path, tmp_path / "dump", 4, engine="vllm")
    assert main(["submit", *flags, "--dry-run", "--", "-tp", "4"]) == 0
    assert "#SBATCH --gres=gpu:4\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("run", ["--regenerate-args", "-tp 2"], "no effect without --regenerate"),
        ("run", ["--", "--speculative-config", "{}"], "a dump only prefills"),
        ("run", ["--launcher", "ray", "--base-url", "http://127.0.0.1:1"], "own engines"),
        ("run", ["--ray-address", "auto"], "no effect without --launcher ray"),
        ("submit", ["--launcher", "ray"], "own engines"),
        ("submit", ["--tasks", "0"], "--tasks"),
        ("submit", ["--partition", "a\n#SBATCH --hold"], "one line"),
        ("submit", ["--sbatch-option", "comment=a\nb"], "one line"),
        ("submit", ["--sbatch-option", "array=0-9"], "sets that itself"),
        ("submit", ["--sbatch-option=-p x"], "long options"),
        ("submit", ["--", "--api-key", "sesame"], "would be stored"),
        ("submit", ["--", "--hf-token=sesame"], "would be stored"),
    ],
)
def test_a_wrong_call_is_refused_before_planning(tmp_path, capsys, command, flags, message):
    assert main([command, *job_flags(tmp_path, tmp_path / "dump", 4, engine="vllm"), *flags]) == 2
    error = capsys.readouterr().err
    assert message in error and "sesame" not in error
    assert not (tmp_path / "dump").exists()


def test_without_slurm_the_message_says_so(tmp_path, capsys):
    assert main(["submit", *job_flags(tmp_path, tmp_path / "dump", 4)]) == 2
    assert "sbatch is not on the PATH" in capsys.readouterr().err


def test_strict_submits_nothing_when_a_row_is_invalid(tmp_path, capsys):
    flags = job_flags(tmp_path, tmp_path / "dump", 4)
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write('{"id": "empty"}\n')
    assert main(["submit", *flags, "--strict", "--dismiss", "empty"]) == 1
    assert "nothing was submitted" in capsys.readouterr().err


def test_ray_gets_an_actor_per_group_of_gpus_on_one_node():
    def shape(gpus, cpus, num_units=100):
        nodes = [{"GPU": count, "CPU": cpus} for count in gpus]
        return pool_shape(["--tensor-parallel-size", "4"], nodes, None, num_units)

    assert shape([0, 8, 6, 2], cpus=96) == (3, 4, 16)
    assert shape([8, 8], cpus=12, num_units=2) == (2, 4, 6)
    assert shape([0, 0], cpus=2) == (1, 0, 2)
    with pytest.raises(hsdump.UsageError, match="on one node"):
        shape([2, 2], cpus=8)


@pytest.mark.parametrize("sizes", [range(1, 33), range(8, 129)])
def test_rays_batches_hold_every_unit_once_and_end_small(sizes):
    batches = list(split_batches(range(2000), 4, sizes))
    assert [unit for batch in batches for unit in batch] == list(range(2000))
    assert len(batches[0]) == sizes[-1] and [len(b) for b in batches[-4:-1]] == [sizes[0]] * 3
    assert len(list(split_batches(range(4), 4, sizes))) == 4


def test_each_stage_has_its_own_engine_settings(tmp_path, capsys):
    flags = [*job_flags(tmp_path, tmp_path / "dump", 20, engine="vllm"), "--regenerate"]
    flags += ["--regenerate-args", "-tp 2 -pp 2", "--nodes-per-task", "2", "--tasks", "2"]
    draft = '{"method": "mtp", "num_speculative_tokens": 1}'
    assert main(["submit", *flags, "--dry-run", "--", "-tp", "2", "-sc", draft]) == 0
    chain = capsys.readouterr().out
    (tmp_path / "sbatch").write_text('#!/bin/bash\necho "7;cluster"\necho "$* $(</dev/stdin)" >&2')
    (tmp_path / "sbatch").chmod(0o755)
    said = subprocess.run(["/bin/bash"], input=chain, text=True, capture_output=True).stderr
    first, second = said.split("--dependency=afterok:7 --kill-on-invalid-dep=yes")
    assert "--gres=gpu:2" in first and "--gres=gpu:1" in second and "--export=ALL" in first
    regenerating, dumping = (json.loads(Path(job_file(it)).read_text()) for it in (first, second))
    assert draft in regenerating["settings"]["vllm_args"]
    assert split(Job, dumping["job"]).dump_worker.engines.servers.vllm_flags == [
        "--tensor-parallel-size",
        "2",
    ]
    assert task.main(job_file(second), "0") == 1  # as if it were started too early


@pytest.mark.parametrize("name", ["slurm.yaml", "slurm-container.yaml"])
def test_the_example_configs_are_valid(name):
    args = parse(["submit", "--config", str(CONFIGS / name)])
    assert read_flags(args, hsdump.SubmitConfig).tasks > 1


def test_the_kubernetes_pods_take_every_share_once():
    job = yaml.safe_load((CONFIGS / "kubernetes" / "job.yaml").read_text())["spec"]
    (container,) = job["template"]["spec"]["containers"]
    shares = []
    for index in range(job["completions"]):
        words = [word.replace("$(POD_INDEX)", str(index)) for word in container["args"]]
        shares += (config := read_flags(parse(words), hsdump.RunConfig)).shard_ids
    assert shares == list(range(config.num_shards))


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", ["cpus-per-task=4"]),
        ("--gpus-per-task 8", ["cpus-per-task=32"]),
        ("--cpus-per-task 2", ["cpus-per-task=2"]),
        ("--sbatch-option cpus-per-gpu=6", ["cpus-per-gpu=6"]),
    ],
)
def test_a_task_gets_several_cpus_for_each_gpu(tmp_path, capsys, flags, wanted):
    job = job_flags(tmp_path, tmp_path / "dump", 5)
    assert main(["submit", *job, *flags.split(), "--dry-run"]) == 0
    assert re.findall(r"#SBATCH --(cpus\S+)", capsys.readouterr().out) == wanted
