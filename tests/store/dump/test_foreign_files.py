"""No command replaces or removes what hsdump did not write, or takes it for its own."""

import errno
import os
import shutil

import datasets
import pytest
import torch

import hsdump
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.store.containers import probe
from support.commands import call
from support.data import token_rows, write_jsonl
from support.dumps import ROWS, copy_dump, dump_rows, shared_dump
from support.models import tiny_model
from support.spoiling import contents

JOB = "--model {model} --input-file {rows} --output-dir {root}"
COMMANDS = [
    f"plan {JOB}",
    f"run {JOB} --engine transformers --format speculators",
    f"run {JOB} --regenerate",
    f"run {JOB} --launcher ray",
    f"submit {JOB} --dry-run",
    "send --input-file {rows} --output-dir {root} --base-url http://127.0.0.1:9",
    "export {dump} --format speculators --output-dir {root}",
    "export {dump} --format modelopt --output-dir {root}",
]


@pytest.mark.parametrize("line", COMMANDS)
def test_a_folder_with_a_users_dataset_is_refused_untouched(tmp_path, capsys, line):
    datasets.Dataset.from_list(ROWS).save_to_disk(root := tmp_path / "prepared")
    (root / "hidden_states").mkdir()
    (root / "hidden_states" / "hs_0.safetensors").write_bytes(b"from another tool")
    before, rows = contents(root), write_jsonl(tmp_path / "rows.jsonl", ROWS)
    places = {"model": tiny_model(), "rows": rows, "root": root, "dump": shared_dump()}
    refused = call(capsys, *line.format(**places).split())
    assert refused.status == 2 and "new or empty" in refused.err
    assert contents(root) == before


def test_a_folder_may_hold_the_input_and_hidden_files(tmp_path):
    (tmp_path / ".gitignore").touch()
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    config = {"input_file": rows, "output_dir": tmp_path, "engine": "transformers"}
    assert hsdump.run(hsdump.RunConfig(model=tiny_model(), **config)).complete


@pytest.mark.parametrize("name", ["README.md", "trainer_flags.txt"])
def test_a_note_that_its_user_has_edited_is_kept(tmp_path, name):
    root = copy_dump(tmp_path, "modelopt")
    (root / name).write_text("My own words.")
    assert dump_rows(root, [*ROWS, ROWS[0] | {"id": "more"}], format="modelopt").complete
    assert (root / name).read_text() == "My own words."


def test_vocab_replaces_only_its_own_files(tmp_path, capsys):
    root, folder = copy_dump(tmp_path), tmp_path / "vocab"
    command = "vocab", root, "--format", "modelopt", "--output-dir", folder, "--size"
    assert call(capsys, *command, 8).status == 0
    first = (path := folder / "d2t-8.pth").read_bytes()
    assert dump_rows(root, ROWS + token_rows(20, seed=1)).complete
    assert call(capsys, *command, 8).status == 2 and path.read_bytes() == first
    assert call(capsys, *command, 8, "--replace").status == 0 and path.read_bytes() != first
    torch.save(torch.arange(3), path)
    before, refused = contents(folder), call(capsys, *command, 8)
    assert refused.status == 2 and "move it away" in refused.err
    assert contents(folder) == before


@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
def test_a_lost_dump_json_comes_back_only_under_the_settings_of_the_states(tmp_path, format):
    root = tmp_path / "dump"
    dump_rows(root, format=format, layers="1,3,6", num_shards=2, shard_id_step=2)
    settings = (root / "dump.json").read_bytes()
    (root / "dump.json").unlink()
    before = contents(root)
    with pytest.raises(UsageError, match=r"has lost its dump\.json"):
        dump_rows(root, format=format)
    assert contents(root) == before
    assert dump_rows(root, format=format, layers="1,3,6").complete
    assert (root / "dump.json").read_bytes() == settings
    assert hsdump.verify(root, reference=True).faults == []


def test_an_export_does_not_count_on_a_file_of_another_dump(tmp_path, capsys):
    dump_rows(tmp_path / "other", model=tiny_model(seed=1), format="modelopt")
    command = "export", shared_dump(), "--format", "modelopt", "--output-dir", tmp_path / "export"
    assert call(capsys, *command).status == 0
    (ours,), (theirs,) = ((tmp_path / name).rglob("c0.pt") for name in ("export", "other"))
    shutil.copy(theirs, ours)
    refused = call(capsys, *command)
    assert refused.status and "c0.pt was made with other settings or another model" in refused.err
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    ("call_name", "ability"),
    [("ftruncate", "size in advance"), ("pwrite", "out of order"), ("rename", "rename")],
)
def test_a_mount_of_an_object_store_is_refused_at_planning(
    tmp_path, monkeypatch, call_name, ability
):
    def unsupported(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, call_name, unsupported)
    with pytest.raises(HsdumpError, match=f"{ability}.*dump to a disk, and copy"):
        dump_rows(tmp_path / "dump")
    assert contents(tmp_path / "dump") == {}


def test_a_mount_that_uploads_later_gets_a_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(probe, "_file_system_type", lambda _: "fuse.rclone")
    assert dump_rows(tmp_path / "dump").complete
    assert "rclone uploads a file only after it is closed" in capsys.readouterr().err
