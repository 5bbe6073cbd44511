"""Rows count as dumped, and files as damaged, only on evidence."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

import hsdump
from hsdump.common import commit
from hsdump.common.errors import HsdumpError
from hsdump.engines.hooked_model import HookedModel
from hsdump.store.codecs import CODECS
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.space import bytes_needed
from support.data import token_rows
from support.dumps import ROWS, copy_dump, dump_rows, edit_tensors, first_file, flip_bit
from support.models import edited_model, tiny_model

FORMATS = ["shards", "modelopt", "speculators"]
HUGE_TOKEN = 505


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    def enlarge(weights):
        weights["model.embed_tokens.weight"][HUGE_TOKEN] = 1e6

    model = edited_model(tiny_model(), tmp_path_factory.mktemp("huge") / "model", enlarge)
    return {"model": model, "dtype": "fp16"}


def with_huge_token(row, place):
    ids = list(row["input_ids"])
    ids[place] = HUGE_TOKEN
    return row | {"input_ids": ids}


@pytest.mark.parametrize("format", FORMATS)
def test_a_failed_row_stays_undumped_when_its_record_is_lost(tmp_path, overflowing, format):
    root, rows = tmp_path / "dump", [with_huge_token(ROWS[0], -1), *ROWS[1:]]
    assert dump_rows(root, rows, format=format, **overflowing).status.failed == 1
    shutil.rmtree(root / "failures")
    assert hsdump.status(root).pending == 1
    assert len(list(hsdump.open(root))) == len(hsdump.open(root)) == len(rows) - 1
    again = dump_rows(root, rows, format=format, **overflowing)
    assert not again.complete and again.status.failed == 1


def test_an_overflow_in_a_shared_prefix_fails_its_rows_together(tmp_path, overflowing, monkeypatch):
    sizes, forward = [], HookedModel.forward

    def counting(model, batch):
        sizes.append(len(batch))
        return forward(model, batch)

    monkeypatch.setattr(HookedModel, "forward", counting)
    rows = [with_huge_token(row, 0) for row in token_rows(40, lengths=(12, 16))]
    result = dump_rows(
        tmp_path / "dump", [*rows, ROWS[0] | {"id": "sound"}], shard_size="1GB", **overflowing
    )
    assert (result.status.failed, result.status.dumped) == (40, 1)
    assert sum(sizes) < 3 * len(rows)


@pytest.mark.parametrize("name", ["input_ids", "loss_mask"])
@pytest.mark.parametrize("format", ["shards", "modelopt"])
def test_open_returns_no_other_tokens_than_were_planned(tmp_path, format, name):
    root = copy_dump(tmp_path, format)
    if format == "shards":
        data = first_file(root).read_bytes()
        size = int.from_bytes(data[:8], "little")
        flip_bit(
            first_file(root), 8 + size + json.loads(data[8 : 8 + size])[name]["data_offsets"][0]
        )
    else:
        edit_tensors(first_file(root), lambda tensors: tensors[name][:1].bitwise_xor_(1))
    with pytest.raises(HsdumpError, match=first_file(root).name):
        list(hsdump.open(root))


@pytest.mark.parametrize("error", [ImportError("Numba needs an older NumPy"), MemoryError()])
@pytest.mark.parametrize("format", ["shards", "speculators"])
def test_a_repair_moves_nothing_over_a_fault_of_its_own(tmp_path, monkeypatch, format, error):
    def broken(*_, **__):
        raise error

    root = copy_dump(tmp_path, format, dtype="fp8")
    monkeypatch.setattr(type(CODECS["fp8"]), "decode", broken)
    result = hsdump.verify(root, repair=True)
    assert "could not be checked" in result.faults[0] and result.set_aside == []


def test_the_space_of_a_killed_runs_files_counts_as_free(tmp_path, monkeypatch):
    root = tmp_path / "dump"
    dump_rows(root, deadline="2020-01-01T00:00:00")
    survey = Dump(root).survey()
    needed = bytes_needed(Dump(root).settings, survey.plan, ~survey.dumped, "bf16")
    temp = commit.temp_path(root)
    temp = temp.with_name(
        temp.name.replace(f"-{os.getpid()}-", f"-{2**22 + 1}-")
    )  # no such process
    temp.write_bytes(os.urandom(needed))

    def disk_usage(_):
        free = needed + 4096 - (needed if temp.exists() else 0)
        return SimpleNamespace(total=2 * needed, used=2 * needed - free, free=free)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    assert dump_rows(root).complete and not temp.exists()


@pytest.mark.parametrize("name", ["units", "catalog", "tokens-00000"])
def test_a_plan_whose_files_were_swapped_is_named(tmp_path, name):
    part = copy_dump(tmp_path) / "plan" / "0000"
    shutil.copy(part / f"{name}.parquet", part / "ledger.parquet")
    with pytest.raises(HsdumpError, match=r"ledger\.parquet is damaged.*restore"):
        dump_rows(tmp_path / "dump")


def test_a_resume_reads_no_tokens_of_most_units(tmp_path, monkeypatch):
    root, rows = tmp_path / "dump", token_rows(20)
    assert dump_rows(root, rows, shard_size=1).complete
    read, read_unit = [], Plan.read_unit
    monkeypatch.setattr(Plan, "read_unit", lambda plan, n: read.append(n) or read_unit(plan, n))
    assert dump_rows(root, rows, shard_size=1).complete and sorted(read) == [0, 19]
