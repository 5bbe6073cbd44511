import gc
import os
import pickle
import shutil

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModel

import hsdump
from hsdump.common.errors import DamagedError
from hsdump.store.containers import mapping
from support.data import token_rows
from support.dumps import ROWS, copy_dump, cut, dump_rows, first_file, miswrite, shared_dump
from support.models import edited_model, tiny_model
from support.plans import make_plan

FORMATS = ["shards", "modelopt", "speculators", "specforge", "specforge-dflash", "eagle"]
TENSORS = ["input_ids", "loss_mask", "aux_hidden_states", "hidden_states"]


@pytest.fixture(params=["mapped", "copied"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(mapping, "MIN_MAPPED_BYTES", 1 if request.param == "mapped" else 2**40)


def assert_matches_model(dataset, model, layers, rows=ROWS, tolerance=0.03):
    body = AutoModel.from_pretrained(model, dtype=torch.float32)
    assert len(dataset) == len(rows)
    for item, row in zip(dataset, rows, strict=True):
        assert item["conversation_id"] == row["id"]
        for key in ("input_ids", "loss_mask"):
            assert item[key].dtype == torch.int64 and item[key].tolist() == row[key]
        with torch.no_grad():
            states = body(item["input_ids"][None], output_hidden_states=True).hidden_states
        wanted = torch.stack([states[k][0] for k in [*layers, -1]], dim=1)
        found = torch.cat([item["aux_hidden_states"], item["hidden_states"][:, None]], dim=1)
        assert found.shape == wanted.shape
        assert ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max() < tolerance


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_models_states_in_input_order(format, either_way):
    dataset, layers = hsdump.open(shared_dump(format)), [] if format == "eagle" else [2, 4, 5]
    assert dataset.layers == layers
    assert_matches_model(dataset, tiny_model(), layers)


@pytest.mark.parametrize("format", ["shards", "speculators"])
def test_fp8_reads_as_bf16(format):
    dataset = hsdump.open(shared_dump(format, dtype="fp8"))
    assert dataset[0]["aux_hidden_states"].dtype == dataset[0]["hidden_states"].dtype
    assert dataset[0]["hidden_states"].dtype == torch.bfloat16
    assert_matches_model(dataset, tiny_model(), [2, 4, 5], tolerance=0.06)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_the_final_norm_is_derived(family, tmp_path):
    model = tiny_model(family, dtype="float32")
    dump_rows(tmp_path / "dump", ROWS[:3], model=model)
    assert b'\\"pre\\"]' in first_file(tmp_path / "dump").read_bytes()[:4096]  # and no "post"
    assert_matches_model(hsdump.open(tmp_path / "dump"), model, [2, 4, 5], ROWS[:3], 1e-4)


@pytest.mark.parametrize("format", ["shards", "specforge-dflash"])
def test_without_a_final_state_an_item_has_none(format):
    item = hsdump.open(shared_dump(format, no_final_state=True))[0]
    assert set(item) == {"conversation_id", "source", "position_ids", *TENSORS[:3]}
    assert item["aux_hidden_states"].shape[1:] == (3, 128)


@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
def test_changing_an_item_changes_neither_the_file_nor_another_read(format, tmp_path, either_way):
    root = copy_dump(tmp_path, format)
    dataset, before = hsdump.open(root), first_file(root).read_bytes()
    held = list(dataset)
    wanted = [{key: item[key].clone() for key in TENSORS} for item in held]
    for item in dataset:
        for key in TENSORS:
            item[key].fill_(7)
    for items in (held, dataset):
        assert all(torch.equal(a[k], b[k]) for a, b in zip(items, wanted, strict=True) for k in b)
    assert first_file(root).read_bytes() == before


def test_ids_lengths_and_look_up_need_no_states(tmp_path):
    root = copy_dump(tmp_path)
    dataset = hsdump.open(root)
    assert dataset.by_id("c4")["input_ids"].tolist() == ROWS[4]["input_ids"]
    assert dataset[-1]["conversation_id"] == "c8"
    with pytest.raises(KeyError):
        dataset.by_id("c9")
    for position in (9, -10):
        with pytest.raises(IndexError):
            dataset[position]
    for shard in (root / "shards").iterdir():
        cut(shard, 0)
    dataset = hsdump.open(root)
    assert dataset.ids == [row["id"] for row in ROWS]
    assert dataset.lengths.tolist() == [len(row["input_ids"]) for row in ROWS]


@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
def test_an_unfinished_dump_shows_what_was_committed_when_it_was_opened(format, tmp_path):
    root = tmp_path / "dump"
    dump_rows(root, format=format, num_shards=2, shard_id_step=2)
    early = hsdump.open(root)
    assert 0 < len(early) < len(ROWS)
    rows = [*ROWS, *token_rows(2, seed=1)]
    dump_rows(root, rows, format=format)
    assert_matches_model(early, tiny_model(), [2, 4, 5], [r for r in ROWS if r["id"] in early.ids])
    assert hsdump.open(root).ids == [row["id"] for row in rows]


def test_a_dump_that_is_only_planned_is_empty(tmp_path):
    rows = shared_dump().with_suffix(".jsonl")
    make_plan(hsdump.RunConfig(model=tiny_model(), input_file=rows, output_dir=tmp_path))
    dataset = hsdump.open(tmp_path)
    assert (len(dataset), dataset.ids, dataset.lengths.tolist()) == (0, [], [])


@pytest.mark.parametrize("format", ["shards", "modelopt"])
def test_a_failed_conversation_is_left_out(format, tmp_path):
    def poison(weights):
        weights["model.embed_tokens.weight"][505] = torch.nan

    rows = [*ROWS[:2], {**ROWS[2], "input_ids": [505, *ROWS[2]["input_ids"][1:]]}, *ROWS[3:]]
    model = edited_model(tiny_model(), tmp_path / "model", poison)
    dump_rows(tmp_path / "dump", rows, model=model, format=format)
    assert_matches_model(hsdump.open(tmp_path / "dump"), model, [2, 4, 5], ROWS[:2] + ROWS[3:])
    (fault,) = hsdump.verify(tmp_path / "dump").faults
    assert "incomplete: 1 conversations failed" in fault and "not_finite" in fault


@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
def test_live_items_hold_no_file_open_and_free_their_mappings(format, monkeypatch):
    monkeypatch.setattr(mapping, "MIN_MAPPED_BYTES", 1)
    dataset, process = hsdump.open(shared_dump(format)), psutil.Process()

    def mappings():
        return sum("/dump/" in m.path for m in process.memory_maps(grouped=False))

    assert all(dataset)  # each shard's tables are cached from here on
    gc.collect()
    monkeypatch.setattr(mapping, "MAX_MAPPINGS", len(mapping._live) + 40)
    descriptors, before = process.num_fds(), mappings()
    items = [dataset[position % len(dataset)] for position in range(100)]
    assert process.num_fds() <= descriptors
    assert before < mappings() <= before + (100 if format == "modelopt" else 40)
    del items
    assert mappings() == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
def test_workers_read_what_the_main_process_does(format, either_way):
    dataset = hsdump.open(shared_dump(format))
    wanted = {item["conversation_id"]: item for item in dataset}
    sent = pickle.loads(pickle.dumps(dataset))  # as a spawned worker gets it
    for item in DataLoader(sent, batch_size=None, shuffle=True, num_workers=2):
        other = wanted.pop(item["conversation_id"])
        assert all(torch.equal(item[key], other[key]) for key in TENSORS)
    assert not wanted


@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
@pytest.mark.parametrize("spoil", [os.remove, lambda path: cut(path, 9000)])
def test_a_file_spoilt_after_it_was_read_is_an_error_that_names_it(format, spoil, tmp_path):
    root = copy_dump(tmp_path, format)
    dataset, path = hsdump.open(root), first_file(root)
    assert all(dataset)
    spoil(path)
    with pytest.raises(DamagedError, match=f"{path} is (missing|cut short).*hsdump verify"):
        list(dataset)


def test_a_shard_that_was_replaced_is_read_anew(tmp_path):
    root = copy_dump(tmp_path)
    dataset = hsdump.open(root)
    assert all(dataset)
    unshared = miswrite(root, tmp_path / "unshared", lambda slots, conversation: {})
    shutil.copytree(unshared / "shards", root / "shards", dirs_exist_ok=True)
    assert_matches_model(dataset, tiny_model(), [2, 4, 5])


def test_what_is_no_dump_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(hsdump.UsageError, match="is not a dump"):
            hsdump.open(path)
