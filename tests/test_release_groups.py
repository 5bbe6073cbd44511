"""Dumps, views and generated files of 0.1, which hold no groups, under today's planning."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import hsdump
from hsdump.store.dump.groups import groups_of
from hsdump.store.dump.plan import Plan, part_folder
from support.data import token_rows, write_jsonl
from support.plans import Job, ask, save_model

ARCHIVE = Path(__file__).parent / "fixtures" / "dumps" / "v2-with-holdout.tar.xz"
FLAGS = {"model": "model", "engine": "transformers", "layers": "2"}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def resume():
    return hsdump.run(
        hsdump.RunConfig(input_file="chats.jsonl", output_dir="turns", per_turn=True, **FLAGS)
    )


def groups_by_row(*roots):
    plans, found = [Plan(Path(root)) for root in roots], {}
    for plan, groups in zip(plans, groups_of(plans), strict=True):
        for name, group in zip(plan.catalog()["id"].to_pylist(), groups.tolist(), strict=True):
            found.setdefault(name[:2], set()).add(group)
    return found


def assert_a_group_for_each_row(found):
    assert all(len(own) == 1 for own in found.values())
    assert len(set.union(*found.values())) == len(found) >= 7


def test_a_half_done_dump_and_its_views_resume_whole():
    assert len(hsdump.open("turns")) == 8 and hsdump.status("turns").absent == 2
    assert resume().conversations == 8 and len(hsdump.open("turns")) == 16
    assert [len(list(hsdump.open(f"split/{half}"))) for half in ("train", "validation")] == [26, 11]


def test_its_groups_are_derived_and_stay_when_it_grows():
    before = groups_by_row("turns")
    assert_a_group_for_each_row(before)
    assert_a_group_for_each_row(groups_by_row("turns", "samples"))
    rows = list(map(json.loads, Path("chats.jsonl").read_text().splitlines()))
    write_jsonl(Path("chats.jsonl"), [*rows[1:], ask("Q2", "Another answer", id="q2-more")])
    assert resume().complete and groups_by_row("turns") == before
    # 0.1 had kept q0 without its row. q1 has left the input since.
    assert {name[:2] for name in hsdump.open("turns").ids} == {
        "q0",
        *(f"q{n}" for n in range(2, 8)),
    }


@pytest.mark.parametrize("given", ["own.jsonl", "samples"])
def test_its_samples_stay_with_their_row_in_a_new_dump(given):
    hsdump.plan(hsdump.RunConfig(input_file=given, output_dir="new", **FLAGS))
    hsdump.plan(hsdump.RunConfig(input_file="chats.jsonl", output_dir="chats", **FLAGS))
    assert_a_group_for_each_row(groups_by_row("new"))
    assert_a_group_for_each_row(groups_by_row("chats", "new", "turns"))
    Path("ids.txt").write_text("q3")
    for dump in ("new", "samples"):
        config = hsdump.SelectConfig(dumps=dump, output_dir=f"{dump}-view", exclude_ids="ids.txt")
        assert hsdump.select(config).left_out == {"--exclude-ids": 3}


def test_an_export_of_its_view_keeps_the_groups():
    resume()
    hsdump.export(hsdump.ExportConfig(dump="split/train", output_dir="export", format="shards"))
    assert groups_by_row("export").items() <= groups_by_row("turns", "samples").items()


def test_the_groups_of_a_large_plan_are_derived_only_once(tmp_path):
    job = Job(save_model(tmp_path / "weightless"), tmp_path)
    rows = [row | {"input_ids": [n % 256 for n in row["input_ids"]]} for row in token_rows(2000)]
    [stored] = groups_of([job.plan(rows)])
    folder = part_folder(job.root, 0)
    (folder / "origins.parquet").unlink()
    part = json.loads((folder / "part.json").read_text())
    (folder / "part.json").write_text(json.dumps(part | {"has_origins": False}))
    assert (groups_of([Plan(job.root)])[0] == stored).all()
    [kept] = (job.root / ".groups").iterdir()
    kept.write_bytes(kept.read_bytes()[:-9])
    assert (groups_of([Plan(job.root)])[0] == stored).all()
    shutil.move(folder / "tokens-00000.parquet", tmp_path)
    assert (groups_of([Plan(job.root)])[0] == stored).all()
