"""A dump that release 0.1 began resumes under that release's defaults, by the same command."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import hsdump
from hsdump.cli.main import main
from hsdump.prepare.rows.files import file_stamp
from hsdump.store.dump.plan import Plan
from support.plans import chat
from support.releases import state_bytes

ARCHIVE = Path(__file__).parent / "fixtures" / "old_defaults" / "job.tar.xz"


@pytest.fixture
def commands(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")
    return {k: line.split() for k, line in json.loads(Path("commands.json").read_text()).items()}


def items(root):
    found = hsdump.open(root)
    return {i["conversation_id"]: [i["input_ids"].tolist(), i["loss_mask"].tolist()] for i in found}


def as_released(name):
    return json.loads(Path("whole.json").read_text())[name]


def as_if_never_moved(root):
    path = Path(root, "plan", "0000", "part.json")
    part = json.loads(path.read_text())
    part["input"]["fingerprints"] = [file_stamp(file) for file in sorted(Path("data").iterdir())]
    path.write_text(json.dumps(part))


@pytest.mark.parametrize(
    ("name", "is_moved"),
    [*((name, True) for name in ("defaults", "sample", "per-turn", "card")), ("sample", False)],
)
def test_it_opens_and_resumes_to_what_the_release_would_have_made(commands, capsys, name, is_moved):
    root, whole = Path(f"{name}.dump"), as_released(name)
    half, before = items(root), state_bytes(root)
    assert half and len(half) < len(whole) and half.items() <= whole.items()
    if not is_moved:
        as_if_never_moved(root)
    assert main(commands[name]) == 0
    assert items(root) == whole and state_bytes(root).items() > before.items()
    assert hsdump.verify(root).faults == [] and len(Plan(root).parts) == 1 + is_moved
    assert "now give other tokens" not in capsys.readouterr().err


def test_it_keeps_them_when_it_grows_or_is_resumed_by_its_folder(commands):
    record = Path("defaults.dump/dump.json")  # which names the model where the archive was made
    record.write_text(record.read_text().replace("/tmp/job", os.getcwd()))
    plan = [
        "plan",
        *(word for word in commands["defaults"][1:] if word not in ("--engine", "transformers")),
    ]
    with open("data/train.jsonl", "a") as file:
        file.write(json.dumps(chat("No.", id="new", label=False)) + "\n")
    assert main([*plan, "--", "--chat-template", "other.jinja"]) == 0
    os.utime("data/train.jsonl")
    assert main(["run", "--output-dir", "defaults.dump", "--engine", "transformers"]) == 0
    grown = items("defaults.dump")
    assert grown.pop("new") and grown == as_released("defaults")


def test_the_changelogs_flags_give_the_old_result_in_a_new_dump(commands):
    line = "run --model model --engine transformers --output-dir new --no-per-turn --dismiss *"
    assert main([*line.split(), "--input-file", "data", "--input-file", "data/test.jsonl"]) == 0
    assert items("new") == as_released("defaults")


def test_a_plan_with_nothing_dumped_gets_todays_defaults(commands):
    shutil.rmtree("defaults.dump/shards")
    assert main(commands["defaults"]) == 2  # for its mistyped column
    line = "plan --model model --layers final --input-file data --output-dir defaults.dump"
    assert main([*line.split(), "--dismiss", "left_out"]) == 0
    planned = Plan(Path("defaults.dump")).catalog()["id"].to_pylist()
    assert planned == ["turns:t0", "turns:t1", "turn-label", "runs"]
