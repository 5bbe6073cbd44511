"""A dump or a view as --input-file."""

import json
import shutil
from pathlib import Path

import pytest

import hsdump
from hsdump.common.errors import UsageError
from hsdump.prepare.rows.dump_rows import DumpRows
from hsdump.store.dump.groups import groups_of
from hsdump.store.dump.plan import Plan, source_names
from support.data import write_jsonl
from support.plans import Job, ask

ROWS = [ask(f"Question {n % 4}?", "A", "So?", f"B{n}", id=f"r{n}") for n in range(6)]


@pytest.fixture
def again(job, tmp_path):
    (tmp_path / "again").mkdir()
    return Job(job.model, tmp_path / "again")


def facts(job):
    """Each conversation's id, tokens, mask, source and group."""
    plan = Plan(job.root)
    columns = job.conversations(), source_names(plan).to_pylist(), groups_of([plan])[0]
    return [
        (each.id, each.token_hash, source, group)
        for each, source, group in zip(*columns, strict=True)
        if not plan.removed[each.index]
    ]


def test_a_dump_gives_its_conversations_and_follows_its_changes(job, again, tmp_path):
    inputs = [job.input, write_jsonl(tmp_path / "code.jsonl", [ask("Code?", "No.", id="r0")])]
    job.plan(ROWS, input_file=inputs, per_turn=True, shard_size=9000)
    again.plan(input_file=job.root, layers="1", format="modelopt")
    assert facts(again) == facts(job) and len(facts(job)) == 13
    assert len(again.plan(input_file=job.root, layers="1", format="modelopt").parts) == 1

    job.plan([*ROWS[1:], ask("New?", "Yes.")], input_file=inputs, per_turn=True)
    again.plan(input_file=job.root, layers="1", format="modelopt")
    assert facts(again) == facts(job) and len(facts(job)) == 12
    (path := tmp_path / "ids.txt").write_text("r1")
    config = hsdump.SelectConfig(dumps=again.root, output_dir=tmp_path / "v", exclude_ids=path)
    assert hsdump.select(config).left_out == {"--exclude-ids": 2}


def test_a_view_gives_only_its_own_and_a_holdout_must_name_its_half(job, again, tmp_path):
    job.plan(ROWS)
    split = hsdump.SelectConfig(dumps=job.root, output_dir=tmp_path / "split", holdout=0.5)
    train, _ = hsdump.select(split).views
    with pytest.raises(UsageError, match="is a holdout: name its view"):
        again.plan(input_file=tmp_path / "split")
    again.plan(input_file=train.root)
    assert set(facts(again)) < set(facts(job)) and len(facts(again)) == train.conversations


def test_another_tokenizer_and_the_dump_itself_are_refused(job, again, tmp_path):
    job.plan(ROWS)
    other = shutil.copytree(job.model, tmp_path / "other")
    document = json.loads((other / "tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match="has another tokenizer"):
        again.plan(input_file=job.root, model=other)
    assert not again.root.exists()
    with pytest.raises(UsageError, match="is the dump itself"):
        job.plan(input_file=job.root)


def test_conversations_with_images_are_refused():
    root = Path(__file__).parents[2] / "fixtures" / "dumps" / "v2" / "images"
    with pytest.raises(UsageError, match="has images, which its tokens do not hold"):
        list(DumpRows(root, [root]))
