import shutil

import pytest
import torch

import hsdump
from hsdump.cli.main import main
from support.dumps import cut, edit_tensors, flip_bit
from support.models import tiny_model
from support.peers import write_peer


def reference_faults(root, **flags):
    return hsdump.verify(root, reference=True, model=tiny_model(), **flags).faults


@pytest.mark.parametrize(
    "format", ["modelopt", "speculators", "specforge", "specforge-dflash", "eagle"]
)
def test_a_right_folder_passes(format, tmp_path):
    write_peer(tmp_path, format)
    flags = ["--reference", "--format", format, "--model", str(tiny_model())]
    assert main(["verify", str(tmp_path), *flags]) == 0


def test_layers_in_the_wrong_numbering_are_named(tmp_path):
    write_peer(tmp_path, "modelopt", layers=(1, 3, 4))
    assert [fault.partition(" (")[0] for fault in reference_faults(tmp_path)] == [
        "slot 0 holds layer 1, not 2",
        "slot 1 holds layer 3, not 4",
        "slot 2 holds layer 4, not 5",
    ]
    assert reference_faults(tmp_path, layers="1,3,4") == []
    with pytest.raises(hsdump.UsageError, match="holds 3 layers"):
        reference_faults(tmp_path, layers="1,3")


@pytest.mark.parametrize(
    ("format", "side"), [("modelopt", "before"), ("specforge", "before"), ("speculators", "after")]
)
def test_a_wrong_norm_is_named(format, side, tmp_path):
    write_peer(tmp_path, format, wrong_norm=True)
    (fault,) = reference_faults(tmp_path)
    assert fault.startswith(f"the last state is {side} the norm")


def test_modelopts_flag_for_the_norm_is_honoured_and_must_not_be_mixed(tmp_path):
    write_peer(tmp_path, "modelopt", wrong_norm=True, hidden_states_prenorm=True)
    assert reference_faults(tmp_path) == []
    edit_tensors(tmp_path / "part/c2.pt", lambda tensors: tensors.pop("hidden_states_prenorm"))
    (fault,) = hsdump.verify(tmp_path).faults
    assert "c2.pt" in fault and "but most files have" in fault


def test_damaged_files_are_named_and_set_aside(tmp_path):
    write_peer(tmp_path, "modelopt")
    flip_bit(tmp_path / "part/c0.pt", 9000)
    cut(tmp_path / "part/c1.pt", 9000)
    edit_tensors(tmp_path / "part/c2.pt", lambda t: t["hidden_states"][4].fill_(torch.nan))
    torch.save(torch.zeros(3), tmp_path / "part/d2t.pt")
    wanted = ["c0.pt fails the checksum", "c1.pt is cut short", "c2.pt holds NaN", "d2t.pt holds a"]
    for fault, words in zip(hsdump.verify(tmp_path, repair=True).faults, wanted, strict=True):
        assert words in fault
    assert {path.name for path in tmp_path.rglob("*.pt")} == {"c3.pt", "d2t.pt"}  # it is whole


def test_files_saved_without_checksums_pass(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        write_peer(tmp_path, "modelopt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert hsdump.verify(tmp_path).faults == []


def test_speculators_files_must_line_up_with_the_arrow_rows(tmp_path):
    write_peer(tmp_path, "speculators")
    files = tmp_path / "hidden_states"
    shutil.copy(files / "hs_0.safetensors", files / "hs_1.safetensors")
    (files / "hs_3.safetensors").rename(files / "hs_4.safetensors")
    wanted = ["other token ids than Arrow row 1", "hs_3.safetensors is missing", "no Arrow row"]
    for fault, words in zip(hsdump.verify(tmp_path).faults, wanted, strict=True):
        assert words in fault


def test_a_reference_needs_the_model(tmp_path, capsys):
    write_peer(tmp_path, "modelopt")
    assert main(["verify", str(tmp_path), "--reference"]) == 2
    assert "needs --model" in capsys.readouterr().err
