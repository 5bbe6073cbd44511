"""`export`, `vocab`, `info` and `verify` on a view that merges parts of two real dumps."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import hsdump
from hsdump.dataset.verify.result import VerifyResult
from hsdump.store.dump.folder import Dump, Failure
from hsdump.store.dump.plan import Plan, source_names
from support.commands import call
from support.data import random_tokens, token_rows
from support.models import tiny_model
from support.trainer_dumps import dump_rows, export_dump, flip_bit, items
from support.trainer_loaders import LOADERS, check_seen
from support.watching import snapshot

ROWS = {"a": token_rows(8, prefix=random_tokens(20)), "b": token_rows(5, lengths=(61, 70))}
LEFT_OUT = ["a/c1", "a/c2", "a/c6", "b/c0"]
CHOSEN = {
    name: row
    for dump, rows in ROWS.items()
    for row in rows
    if (name := f"{dump}/{row['id']}") not in LEFT_OUT
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merge")
    a = dump_rows(folder / "a", ROWS["a"], "--max-seq-len", 100)
    b = dump_rows(folder / "b", ROWS["b"], "--format", "speculators", "--max-seq-len", 200)
    (folder / "ids.txt").write_text("\n".join(LEFT_OUT))
    flags = {"output_dir": folder / "view", "exclude_ids": folder / "ids.txt"}
    hsdump.select(hsdump.SelectConfig(dumps=[a, b], **flags))
    return folder


@pytest.fixture
def view(original, tmp_path):
    """A copy, beside copies of its dumps."""
    return shutil.copytree(original, tmp_path / "copy") / "view"


def shard_of(root, name):
    """The file that holds a conversation, and the chosen ones in it."""
    catalog = Plan(root).catalog().to_pylist()
    [unit] = [line["unit"] for line in catalog if line["id"] == name]
    held = {f"a/{line['id']}" for line in catalog if line["unit"] == unit}
    return Dump(root).format.commit_path(unit), held & CHOSEN.keys()


@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
def test_an_export_is_a_dump_of_the_chosen_conversations(view, tmp_path, format):
    root = export_dump(view, tmp_path / "export", format)
    exported, sources = items(root), {name: items(view.parent / name) for name in ROWS}
    assert list(exported) == list(CHOSEN)
    for name, item in exported.items():
        for key in ("input_ids", "loss_mask", "aux_hidden_states", "hidden_states"):
            assert torch.equal(item[key], sources[name[0]][name[2:]][key]), (name, key)
    result = hsdump.verify(root)
    assert (result.faults, result.num_conversations) == ([], len(CHOSEN))
    assert Dump(root).settings.max_seq_len == 200
    names = [name.rpartition("/")[2] for name in source_names(Plan(root)).to_pylist()]
    assert names == 5 * ["a-8.jsonl"] + 4 * ["b-5.jsonl"]


@pytest.mark.slow
def test_a_trainers_loader_sees_the_models_states_in_the_export(view, tmp_path):
    seen = LOADERS["modelopt"](export_dump(view, tmp_path / "export", "modelopt"))
    check_seen(seen, list(CHOSEN.values()), tiny_model(dtype="float32"), [2, 4, 5, "post"])


def test_an_export_goes_on_in_shares_and_as_its_dumps_fill(view, tmp_path):
    shard, held = shard_of(view.parent / "a", "c0")
    shard.rename(tmp_path / "later")
    unit = Plan(view.parent / "a").catalog()["unit"][0].as_py()
    Dump(view.parent / "a").record_failure(0, Failure(unit, "refused", "no"))
    config = {"dump": view, "output_dir": tmp_path / "export", "format": "modelopt"}
    shares = [
        hsdump.export(
            hsdump.ExportConfig(**config, num_shards=2, shard_id_begin=n, shard_id_step=2)
        )
        for n in range(2)
    ]
    assert sum(share.planned for share in shares) == len(CHOSEN)
    assert [index for share in shares for index in share.failures] == [0]
    assert set(items(tmp_path / "export")) == CHOSEN.keys() - held
    (tmp_path / "later").rename(shard)
    config["dump"] = view.parent.rename(tmp_path / "moved") / "view"
    result = hsdump.export(hsdump.ExportConfig(**config))
    assert (result.complete, result.added, result.failures) == (True, len(held), {})
    assert list(items(tmp_path / "export")) == list(CHOSEN)


def test_an_export_takes_no_other_view_and_no_damaged_state(view, tmp_path, capsys):
    shard, held = shard_of(view.parent / "a", "c0")
    flip_bit(shard)
    root = export_dump(view, tmp_path / "export", "shards", status=1)
    assert str(shard) in capsys.readouterr().err and set(items(root)) == CHOSEN.keys() - held
    call(capsys, "select", view, "--sample", 8, "--output-dir", tmp_path / "other")
    before = snapshot(root)
    export_dump(tmp_path / "other", root, "shards", status=2)
    assert "holds another plan" in capsys.readouterr().err and snapshot(root) == before
    export_dump(view, view.parent / "b" / "inside", "shards", status=2)


def test_an_export_of_mixed_types_remembers_each(view, tmp_path, capsys):
    small = export_dump(view.parent / "b", tmp_path / "small", "shards", "--dtype", "fp8")
    call(capsys, "select", view.parent / "a", small, "--output-dir", tmp_path / "mixed")
    root = export_dump(tmp_path / "mixed", tmp_path / "export", "modelopt")
    assert Dump(root).settings.dtype == "bf16"
    assert hsdump.verify(root, reference=True, sample=13).faults == []


def test_an_export_needs_its_states_from_every_dump(view, tmp_path, capsys):
    normed = export_dump(view.parent / "b", tmp_path / "normed", "modelopt")
    call(capsys, "select", view.parent / "a", normed, "--output-dir", tmp_path / "mixed")
    export_dump(tmp_path / "mixed", tmp_path / "export", "speculators", status=2)
    assert f"modelopt files in {normed}" in capsys.readouterr().err


def test_the_vocabulary_counts_only_the_chosen(view, capsys):
    pairs = (
        pair for r in CHOSEN.values() for pair in zip(r["input_ids"], r["loss_mask"], strict=True)
    )
    counts = Counter(token for token, trained in pairs if trained)
    expected = sorted(sorted(counts, key=lambda token: (-counts[token], token))[:40])
    assert "name the trainer" in call(capsys, "vocab", view, "--size", 40).err
    before = snapshot(view.parent / "b")
    result = hsdump.vocab(hsdump.VocabConfig(dump=view, size=40, format="speculators"))
    assert result.token_ids.tolist() == expected
    assert (np.load(view / "vocab" / "d2t-40.npy") + np.arange(40)).tolist() == expected
    assert snapshot(view.parent / "b") == before


def test_info_adds_up_the_dumps_and_shows_where_they_differ(view, capsys):
    shard, held = shard_of(view.parent / "a", "c0")
    shard.unlink()
    info = json.loads(call(capsys, "info", view, "--json").out)
    tokens = sum(len(row["input_ids"]) for name, row in CHOSEN.items() if name not in held)
    assert (info["planned"], info["dumped"], info["tokens"]) == (9, 9 - len(held), tokens)
    assert (info["layers"], info["format"], info["trainer_flags"]) == ([2, 4, 5], None, [])
    dumps = [(each["path"], each["id_prefix"], each["planned"]) for each in info["dumps"]]
    assert dumps == [(str(view.parent / "a"), "a/", 5), (str(view.parent / "b"), "b/", 4)]
    text = call(capsys, "info", view).out
    assert f"{9 - len(held)} of 9 planned" in text and "dump 2: speculators" in text


def test_verify_recomputes_the_chosen_of_each_dump(view):
    result = hsdump.verify(view, reference=True)
    assert (result.faults, result.num_conversations, result.num_compared) == ([], 9, 9)


def test_verify_sees_faults_in_the_view_and_no_others(view, tmp_path, capsys):
    a = view.parent / "a"
    shard, held = shard_of(a, "c0")
    (path := tmp_path / "ids.txt").write_text("\n".join(held))
    call(capsys, "select", view, "--exclude-ids", path, "--output-dir", tmp_path / "rest")
    flip_bit(shard)
    assert [str(shard) in fault for fault in hsdump.verify(view).faults] == [True]
    assert hsdump.verify(tmp_path / "rest").ok
    repaired = hsdump.verify(view, repair=True)
    assert [path.parent for path in repaired.set_aside] == [a / "damaged"]
    assert f"incomplete: {len(held)} of 5 conversations" in repaired.faults[-1]
    assert hsdump.verify(tmp_path / "rest").ok
    shutil.rmtree(a)
    outcome = call(capsys, "verify", view)
    assert outcome.status == 1 and f"needs the dump {a}, which is missing" in outcome.out


def test_the_scores_of_two_dumps_are_joined():
    total = VerifyResult()
    for tokens, loss, cosine in (100, 1.0, 0.9), (300, 3.0, 0.99):
        scores = {"teacher_loss": loss, "teacher_accuracy": loss / 4, "cosines": {"2": cosine}}
        total.add(VerifyResult(teacher_tokens=tokens, **scores))
    assert (total.teacher_loss, total.teacher_accuracy, total.cosines) == (2.5, 0.625, {"2": 0.9})
