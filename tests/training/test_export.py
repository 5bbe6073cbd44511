import json
import shutil
import types

import pytest
import torch

import hsdump
from hsdump.store.writer.disk import PendingFile
from support.data import random_tokens, token_rows
from support.trainer_dumps import (
    dump_rows,
    export_dump,
    flip_bit,
    hsdump_cli,
    items,
    poisoned,
    poisoned_model,
)
from support.watching import snapshot

SAMPLES = {
    "modelopt": "*.pt",
    "speculators": "hs_*.safetensors",
    "specforge": "*.ckpt",
    "shards": "unit-*.safetensors",
}
each_format = pytest.mark.parametrize("format", SAMPLES)


def assert_same(root, source):
    found, wanted = items(root), items(source)
    assert found.keys() == wanted.keys()
    for name, item in found.items():
        assert item["source"] == wanted[name]["source"]
        for key in item.keys() - {"conversation_id", "source"}:
            assert torch.equal(item[key], wanted[name][key]), (name, key)
    assert hsdump_cli("verify", root) == 0


def counts(root, capsys):
    capsys.readouterr()
    hsdump_cli("status", root, "--json")
    status = json.loads(capsys.readouterr().out)
    return status["dumped"], status["failed"], status["pending"]


@each_format
def test_an_export_reads_like_its_source_and_is_written_once(shards, tmp_path, format):
    untouched = snapshot(shards)
    root = export_dump(shards, tmp_path / "out", format)
    assert_same(root, shards)
    before = snapshot(root)
    export_dump(shards, root, format)
    assert snapshot(root) == before
    assert snapshot(shards) == untouched


@pytest.mark.parametrize("format", ["modelopt", "specforge"])
def test_only_samples_match_a_trainers_glob(shards, rows, tmp_path, format):
    root = export_dump(shards, tmp_path / "out", format, "--layers", "eagle3")
    for trainer in ("modelopt", "speculators", "specforge"):
        assert hsdump_cli("vocab", root, "--size", 64, "--format", trainer) == 0
    flip_bit(next(root.rglob(SAMPLES[format])))
    assert hsdump_cli("verify", root, "--repair") == 1
    export_dump(shards, root, format, "--layers", "eagle3")
    matches = [path for glob in ("*.pt", "*.ckpt", "*.ckpt.gz") for path in root.rglob(glob)]
    assert len(matches) == len(rows)
    assert hsdump_cli("verify", root) == 0


def test_a_subset_in_another_type_keeps_its_shared_prefixes(shards, tmp_path):
    root = export_dump(shards, tmp_path / "out", "shards", "--layers", "3,6", "--dtype", "bf16")
    assert list(hsdump.open(root).layers) == [3, 6]
    for name, item in items(root).items():
        wanted = items(shards)[name]["aux_hidden_states"][:, [1, 4]].bfloat16()
        assert torch.equal(item["aux_hidden_states"], wanted)
    size, source_size = (sum(p.stat().st_size for p in r.glob("shards/*")) for r in (root, shards))
    assert size < 0.3 * source_size


def test_one_preset_can_be_taken_from_joined_ones(rows, tmp_path):
    source = dump_rows(tmp_path / "source", rows[:2], "--layers", "eagle3,dflash,7")
    root = export_dump(source, tmp_path / "out", "modelopt", "--layers", "eagle3")
    assert (hsdump.open(source).layers, hsdump.open(root).layers) == ([2, 3, 4, 5, 6, 7], [2, 4, 5])
    for item, whole in zip(hsdump.open(root), hsdump.open(source), strict=True):
        assert torch.equal(item["aux_hidden_states"], whole["aux_hidden_states"][:, [0, 2, 3]])


def test_one_trainers_files_can_become_anothers(shards, tmp_path):
    first = export_dump(shards, tmp_path / "first", "speculators")
    assert_same(export_dump(first, tmp_path / "second", "modelopt"), shards)


@each_format
def test_a_grown_source_adds_only_what_is_new(rows, tmp_path, format, capsys):
    source = dump_rows(tmp_path / "source", rows[:5])
    root = export_dump(source, tmp_path / "out", format)
    before = snapshot(root, SAMPLES[format])
    export_dump(dump_rows(source, rows), root, format)
    assert "Exported 12 of 12 conversations (7 new)" in capsys.readouterr().out
    # speculators' files get new names, so that the held-out rows stay last.
    assert before and set(before.values()) < set(snapshot(root, SAMPLES[format]).values())
    assert_same(root, source)


def test_an_unfinished_source_is_exported_as_far_as_it_goes(rows, tmp_path, capsys):
    source = dump_rows(tmp_path / "source", rows, "--num-shards", 2, "--shard-id-step", 2)
    root = export_dump(source, tmp_path / "out", "speculators", status=1)
    assert "The source is not finished" in capsys.readouterr().out
    assert counts(root, capsys) == counts(source, capsys) != (12, 0, 0)
    assert_same(export_dump(dump_rows(source, rows), root, "speculators"), source)


def test_shares_add_up(shards, tmp_path):
    root, share = tmp_path / "out", ["--num-shards", 2, "--shard-id-step", 2, "--shard-id-begin"]
    assert 0 < len(items(export_dump(shards, root, "speculators", *share, 1))) < 12
    assert_same(export_dump(shards, root, "speculators", *share, 0), shards)


