"""speculators' rows stay contiguous, and each row's file stays its own, whatever happens."""

import itertools
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from datasets import load_from_disk
from safetensors.torch import load_file

from hsdump.common.errors import DamagedError
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from hsdump.store.formats import speculators
from support.data import token_row, token_rows
from support.trainer_dumps import (
    dump_rows,
    export_dump,
    flip_bit,
    hsdump_cli,
    items,
    poisoned,
    poisoned_model,
    saved_flags,
)
from support.watching import snapshot

FORMAT = "--format", "speculators"


def published_ids(root):
    """The conversations by row, once every row has been checked against its file."""
    dataset = load_from_disk(root)
    for row, item in enumerate(dataset):
        stored = load_file(root / "hidden_states" / f"hs_{row}.safetensors")
        assert torch.equal(stored["token_ids"], item["input_ids"])
        assert item["seq_len"] == len(item["loss_mask"]) == len(item["input_ids"])
    return list(dataset.with_format(None)["conversation_id"])


def assert_settled(root, rows):
    assert sorted(published_ids(root)) == sorted(row["id"] for row in rows)
    assert len(list(root.glob("hidden_states/*"))) == len(rows)
    assert not list(root.glob("incoming/*"))


def publish(root):
    dump = Dump(root)
    dump.format.publish(dump.plan)
    dump.format.rows.refresh()
    return dump.format.rows.num_rows


@pytest.fixture(scope="module")
def unpublished_original(rows, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculators.Speculators, "publish", lambda *_: 0)
        return dump_rows(tmp_path_factory.mktemp("rows") / "dump", rows, *FORMAT)


@pytest.fixture
def unpublished(unpublished_original, tmp_path, monkeypatch):
    monkeypatch.setattr(speculators, "PIECE_TOKENS", 250)  # several additions
    return shutil.copytree(unpublished_original, tmp_path / "dump")


def test_skips_failures_and_appended_input_leave_no_gap(rows, tmp_path):
    model, root = poisoned_model(tmp_path / "model"), tmp_path / "dump"
    first = [rows[0], token_row("long", [40] * 300), poisoned(rows[1]), {"id": "bad"}, *rows[2:6]]
    flags = *FORMAT, "--max-seq-len", 200, "--dismiss", "empty"
    assert_settled(dump_rows(root, first, *flags, model=model, status=1), [rows[0], *rows[2:6]])
    dump_rows(root, [*rows[6:], *first], *flags, model=model, status=1)
    assert_settled(root, [rows[0], *rows[2:]])


def test_a_later_share_gets_later_rows(rows, tmp_path):
    share = "--num-shards", 2, "--shard-id-begin", 1
    early = published_ids(dump_rows(tmp_path / "dump", rows, *FORMAT, *share))
    assert 0 < len(early) < len(rows)
    assert_settled(dump_rows(tmp_path / "dump", rows, *FORMAT), rows)
    assert published_ids(tmp_path / "dump")[: len(early)] == early


def halves(root):
    """The conversations that stock speculators trains on and validates on, given the flags."""
    ids, flags = published_ids(root), saved_flags(root)
    cut = int(len(ids) * float(flags[flags.index("--train-data-ratio") + 1]))
    return set(ids[:cut]), set(ids[cut:])


def test_the_last_rows_are_a_fair_holdout_also_after_growth_and_in_an_export(tmp_path):
    chats = token_rows(40, lengths=(12, 14))
    chats += [row | {"id": f"twin-{row['id']}"} for row in chats[:20]]
    root = tmp_path / "dump"
    dump_rows(root, chats, *FORMAT, "--num-shards", 2, "--shard-id-begin", 1)
    _, held_before = halves(dump_rows(root, chats, *FORMAT))
    train, held = halves(dump_rows(root, token_rows(4, seed=1), *FORMAT))
    assert len(train | held) == 64 and held_before < held and len(held) < 16
    for side in train, held:
        assert {name.startswith("s1-") for name in side} == {True, False}
        assert all((f"c{n}" in side) == (f"twin-c{n}" in side) for n in range(20))
    assert halves(export_dump(root, tmp_path / "export", "speculators")) == (train, held)
    assert hsdump_cli("verify", root) == 0


