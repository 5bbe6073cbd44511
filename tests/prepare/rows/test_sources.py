import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hsdump.common.errors import UsageError
from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.sources import find_sources

CARD = """---
configs:
- config_name: tides
  data_files:
  - split: train
    path: tides/train-*
  - split: test
    path: tides/test-*
- config_name: winds
  data_files: winds/*
---
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def datasets(tmp_path_factory, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


def write(*names, text=None):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text or json.dumps({"id": name}) + "\n")


def find(*names, **flags):
    return find_sources(InputOptions(input_file=names, **flags))


def ids(*names, **flags):
    found = []
    for source in find(*names, **flags):
        for record in source.records():
            try:
                found.append(record.load()["id"])
            except RowError as error:
                found.append(error.reason)
    return found


def test_a_folder_gives_its_data_files_in_order(capsys):
    data = ["d/a.JSONL", "d/b.json", "d/sub/c.jsonl.gz"]
    write(*data, "d/README.md", "d/.hidden.jsonl", "d/.git/x.json", "d/notes.txt")
    write("d/dump/dump.json", "d/dump/plan.parquet", "d/view/view.json")
    os.symlink("..", "d/sub/loop")
    assert [source.name for source in find("d")] == data
    assert "1 file(s) not named as data, such as d/notes.txt" in capsys.readouterr().err


def test_globs_and_files_named_twice():
    write("b.jsonl", "a.jsonl", "odd[1].jsonl", "sub/c.jsonl", "README.md")
    os.symlink("a.jsonl", "link.txt")
    assert ids("b.jsonl", "?.jsonl", "./a.jsonl", "link.txt") == ["b.jsonl", "a.jsonl"]
    assert ids("odd[1].jsonl") == ["odd[1].jsonl"]
    assert ids("**/?.jsonl") == ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    assert ids("*") == ["a.jsonl", "b.jsonl", "odd[1].jsonl", "sub/c.jsonl"]


def test_the_fingerprint_follows_the_file():
    write("a.jsonl")
    before = find("a.jsonl")[0].fingerprint
    assert find("./a.jsonl")[0].fingerprint == before
    os.utime("a.jsonl", ns=(1, 1))
    assert find("a.jsonl")[0].fingerprint != before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.jsonl", "no such file"),
        ("./missing", "no such file"),
        ("*.parquet", "matches no file"),
        ("empty", "holds no"),
        ("pipe", "not a regular file"),
        ("a.zip", "unpack it"),
        ("lfs.jsonl", "git lfs pull"),
    ],
)
def test_wrong_names(name, message):
    os.mkdir("empty")
    os.mkfifo("pipe")
    write("a.zip", text="PK\x03\x04")
    write("lfs.jsonl", text="version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UsageError, match=message):
        find(name)


def test_a_dataset_flag_is_not_ignored():
    write("a.jsonl")
    with pytest.raises(UsageError, match="names only files"):
        find("a.jsonl", dataset_split="test")


def test_local_json_needs_no_heavy_library():
    write("d/a.jsonl")
    program = (
        "import sys; from hsdump.prepare.rows import options, rows, sources\n"
        "[source] = sources.find_sources(options.InputOptions(input_file='d'))\n"
        "assert len(list(source.records())) == 1\n"
        "assert not {'datasets', 'pyarrow', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_dataset_with_configs_and_splits(datasets):
    write("json/README.md", text=CARD)
    write("json/tides/test-0.jsonl", "json/tides/train-1.jsonl", "json/winds/all.jsonl")
    write("json/tides/train-0.jsonl", text='{"id": 1}\nbroken\n{"id": "mixed"}\n')
    train = [1, "bad_json", "mixed", "json/tides/train-1.jsonl"]
    assert ids("json", dataset_config="tides") == train
    assert ids("json", dataset_config="tides", dataset_split="test") == ["json/tides/test-0.jsonl"]
    assert ids("json", dataset_config="winds") == ["json/winds/all.jsonl"]
    with pytest.raises(UsageError, match="one of: train, test"):
        find("json", dataset_config="tides", dataset_split="dev")
    with pytest.raises(UsageError, match="winds"):
        find("json")


def test_a_dataset_in_a_format_that_only_the_library_reads(datasets):
    write("table/train.csv", text="id,prompt\na,Why?\nb,How?\n")
    assert ids("table", dataset_split="train") == ["a", "b"]


def test_a_dataset_from_save_to_disk(datasets):
    rows = datasets.Dataset.from_dict({"id": list("abcd")})
    rows.select([3, 1, 0]).save_to_disk("saved/one", num_shards=2)
    datasets.DatasetDict(train=rows.select([0]), test=rows.select([2])).save_to_disk("saved/two")
    assert ids("saved/one") == ["d", "b", "a"]
    assert ids("saved/two", dataset_split="test") == ["c"]
    assert ids("saved") == ["d", "b", "a", "a"]
    with pytest.raises(UsageError, match="has no splits"):
        find("saved/one", dataset_split="test")


def test_a_name_that_is_neither_a_file_nor_a_dataset(datasets):
    with pytest.raises(UsageError, match="nobody/nothing is no file or folder"):
        find("nobody/nothing")


def test_two_folders_that_the_library_converts_do_not_share_its_cache(datasets):
    card = "---\nconfigs:\n- config_name: a\n  data_files: a.csv\n  column_names: [id]\n---\n"
    for folder, name in (("spring/quiz", "0042"), ("autumn/quiz", "None")):
        write(f"{folder}/README.md", text=card)
        write(f"{folder}/a.csv", text=f"{name}\n")
        assert ids(folder) == [name]
