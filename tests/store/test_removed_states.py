"""No reader, export or trainer gets the states of a row that has left its input."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import hsdump
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from hsdump.store.formats import speculators
from support.commands import call
from support.data import random_tokens, token_row, token_rows, write_jsonl
from support.models import tiny_model
from support.trainer_dumps import export_dump, items

ROWS = token_rows(6, lengths=(12, 20))
CLEANED = [ROWS[0], token_row("c1", random_tokens(14, seed=9)), *ROWS[3:]]


def config(root, rows, **flags):
    data = write_jsonl(root.with_name("rows.jsonl"), rows)
    model = tiny_model(dtype="float32")
    flags |= {"engine": "transformers", "shard_size": "100KiB"}
    return hsdump.RunConfig(model=model, input_file=data, output_dir=root, **flags)


def contents(found):
    return sorted((str(name), torch.as_tensor(ids).tolist()) for name, ids in found)


def assert_holds(root, rows):
    """For `hsdump.open`, and for a reader that takes the trainer's files as it finds them."""
    wanted = contents((row["id"], row["input_ids"]) for row in rows)
    readers = [root]
    if (root / "units").exists():
        readers.append(
            shutil.copytree(root, root.with_name("files"), ignore=lambda *_: ["dump.json"])
        )
    for reader in readers:
        assert contents((name, item["input_ids"]) for name, item in items(reader).items()) == wanted
        assert len(hsdump.open(reader)) == len(rows)
    shutil.rmtree(root.with_name("files"), ignore_errors=True)


@pytest.mark.parametrize("format", ["shards", "modelopt", "specforge", "speculators"])
def test_removed_states_are_hidden_and_can_be_deleted(tmp_path, capsys, format):
    root, view = tmp_path / "dump", tmp_path / "view"
    hsdump.run(config(root, ROWS, format=format))
    hsdump.select(hsdump.SelectConfig(dumps=root, output_dir=view))
    unchanged = [row for row in ROWS if row in CLEANED]
    hsdump.plan(config(root, CLEANED, format=format))
    for reader in (root, view):
        assert_holds(reader, unchanged)

    result = hsdump.run(config(root, ROWS, format=format))
    assert (result.complete, result.conversations) == (True, 0)
    assert_holds(root, ROWS)

    assert hsdump.run(config(root, CLEANED, format=format)).conversations == 1
    assert_holds(root, CLEANED)
    assert hsdump.verify(root).faults == []
    assert json.loads(call(capsys, "info", root, "--json").out)["planned"] == len(CLEANED)

    def removed():
        return list(map(json.loads, call(capsys, "status", root, "--removed").out.splitlines()))

    assert [(line["id"], len(line["states"])) for line in removed()] == [("c1", 1), ("c2", 1)]
    for path in {path for line in removed() for path in line["states"]}:
        Path(path).unlink()
    assert hsdump.run(hsdump.RunConfig(output_dir=root)).complete
    assert_holds(root, CLEANED)
    assert not any(line["states"] for line in removed()) and hsdump.verify(root).faults == []


@pytest.mark.parametrize("format", ["modelopt", "speculators"])
def test_an_export_drops_them_too_and_a_new_one_has_not_even_their_tokens(tmp_path, format):
    root = tmp_path / "dump"
    hsdump.run(config(root, ROWS))
    earlier = export_dump(root, tmp_path / "earlier", format)
    hsdump.run(config(root, CLEANED))
    for export in (earlier, tmp_path / "new", tmp_path / "new"):
        assert_holds(export_dump(root, export, format), CLEANED)
        assert hsdump.verify(export).faults == []
    assert Plan(tmp_path / "new").num_conversations == len(CLEANED)


def test_a_row_that_was_removed_before_its_turn_is_never_computed(tmp_path):
    hsdump.plan(config(tmp_path / "dump", ROWS))
    result = hsdump.run(config(tmp_path / "dump", CLEANED))
    assert (result.complete, result.conversations) == (True, len(CLEANED))


def test_a_damaged_shard_of_removed_rows_alone_can_be_repaired(tmp_path):
    root = tmp_path / "dump"
    hsdump.run(config(root, ROWS[:1]))
    hsdump.run(config(root, ROWS[1:2]))
    os.truncate(Dump(root).format.commit_path(0), 100)
    assert hsdump.verify(root, repair=True).set_aside
    assert hsdump.run(config(root, ROWS[1:2])).complete


@pytest.fixture
def not_yet_hidden(tmp_path, monkeypatch):
    """A speculators dump whose planner was killed right after it removed two rows."""
    monkeypatch.setattr(speculators, "PIECE_TOKENS", 30)
    root = tmp_path / "original" / "dump"
    root.parent.mkdir()
    hsdump.run(config(root, ROWS, format="speculators"))
    with monkeypatch.context() as patch:
        patch.setattr(Dump, "hide_removed", lambda _: None)
        hsdump.plan(config(root, ROWS[2:], format="speculators"))
    return root


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_of_the_renumbering_loses_nothing(not_yet_hidden, tmp_path):
    faults = hsdump.verify(not_yet_hidden).faults
    assert len(faults) == 2 and "yet the trainer would load it" in faults[0]
    for step in itertools.count():
        root, calls = shutil.copytree(not_yet_hidden, tmp_path / str(step)), itertools.count()

        def guarded(real, calls=calls, step=step):
            def call(*args):
                if next(calls) == step:
                    raise Killed
                real(*args)

            return call

        try:
            with pytest.MonkeyPatch.context() as patch:
                for name in ("link", "replace", "rename"):
                    patch.setattr(os, name, guarded(getattr(os, name)))
                Dump(root).hide_removed()
            break
        except Killed:
            Dump(root).hide_removed()
            assert_holds(root, ROWS[2:])
    assert step > 2 * len(ROWS)


def test_workers_that_renumber_at_once_agree(not_yet_hidden, tmp_path):
    for attempt in range(5):
        root = shutil.copytree(not_yet_hidden, tmp_path / str(attempt))
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(Dump.hide_removed, [Dump(root) for _ in range(6)]))
        assert_holds(root, ROWS[2:])
        assert hsdump.verify(root).faults == []
