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
from support.data import token_row
from support.trainer_dumps import dump_rows, flip_bit, hsdump_cli, items, poisoned, poisoned_model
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
    assert published_ids(root) == [row["id"] for row in rows]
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
    flags = *FORMAT, "--max-seq-len", 200
    assert_settled(dump_rows(root, first, *flags, model=model, status=1), [rows[0], *rows[2:6]])
    dump_rows(root, [*rows[6:], *first], *flags, model=model, status=1)
    assert_settled(root, [rows[0], *rows[2:]])


def test_a_later_share_gets_later_rows(rows, tmp_path):
    share = "--num-shards", 2, "--shard-id-begin", 1
    early = published_ids(dump_rows(tmp_path / "dump", rows, *FORMAT, *share))
    by_id = {row["id"]: row for row in rows}
    late = [row for row in rows if row["id"] not in early]
    assert early and late
    assert_settled(dump_rows(tmp_path / "dump", rows, *FORMAT), [*map(by_id.get, early), *late])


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
    assert locate(3) == unpublished / "hidden_states" / "hs_3.safetensors"
    settled = snapshot(unpublished)
    publish(unpublished)
    assert snapshot(unpublished) == settled


def test_a_unit_without_its_marker_waits(unpublished, rows):
    Dump(unpublished).format.commit_path(0).unlink()
    waiting = len(Plan(unpublished).read_unit(0))
    assert publish(unpublished) == len(rows) - waiting
    assert published_ids(unpublished) == [row["id"] for row in rows[waiting:]]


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
