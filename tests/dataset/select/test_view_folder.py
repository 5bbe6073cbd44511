"""A view's folder: what it needs of its dumps, and the folder rule."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from hsdump.common.errors import DamagedError, HsdumpError, UsageError
from hsdump.store.dump.engine_record import EngineRecord, log_engine
from hsdump.store.dump.ownership import is_view
from hsdump.store.dump.view import members_of
from hsdump.store.states.norm import FinalNorm
from support.commands import call
from support.plans import ask, chat
from support.watching import snapshot

FIXTURES = Path(__file__).parents[2] / "fixtures"
ROWS = [ask(f"Question {number}?", "Yes.", id=f"r{number}") for number in range(6)]
ALL = [row["id"] for row in ROWS]
NORM = FinalNorm(kind="rms", eps=1e-6, weight=np.ones(16, np.float32), bias=None)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_released_view_opens():
    members = members_of(FIXTURES / "views" / "v1")
    assert [(m.dump.root.name, m.id_prefix, m.indexes.tolist()) for m in members] == [
        ("shards", "shards/", [0, 2]),
        ("modelopt", "modelopt/", [0, 1]),
    ]


def test_a_dump_is_its_own_member_and_another_folder_is_refused(planned, tmp_path):
    [member] = members_of(root := planned("job", ROWS).root)
    assert (member.dump.root, member.indexes, member.id_prefix) == (root, None, "")
    assert not is_view(root)
    with pytest.raises(UsageError, match="not a dump"):
        members_of(tmp_path)


def test_a_view_moves_with_its_dumps_and_names_one_that_stays(planned, select, ids, tmp_path):
    odd = planned("old", ROWS).root.rename(tmp_path / "old" / os.fsdecode(b"d\xff $x"))
    select("old/views/v", odd)
    (tmp_path / "deeper").mkdir()
    new = (tmp_path / "old").rename(tmp_path / "deeper" / "new")
    (tmp_path / "link").symlink_to(new / "views" / "v")
    assert ids("deeper/new/views/v") == ids("link") == ALL
    (new / odd.name).rename(tmp_path / "elsewhere")
    with pytest.raises(DamagedError, match=r"needs the dump .*/new/d.*, which is missing"):
        ids("link")
    (new / odd.name).symlink_to(tmp_path / "elsewhere")
    assert ids("link") == ALL


def test_a_dump_that_grows_has_not_changed(planned, select, ids):
    job = planned("job", ROWS)
    select("view", job.root)
    job.commit(0)
    job.plan([chat("new"), *ROWS[2:]])
    assert ids("view") == ALL


@pytest.mark.parametrize("change", ["rows", "later rows", "layers", "lost part"])
def test_a_dump_that_was_planned_anew_is_named(planned, select, ids, tmp_path, change):
    job = planned("job", ROWS[:3])
    shutil.copytree(job.root, tmp_path / "first-part")
    job.plan(ROWS)
    select("view", job.root)
    shutil.rmtree(job.root)
    if change in ("later rows", "lost part"):
        (tmp_path / "first-part").rename(job.root)
    if change == "layers":
        job.plan(layers="1,2")
    elif change != "lost part":
        job.plan([*ROWS[:3], *ROWS[:2:-1]])
    with pytest.raises(DamagedError, match=f"the dump {job.root} has changed"):
        ids("view")
    select("view", job.root, status=2 if change == "lost part" else 1)


@pytest.mark.parametrize(
    ("path", "changes", "words"),
    [
        ("dump.json", {"model": "other/model"}, "the model: "),
        ("dump.json", {"lora": "files:1"}, "LoRA adapter: none in the first, files:1 in the"),
        ("dump.json", {"layers": [1, 2]}, "the layers: 2,4,5 in the first, 1,2 in the second"),
        ("dump.json", {"final_state": False}, "the final state"),
        ("plan/0000/part.json", {"tokenizer": "other"}, "the tokenizer"),
        ("engine.json", {"revision": "two"}, "revision or weights: one in the first, two in"),
        ("engine.json", {"overrides": {"--quantization": "fp8"}}, "--quantization"),
        ("engine.json", {"norm": None}, "final norm"),
    ],
)
def test_unlike_dumps_are_refused(planned, select, path, changes, words):
    one, other = (planned(name, ROWS).root for name in ("one", "other"))
    for root in (one, other) if path == "engine.json" else ():
        EngineRecord(engine="any", revision="one", norm=NORM).save(root)
    edit_json(other / path, **changes)
    assert words in select("view", one, other, status=2).err
    assert "cannot share a view" in select("view", other, one, status=2).err


def test_formats_types_limits_and_mounts_may_differ(planned, select, ids):
    one = planned("one", ROWS).root
    other = planned("other", [chat("x")], format="modelopt", dtype="fp16", max_seq_len=99).root
    edit_json(one / "dump.json", revision="files:1")
    edit_json(other / "dump.json", revision="files:1", model="/elsewhere/model")
    select("view", one, other)
    assert len(ids("view")) == 7


def test_engines_that_come_later_are_compared_when_the_view_is_opened(planned, select, ids):
    roots = [planned(name, [chat(name)]).root for name in "abc"]
    select("view", *roots)
    for root in roots:
        EngineRecord(engine="any").save(root)
    log_engine(roots[1], EngineRecord(engine="any", conditions={"rope": "short"}))
    assert len(ids("view")) == 3
    log_engine(roots[2], EngineRecord(engine="any", conditions={"rope": "long"}))
    with pytest.raises(DamagedError, match=r"(?s)have changed.*rope"):
        ids("view")


def test_a_damaged_view_is_refused_or_lists_the_same(planned, select, tmp_path):
    select("view", planned("job", ROWS).root, "--sample", 3)
    path = tmp_path / "view" / "view.json"
    whole, indexes = path.read_bytes(), members_of(path.parent)[0].indexes.tolist()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(data)
            try:
                assert members_of(path.parent)[0].indexes.tolist() == indexes
            except HsdumpError as error:
                assert str(path.parent) in str(error)
    path.write_bytes(whole)
    edit_json(path, format_version=2, members="of another shape")
    with pytest.raises(UsageError, match="upgrade hsdump"):
        members_of(path.parent)


@pytest.mark.parametrize("flags", [["--sample", 3], ["--holdout", 0.5]])
def test_the_same_command_changes_nothing_and_another_is_refused(planned, select, tmp_path, flags):
    root = planned("job", ROWS).root
    first = select("view", root, *flags).out
    before = snapshot(tmp_path)
    assert select("view", root, *flags).out == first
    assert "other conversations" in select("view", root, *flags, "--seed", 1, status=2).err
    other_kind = ["--holdout", 0.5] if "--sample" in flags else []
    assert "another --output-dir" in select("view", root, *other_kind, status=2).err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("half", ["train", "validation"])
def test_a_lost_half_is_written_only_beside_its_own_other_half(
    planned, select, ids, tmp_path, half
):
    root = planned("job", ROWS).root
    select("split", root, "--holdout", 0.5)
    before = ids(f"split/{half}")
    shutil.rmtree(tmp_path / "split" / half)
    select("split", root, "--holdout", 0.5, "--seed", 1, status=2)
    assert not (tmp_path / "split" / half).exists()
    select("split", root, "--holdout", 0.5)
    assert ids(f"split/{half}") == before


@pytest.mark.parametrize("flags", [[], ["--holdout", 0.5]])
@pytest.mark.parametrize("name", ["view/notes.txt", "view/view.json", "view/train/a", "view"])
def test_what_hsdump_did_not_write_is_left_alone(planned, select, tmp_path, name, flags):
    root = planned("job", ROWS).root
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    select("view", root, *flags, status=1 if name.endswith("json") and not flags else 2)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["job/dump", "job/dump/data/view", "job/dump/plan/0001"])
def test_a_view_is_not_written_among_a_dumps_files(planned, select, name):
    assert "--output-dir" in select(name, planned("job", ROWS).root, status=2).err


def test_what_needs_a_dump_says_so(planned, select, capsys, tmp_path):
    job = planned("job", ROWS)
    select("split", job.root, "--holdout", 0.5)
    view, before = tmp_path / "split" / "train", snapshot(tmp_path)
    resume = ["run", "--output-dir", view]
    for words in (["status", view], ["show", view], resume, job.argv("--output-dir", view)):
        outcome = call(capsys, *words)
        assert outcome.status == 2 and "is a view, and this needs a dump" in outcome.err
    for command in ("info", "verify"):
        outcome = call(capsys, command, view.parent)
        assert outcome.status == 2 and f"is a holdout: name its view {view} or" in outcome.err
    assert snapshot(tmp_path) == before