@each_format
def test_a_full_disk_stops_it_and_the_same_line_resumes(
    shards, tmp_path, format, monkeypatch, capsys
):
    root, real_open, opened = tmp_path / "out", PendingFile.__init__, []

    def open_or_fail(*args):
        opened.append(args)
        if len(opened) > 2:
            raise OSError(28, "No space left on device")
        return real_open(*args)

    with monkeypatch.context() as patch:
        patch.setattr(PendingFile, "__init__", open_or_fail)
        export_dump(shards, root, format, "--workers", 1, status=1)
    assert "Free some space" in capsys.readouterr().err
    assert not list(root.glob(".partial/*"))
    assert_same(export_dump(shards, root, format), shards)


@pytest.mark.parametrize("stored_as", ["shards", "speculators", "modelopt"])
@pytest.mark.parametrize("damage", [flip_bit, lambda path: path.write_bytes(b"cut")])
def test_damage_is_left_out_and_follows_after_a_repair(rows, tmp_path, stored_as, damage, capsys):
    source = dump_rows(tmp_path / "source", rows, "--format", stored_as)
    healthy, victim = (
        items(shutil.copytree(source, tmp_path / "copy")),
        min(source.rglob(SAMPLES[stored_as])),
    )
    damage(victim)
    root = export_dump(source, tmp_path / "out", "specforge", status=1)
    output = capsys.readouterr()
    assert str(victim) in output.err and "verify --repair" in output.out
    assert 0 < len(items(root)) < len(rows)
    for name, item in items(root).items():
        assert torch.equal(item["aux_hidden_states"], healthy[name]["aux_hidden_states"])
    hsdump_cli("verify", source, "--repair")
    dump_rows(source, rows, "--format", stored_as)
    assert_same(export_dump(source, root, "specforge"), source)


@each_format
def test_rows_that_failed_in_the_source_are_failed_in_the_export(rows, tmp_path, format, capsys):
    model, rows = poisoned_model(tmp_path / "model"), [*rows[:3], poisoned(rows[3]), *rows[4:]]
    source = dump_rows(tmp_path / "source", rows, model=model, status=1)
    root = export_dump(source, tmp_path / "out", format, status=1)
    assert "1 failed with not_finite" in capsys.readouterr().out
    assert counts(root, capsys) == (11, 1, 0)
    assert items(root).keys() == items(source).keys()


@each_format
def test_a_state_too_large_for_fp16_fails_its_row_alone(rows, tmp_path, format, capsys):
    model, rows = poisoned_model(tmp_path / "model", 1e6), [*rows[:3], poisoned(rows[3]), *rows[4:]]
    source = dump_rows(tmp_path / "source", rows, model=model)
    for _ in range(2):
        root = export_dump(source, tmp_path / "out", format, "--dtype", "fp16", status=1)
        assert "1 failed with overflow" in capsys.readouterr().out
        assert counts(root, capsys) == (11, 1, 0)
    assert items(root).keys() == items(source).keys() - {rows[3]["id"]}


@pytest.mark.parametrize(
    ("format", "flags", "message"),
    [
        ("modelopt", "--layers 2,7", "has no layer 7"),
        ("modelopt", "--dtype fp8", "reads no fp8"),
        ("modelopt", "--no-final-state", "needs the final state"),
        ("specforge", "--layers final", "needs aux layers"),
        ("eagle", "--layers 2", "only the final state"),
        ("shards", "--layers final --no-final-state", "nothing is left"),
    ],
)
def test_what_cannot_be_written_is_refused_first(shards, tmp_path, format, flags, message, capsys):
    assert not export_dump(shards, tmp_path / "out", format, *flags.split(), status=2).exists()
    assert message in capsys.readouterr().err


def test_an_export_shrinks_a_dump_and_keeps_its_shared_rows(tmp_path):
    rows = token_rows(6, lengths=(150, 200), prefix=random_tokens(100))
    source = dump_rows(tmp_path / "full", rows, "--dtype", "bf16", "--shard-size", "1GiB")
    small = export_dump(source, tmp_path / "small", "shards", "--dtype", "int4")
    assert hsdump.status(small).bytes < 0.32 * hsdump.status(source).bytes
    assert hsdump.verify(small, reference=True).faults == []


def test_the_norm_cannot_be_undone(shards, tmp_path, capsys):
    first = export_dump(shards, tmp_path / "first", "modelopt")
    assert not export_dump(first, tmp_path / "second", "speculators", status=2).exists()
    assert "the last state before the norm" in capsys.readouterr().err


def test_a_folder_that_holds_something_else_is_refused(shards, tmp_path, capsys):
    def refused(source, root, *flags):
        before = snapshot(root)
        export_dump(source, root, "modelopt", *flags, status=2)
        assert snapshot(root) == before
        return capsys.readouterr().err

    root = export_dump(shards, tmp_path / "out", "modelopt")
    other = dump_rows(tmp_path / "other", token_rows(4, seed=5), "--layers", "dflash")
    coarse = export_dump(shards, tmp_path / "coarse", "shards", "--dtype", "fp8")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "sample.pt").touch()
    assert "another plan" in refused(other, root)
    assert "--layers" in refused(shards, root, "--layers", "2,3")
    assert "another type" in refused(coarse, root, "--dtype", "fp32")
    assert "sample.pt" in refused(shards, tmp_path / "theirs")
    assert "overlaps" in refused(other, other)
    assert "overlaps" in refused(other, other / "inside")


def test_an_export_that_does_not_fit_is_refused(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=9, free=9))
    root = export_dump(shards, tmp_path / "out", "modelopt", status=1)
    assert "--ignore-free-space" in capsys.readouterr().err
    assert not list(root.rglob("*.pt"))
    export_dump(shards, root, "modelopt", "--ignore-free-space")