def test_a_repair_redoes_one_conversation_into_its_old_row(rows, tmp_path):
    root = dump_rows(tmp_path / "dump", rows, *FORMAT)
    victim = root / "hidden_states" / "hs_4.safetensors"
    flip_bit(victim)
    before = snapshot(root, "hs_*.safetensors")
    assert hsdump_cli("verify", root, "--repair") == 1
    assert_settled(dump_rows(root, rows, *FORMAT), rows)
    after = snapshot(root, "hs_*.safetensors")
    assert [path for path in after if after[path] != before[path]] == [victim]
    assert hsdump_cli("verify", root) == 0


@pytest.mark.parametrize("name", ["data-0000000.arrow", "state.json", "dataset_info.json"])
def test_a_damaged_dataset_file_is_found_and_remade(rows, tmp_path, name):
    root = dump_rows(tmp_path / "dump", rows, *FORMAT)
    flip_bit(root / name, 0 if name.endswith("json") else None)
    assert hsdump_cli("verify", root, "--repair") == 1
    assert_settled(dump_rows(root, rows, *FORMAT), rows)
    assert hsdump_cli("verify", root) == 0


def test_files_are_found_before_and_after_they_move(unpublished, rows):
    locate = pickle.loads(pickle.dumps(Dump(unpublished).format.rows)).path
    inodes = [locate(index).stat().st_ino for index in range(len(rows))]
    assert len(items(unpublished)) == len(rows)
    assert publish(unpublished) == len(rows)
    assert [locate(index).stat().st_ino for index in range(len(rows))] == inodes
    row = published_ids(unpublished).index(rows[3]["id"])
    assert locate(3) == unpublished / "hidden_states" / f"hs_{row}.safetensors"
    settled = snapshot(unpublished)
    publish(unpublished)
    assert snapshot(unpublished) == settled


def test_a_unit_without_its_marker_waits(unpublished, rows):
    Dump(unpublished).format.commit_path(0).unlink()
    plan = Plan(unpublished)
    is_trained = plan.holdout_ranks(speculators.HOLDOUT) >= 0  # the others wait for all units
    ready = [row["id"] for index, row in enumerate(rows) if is_trained[index]]
    ready = set(ready) - {each.id for each in plan.read_unit(0)}
    assert publish(unpublished) == len(ready) and set(published_ids(unpublished)) == ready


class Killed(BaseException):
    pass


def die_at(step, patch):
    """At that call, counted from 0, of those that give a file its name."""
    calls = itertools.count()

    def guarded(real):
        def call(*args):
            if next(calls) == step:
                raise Killed
            real(*args)

        return call

    for name in ("link", "replace"):
        patch.setattr(os, name, guarded(getattr(os, name)))


def test_a_kill_at_any_step_loses_nothing(unpublished, rows, tmp_path):
    for step in itertools.count():
        root = shutil.copytree(unpublished, tmp_path / str(step))
        try:
            with pytest.MonkeyPatch.context() as patch:
                die_at(step, patch)
                publish(root)
            break
        except Killed:
            assert len(items(root)) == len(rows)
            assert not (root / "state.json").exists() or published_ids(root)
            publish(root)
            assert_settled(root, rows)
    assert step > len(rows)


def test_workers_that_publish_at_once_agree(unpublished, rows, tmp_path):
    for attempt in range(5):
        root = shutil.copytree(unpublished, tmp_path / str(attempt))
        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(publish, [root] * 6)) == {len(rows)}
        assert_settled(root, rows)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_text("{")])
def test_a_damaged_mapping_never_renumbers_rows(unpublished, damage):
    publish(unpublished)
    damage(unpublished / "rows" / "0000000.json")
    with pytest.raises(DamagedError, match=r"0000000\.json"):
        publish(unpublished)
