import gzip
import shutil

import pytest
import torch

import hsdump
from hsdump.common.errors import DamagedError
from support.dumps import ROWS, edit_tensors, shared_dump
from support.peers import write_peer


@pytest.mark.parametrize("format", ["modelopt", "specforge", "speculators", "eagle"])
def test_another_tools_folder_opens(format, tmp_path):
    written = write_peer(tmp_path, format, layers=() if format == "eagle" else (2, 4, 5))
    dataset = hsdump.open(tmp_path)
    assert dataset.layers is None
    assert dataset.lengths.tolist() == [len(row["input_ids"]) for row in ROWS[:4]]
    last_key = "pre_norm_states" if format == "speculators" else "hidden_states"
    for item, row, (aux, last) in zip(dataset, ROWS[:4], written, strict=True):
        assert item["input_ids"].tolist() == row["input_ids"]
        assert item["loss_mask"].tolist() == row["loss_mask"]
        assert torch.equal(item["aux_hidden_states"], aux) and torch.equal(item[last_key], last)
    assert dataset.ids[1] == ("1" if format == "speculators" else "part/c1")


def test_our_own_files_open_without_their_dump(tmp_path):
    shutil.copytree(shared_dump("modelopt") / "data", tmp_path / "data")
    loose = hsdump.open(tmp_path)
    for item in hsdump.open(shared_dump("modelopt")):
        other = loose.by_id(item["conversation_id"])
        assert torch.equal(other["aux_hidden_states"], item["aux_hidden_states"])


def test_a_state_flagged_as_before_the_norm_does_not_pass_for_one_after_it(tmp_path):
    write_peer(tmp_path, "modelopt", wrong_norm=True, hidden_states_prenorm=True)
    item = hsdump.open(tmp_path)[0]
    assert "pre_norm_states" in item and "hidden_states" not in item


def test_compressed_and_old_torch_files_read_the_same(tmp_path):
    written = write_peer(tmp_path, "specforge")
    first, second = sorted(tmp_path.glob("part/*"))[:2]
    first.with_suffix(".ckpt.gz").write_bytes(gzip.compress(first.read_bytes()))
    first.unlink()
    torch.save(torch.load(second), second, _use_new_zipfile_serialization=False)
    for item, (aux, _) in zip(hsdump.open(tmp_path), written, strict=True):
        assert torch.equal(item["aux_hidden_states"], aux)
    assert hsdump.verify(tmp_path).ok


def test_a_file_without_a_mask_trains_on_every_token(tmp_path):
    write_peer(tmp_path, "modelopt")
    edit_tensors(tmp_path / "part" / "c0.pt", lambda tensors: tensors.pop("loss_mask"))
    assert hsdump.open(tmp_path)[0]["loss_mask"].tolist() == [1] * len(ROWS[0]["input_ids"])


def test_a_pickled_object_is_not_loaded(tmp_path):
    write_peer(tmp_path, "modelopt", source=tmp_path)
    with pytest.raises(DamagedError, match="more than tensors and text"):
        hsdump.open(tmp_path)[0]
