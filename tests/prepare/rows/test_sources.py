import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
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
    data = ["d/a.JSONL", "d/b.json", "d/b.json.1", "d/part-00000", "d/sub/c.jsonl.gz"]
    write(*data, "d/README.md", "d/.hidden.jsonl", "d/.git/x.json", "d/notes.txt")
    write("d/dump/dump.json", "d/dump/plan.parquet", "d/view/view.json")
    write("d/version", text="1.0")
    os.symlink("..", "d/sub/loop")
    assert [source.name for source in find("d")] == data
    assert "2 file(s) not named as data, such as d/notes.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("read", "passed_over"),
    [
        ("train.jsonl", "test.jsonl validation.jsonl"),
        ("data/Train-00000-of-00001.jsonl extra.jsonl", "data/TEST-00000-of-00001.jsonl.gz"),
        ("gsm_train.jsonl train_sft/0.jsonl", "gsm_test.jsonl test_sft/0.jsonl"),
        ("chat.jsonl unit_test_writing.jsonl web_dev/a.jsonl", "val/0.jsonl eval_set.jsonl"),
        ("test_run/train.jsonl latest.jsonl", "test_run/dev.jsonl"),
        ("test-0.jsonl test-1.jsonl", ""),
    ],
)
def test_a_folder_with_splits_gives_its_training_files(capsys, read, passed_over):
    read, passed_over = ([f"test/{n}" for n in each.split()] for each in (read, passed_over))
    write(*read, *passed_over)
    assert ids("test") == sorted(read)
    assert ("of validation and test splits" in capsys.readouterr().err) == bool(passed_over)
    assert sorted(ids("test/**/*.jsonl*")) == sorted(ids("test", *passed_over))


def test_a_folder_with_splits_and_none_for_training_is_refused():
    write("d/test.jsonl", "d/dev.jsonl")
    with pytest.raises(UsageError, match="has no train split"):
        find("d")


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_limit_gives_no_row_of_a_file_whose_checksum_fails(compress):
    text = "".join(json.dumps({"id": n, "text": "word " * 20}) + "\n" for n in range(3000))
    packed = bytearray(compress(text.encode()))
    packed[-6] ^= 1
    Path("a.jsonl").write_bytes(packed)
    (source,) = find_sources(InputOptions(input_file="a.jsonl"), 1)
    with pytest.raises(UsageError, match="cut or corrupt"):
        next(source.records(checked=True))


def test_a_parquet_page_whose_checksum_fails_gives_no_row():
    table = pa.table({"id": ["the first", "the second"]})
    how = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, "a.parquet", write_page_checksum=True, **how)
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes().replace(b"first", b"fixst"))
    assert ids("a.parquet") == ["bad_json"] * 2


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


def carded(file, settings):
    lines = "".join(f"  {line}\n" for line in [f"data_files: {file}", *settings])
    write("d/README.md", text=f"---\nconfigs:\n- config_name: a\n{lines}---\n")
    (source,) = find("d")
    return [record.load() for record in source.records()]


def test_a_cards_filters_and_columns_count(datasets):
    os.mkdir("d")
    table = pa.table({"id": ["a", "b"], "ok": [True, False], "secret": ["x", "y"]})
    pq.write_table(table, "d/a.parquet")
    assert carded("a.parquet", ["columns: [id]"]) == [{"id": "a"}, {"id": "b"}]
    pq.write_table(table, "d/b.parquet")
    splits = "[{split: train, path: a.parquet}, {split: test, path: b.parquet}]"
    assert carded(splits, ["filters: [[ok, '==', true]]"]) == table.to_pylist()[:1]


@pytest.mark.parametrize(
    ("file", "data", "setting"),
    [
        ("a.csv", b"id,text\n007,'caf\xc3\xa9, noir'\n", 'quotechar: "\'"'),
        ("a.csv", b"id:text\n007:caf\xc3\xa9, noir\n", "sep: ':'"),
        ("a.csv", b"id;text\n007;caf\xe9, noir\n", "encoding: latin-1\n  sep: ';'"),
        ("a.jsonl", b'{"id": "007", "text": "caf\xe9, noir"}\n', "encoding: latin-1"),
    ],
)
def test_a_cards_settings_for_text_count(datasets, file, data, setting):
    os.mkdir("d")
    Path("d", file).write_bytes(data)
    assert carded(file, [setting]) == [{"id": "007", "text": "café, noir"}]


def test_two_folders_that_the_library_converts_do_not_share_its_cache(datasets):
    card = "---\nconfigs:\n- config_name: a\n  data_files: a.csv\n  column_names: [id]\n---\n"
    for folder, name in (("spring/quiz", "0042"), ("autumn/quiz", "None")):
        write(f"{folder}/README.md", text=card)
        write(f"{folder}/a.csv", text=f"{name}\n")
        assert ids(folder) == [name]
