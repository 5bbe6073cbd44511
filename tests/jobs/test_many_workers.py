"""What a worker asks of the file server, and what it leaves alone, among hundreds of others."""

import os
import random
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest

import hsdump
from hsdump.common import commit
from hsdump.store.dump.folder import Dump, Failure
from support.data import token_rows, write_jsonl
from support.dumps import dump_rows
from support.models import tiny_model
from support.mounts import recording

ROWS, NUM_WORKERS = token_rows(24), 8
FLAGS = {"shard_size": 4000, "skip_proofs": True}  # a unit for each row
SHARE = {"num_shards": NUM_WORKERS, "shard_id_step": NUM_WORKERS, "shard_id_begin": 1}


@pytest.mark.parametrize("format", ["shards", "specforge"])
def test_a_worker_touches_no_other_workers_unit_and_still_counts_them(format, tmp_path):
    root = tmp_path / "dump"
    dump_rows(root, ROWS, format=format, **FLAGS)
    dump = Dump(root)
    for unit in 9, 10:
        dump.format.commit_path(unit).unlink()
    dump.record_failure(dump.plan().read_unit(10)[0].index, Failure(10, "refused", "No."))
    with recording(root) as calls:
        result = dump_rows(root, ROWS, format=format, **FLAGS, **SHARE)
    paths = (str(path) for name, path in calls if name != "scandir")  # which finds any one file
    named = (re.search(r"(?:unit-|data/|failures/)(\d+)", path) for path in paths)
    assert {int(match[1]) for match in named if match} == {1, 9, 17}
    exact = hsdump.status(root)
    assert result.complete and (exact.dumped, exact.failed) == (23, 1)
    assert replace(result.status, bytes=exact.bytes, reasons=exact.reasons) == exact
    assert result.status.bytes == pytest.approx(exact.bytes, rel=0.25)


def test_shuffled_reading_opens_one_file_for_an_item(tmp_path):
    root = tmp_path / "dump"
    rows = write_jsonl(root.with_suffix(".jsonl"), ROWS)
    flags = {"model": tiny_model(), "input_file": rows, "output_dir": root, "shard_size": 130_000}
    hsdump.plan(hsdump.RunConfig(**flags))
    for limit in 10, None:  # so that units have two passes
        dump_rows(root, ROWS, limit=limit, skip_proofs=True)
    assert list(root.glob("shards/*.1.safetensors"))
    dataset = hsdump.open(root)
    with recording(root) as calls:
        for position in random.Random(0).sample(range(len(ROWS)), len(ROWS)):
            assert dataset[position]["input_ids"].tolist() == ROWS[position]["input_ids"]
    assert [name for name, _ in calls].count("open") == len(ROWS)


@pytest.fixture
def temp_of_another_machine(tmp_path, monkeypatch):
    """That machine has this one's host name and pid namespace, and its process is not here."""

    def make():
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_text", lambda _: "another boot id")
            patch.setattr(os, "getpid", lambda: 2**22 + 1)
            commit._host.cache_clear()
            path = commit.temp_path(tmp_path)
        commit._host.cache_clear()
        path.touch()
        return path

    return make


def test_live_temporary_files_of_other_machines_are_kept_and_few_are_looked_at(
    temp_of_another_machine, tmp_path
):
    temps = [temp_of_another_machine() for _ in range(100)]
    with recording(tmp_path) as calls:
        commit.remove_dead_temps(tmp_path)
    assert all(map(Path.exists, temps)) and len(calls) < 20
    for path in temps:
        os.utime(path, (0, time.time() - 2 * commit.FOREIGN_TEMP_SECONDS))
    commit.remove_dead_temps(tmp_path)
    assert not any(map(Path.exists, temps))
