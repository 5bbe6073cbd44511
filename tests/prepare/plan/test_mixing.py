"""Samples, budgets, weights, duplicates and ids, and the report on each source."""

import json
import random
import shutil
from collections import Counter

import pytest

import hsdump
from hsdump.cli.main import main
from hsdump.common.errors import UsageError
from hsdump.prepare.plan import processes
from hsdump.prepare.plan.draw import split_total
from hsdump.prepare.rows.sources import Source
from hsdump.store.dump.status import describe, status
from support.data import write_jsonl
from support.plans import ROW_BYTES, chat, make_plan, tokens


def rows(name, count):
    return [chat(f"{name} {n} " + "x" * (n % 40), id=f"{name}{n}") for n in range(count)]


def ids(plan):
    return plan.catalog()["id"].to_pylist()


@pytest.fixture
def files(tmp_path):
    def write(**inputs):
        return [write_jsonl(tmp_path / f"{name}.jsonl", each) for name, each in inputs.items()]

    return write


@pytest.fixture
def fresh(job, tmp_path):
    """The ids that a new dump plans."""

    def plan(*rows, **flags):
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        return ids(job.plan(*rows, output_dir=tmp_path / "fresh", **flags))

    return plan


def test_a_sample_tokenizes_little_more_than_itself(job, encoded, monkeypatch):
    monkeypatch.setattr(processes, "num_cores", lambda: 1)
    chosen = ids(job.plan(rows("a", 5000), sample=100))
    assert len(chosen) == 100 and len(encoded) < 150
    tenths = Counter(int(name[1:]) // 500 for name in chosen)
    assert len(tenths) == 10 and max(tenths.values()) < 25
    assert "Drawn from the 5,000 rows of the input: 100 conversations" in describe(status(job.root))


def test_the_choice_depends_on_the_seed_and_the_rows_alone(fresh, files, monkeypatch):
    given = rows("a", 700)
    monkeypatch.setattr(processes, "num_cores", lambda: 1)
    chosen = fresh(given, sample=300, seed=5)
    assert set(fresh(sample=300, seed=6)) != set(chosen)
    monkeypatch.setattr(processes, "num_cores", lambda: 3)
    assert fresh(sample=300, seed=5) == chosen
    random.Random(0).shuffle(given)
    parts = files(one=given[:100], two=given[100:])
    assert set(fresh(input_file=parts, sample=300, seed=5)) == set(chosen)


def test_a_resume_keeps_the_choice_and_a_larger_one_adds_to_it(job, monkeypatch, fresh):
    job.write(rows("a", 200))
    hsdump.plan(job.config(sample=20, seed=3))
    job.commit(0)
    first = [c.id for c in job.conversations()]
    job.input.touch()
    assert ids(make_plan(hsdump.RunConfig(output_dir=job.root))) == first
    for other in ({"sample": 10, "seed": 3}, {"sample": 20, "seed": 4}):
        with pytest.raises(UsageError, match=r"(?s)this mix leaves out.*--s"):
            job.plan(**other)
    larger = ids(job.plan(sample=50, seed=3))
    assert larger[:20] == first and set(larger) == set(fresh(sample=50, seed=3))
    monkeypatch.delattr(Source, "records")
    assert ids(job.plan(sample=50, seed=3)) == larger


def test_a_mix_may_change_while_nothing_is_dumped(job):
    assert job.plan(rows("a", 50), sample=30).num_conversations == 30
    assert job.plan(sample=5, seed=1).num_conversations == 5
    assert job.plan(rows("b", 50), sample=5, seed=1).num_conversations == 5


def test_a_trial_takes_the_first_rows_of_the_draw(job, fresh):
    trial = ids(job.plan(rows("a", 50), sample=20, limit=3))
    assert trial == fresh(sample=20)[:3]


def test_unusable_rows_take_no_part_of_a_sample_and_no_broken_one_is_missed(job):
    unusable = [chat("y" * 200, id=n) for n in range(300)] + [chat("")] * 300
    job.plan([*unusable, *rows("a", 40), "broken", {}], sample=25, max_seq_len=100)
    now = status(job.root)
    assert (now.pending, now.invalid) == (25, 2)


def test_copies_of_a_row_are_drawn_one_by_one(job):
    chosen = ids(job.plan([chat("same")] * 500 + rows("a", 500), sample=100))
    assert 30 < sum(name.startswith("a") and name[1:].isdigit() for name in chosen) < 70


def test_weights_share_a_sample_and_a_budget(job, files, capsys):
    paths = files(a=rows("a", 300), b=rows("b", 300), c=rows("c", 5))
    mix = {"input_file": paths, "weights": "3,1,0"}
    assert Counter(name[0] for name in ids(job.plan(sample=81, **mix))) == {"a": 61, "b": 20}
    argv = ["plan", "--model", job.model, "--output-dir", job.root, "--json", "--weights", "3,1,0"]
    argv += [word for path in paths for word in ("--input-file", path)]
    assert main([*map(str, argv), "--token-budget", "8000"]) == 0
    first, second = json.loads(capsys.readouterr().out)["sources"]
    longest = max(map(len, job.conversations()))
    assert 6000 - longest < first["tokens"] <= 6000 and 2000 - longest < second["tokens"] <= 2000


def test_an_input_that_is_too_small_is_reported(job, files):
    paths = files(a=rows("a", 100), b=rows("b", 7))
    assert job.plan(input_file=paths, sample=40, weights=[1, 1]).num_conversations == 27
    summary = describe(status(job.root))
    assert f"Too small for its share: {paths[1]} has only 7 of 20 conversations" in summary
    assert summary.count("Too small") == 1


def test_shares_add_up():
    assert split_total(10, [1, 1, 1]) == [4, 3, 3]
    assert split_total(2**62 + 1, [0.1, 0, 0.1]) == [2**61 + 1, 0, 2**61]


def test_duplicates_are_dropped_by_tokens_and_mask(job):
    same = {"prompt": "Say it.", "response": "x", "id": "other form"}
    other_mask = tokens(range(20), [0] + [1] * 19)
    given = [chat("x", id="a"), same, chat("x", id="a"), tokens(range(20)), other_mask, other_mask]
    job.plan(given, drop_duplicates=True)
    dropped = "skipped", "duplicate"
    kept = "pending", None
    assert job.rows("status", "reason") == [kept, dropped, dropped, kept, kept, dropped]
    job.commit(0)
    assert job.plan(given[1:] + given[:1], drop_duplicates=True).num_conversations == 3
    assert (status(job.root).dumped, status(job.root).absent) == (3, 0)


@pytest.mark.parametrize("flags", [{"drop_duplicates": True}, {}], ids=["tokens", "ids"])
def test_repeats_take_no_part_of_a_sample(job, flags):
    copies = [row | {"id": f"copy {row['id']}"} if flags else row for row in rows("a", 60)]
    job.plan(rows("a", 60) + copies, sample=50, **flags)
    assert len({c.token_hash for c in job.conversations()}) == status(job.root).pending == 50


def test_a_sample_of_overlapping_inputs_can_be_raised(job, files):
    copies = [row | {"id": f"copy {row['id']}"} for row in rows("a", 100)]
    mix = {"input_file": files(a=rows("a", 100), b=copies), "weights": "1,1"}
    job.plan(sample=40, drop_duplicates=True, **mix)
    job.commit(0)
    job.plan(sample=80, drop_duplicates=True, **mix)
    assert len({c.token_hash for c in job.conversations()}) == len(job.conversations()) == 80
    assert status(job.root).absent == 0


def test_ids_per_source(job, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "train.jsonl", [chat(name, id=1), chat("again", id=1)])
    paths = [tmp_path / name / "train.jsonl" for name in "ab"]
    expected = ["train.jsonl:1", "b/train.jsonl:1"]
    assert ids(job.plan(input_file=paths, ids_per_source=True)) == expected
    assert job.rows("id", "reason") == [("1", None), ("1", "duplicate_id")] * 2
    job.commit(0)
    monkeypatch.chdir(tmp_path)
    assert ids(job.plan(input_file=["b", "a"], ids_per_source=True)) == expected
    assert status(job.root).dumped == 2
    with pytest.raises(UsageError, match="--ids-per-source"):
        job.plan(input_file=paths)


def test_the_report_has_each_source(job, files, capsys):
    paths = files(a=[tokens([1] * 20), {}], b=[tokens([2] * 30, [0] * 25 + [1] * 5)])
    job.input = paths[0]
    assert main(job.argv("--input-file", paths[1], "--json", "--dismiss", "empty")) == 0
    report = json.loads(capsys.readouterr().out)
    keys = "name", "rows", "conversations", "tokens", "trained_tokens", "bytes"
    assert report["sources"] == [
        dict(zip(keys, (str(paths[0]), 2, 1, 20, 20, 20 * (ROW_BYTES + 5)), strict=True)),
        dict(zip(keys, (str(paths[1]), 1, 1, 30, 5, 30 * (ROW_BYTES + 5)), strict=True)),
    ]
    assert (report["rows"], report["reasons"]["invalid"]["empty"]["row"]) == (3, 1)
    assert main(job.argv("--input-file", paths[1], "--dismiss", "empty")) == 0
    assert f"1 30 5 4.0 kB {paths[1]}" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sample": 1, "token_budget": 99}, "not both"),
        ({"weights": "1"}, "give one of them"),
        ({"sample": 1, "weights": "1,2"}, "2 numbers for 1 inputs"),
        ({"sample": 1, "weights": "0"}, "all zero"),
        ({"sample": 1, "weights": "-1"}, "--weights"),
        ({"seed": 1}, "--seed has no effect"),
        ({"per_turn": True, "train_on": "all"}, "one turn at a time"),
        ({"text_column": "a", "prompt_column": "b"}, "the whole row"),
    ],
)
def test_flags_that_do_not_fit(job, flags, message):
    with pytest.raises(UsageError, match=message):
        job.plan([chat("a")], **flags)
