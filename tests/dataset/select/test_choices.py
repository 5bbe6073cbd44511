"""What each flag of `select` keeps. Plans are enough for that."""

import json

import numpy as np
import pytest

import hsdump
from hsdump.dataset.select import chance
from hsdump.store.dump.plan import Plan, source_names
from hsdump.store.dump.view import members_of
from support.data import write_jsonl
from support.plans import tokens


def rows(stem, count, first=0):
    """Row n has n % 5 + 13 tokens, and begins unlike the others."""
    numbers = range(first, first + count)
    return [tokens([ord(stem), n, *[7] * (n % 5 + 11)], id=f"{stem}{n}") for n in numbers]


@pytest.fixture
def mixed(planned, tmp_path):
    """A dump of code.jsonl, math.jsonl and odd[1].jsonl."""
    names = {"c": "code.jsonl", "m": "math.jsonl", "o": "odd[1].jsonl"}
    files = [write_jsonl(tmp_path / name, rows(stem, 2)) for stem, name in names.items()]
    return planned("mixed", None, input_file=files).root


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ([], "c0 c1 m0 m1 o0 o1"),
        (["--source", "math.jsonl"], "m0 m1"),
        (["--source", "*/code.*", "--source", "odd[1].jsonl"], "c0 c1 o0 o1"),
        (["--exclude-source", "c*"], "m0 m1 o0 o1"),
        (["--source", "[cm]*", "--exclude-source", "m*", "--max-seq-len", 13], "c0"),
    ],
)
def test_filters(mixed, select, ids, flags, kept):
    outcome = select("view", mixed, *flags)
    assert ids("view") == kept.split()
    assert f"Chose {len(kept.split())} of 6 planned" in outcome.out


def test_every_conversation_is_accounted_for(mixed, tmp_path):
    config = {"exclude_source": "m*", "max_seq_len": 13, "sample": 1}
    result = hsdump.select(hsdump.SelectConfig(dumps=mixed, output_dir=tmp_path / "v", **config))
    assert result.left_out == {"--exclude-source": 2, "--max-seq-len": 2, "--sample": 1}
    [view] = result.views
    assert (result.planned, view.conversations, view.tokens, view.trained_tokens) == (6, 1, 13, 13)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--exclude-source", "maths*"], "matches no input. They are /"),
        (["--source", "c*", "--source", "x"], "'x' matches no input"),
        (["--max-seq-len", 12], "--max-seq-len leaves none of the 6"),
        (["--exclude-ids", "nowhere.txt"], "cannot read nowhere.txt"),
        (["--holdout", 1], "--holdout"),
        (["--sample", 1, "--holdout", 0.5], "nothing to split"),
    ],
)
def test_a_choice_that_cannot_be_meant_is_refused(mixed, select, tmp_path, flags, words):
    assert words in select("view", mixed, *flags, status=2).err
    assert not (tmp_path / "view").exists()


def test_a_conversation_that_the_latest_input_lacks_keeps_its_source(
    planned, tmp_path, select, ids
):
    old = write_jsonl(tmp_path / "old.jsonl", rows("a", 3))
    new = write_jsonl(tmp_path / "new.jsonl", ["no row", *rows("b", 1), *rows("a", 1, first=1)])
    root = planned("job", None, input_file=old).root
    planned("job", None, input_file=new)
    assert source_names(Plan(root)).to_pylist() == list(map(str, [old, new, old, new]))
    select("view", root, "--source", "old*")
    assert ids("view") == ["a0", "a2"]


@pytest.mark.parametrize(
    "data",
    [
        b"c1\nm0",
        b"\xef\xbb\xbfc1\r\n\r\nm0\r\n",
        b' c1\t\r"m0"\r',
        "c1\nm0\nc1\n".encode("utf-16"),
    ],
)
def test_a_list_of_ids_as_editors_save_it(mixed, select, ids, tmp_path, data):
    (path := tmp_path / "ids.txt").write_bytes(data)
    assert select("view", mixed, "--exclude-ids", path).err == ""
    assert ids("view") == ["c0", "m1", "o0", "o1"]


def test_ids_that_match_nothing_are_reported(mixed, select, ids, tmp_path):
    (path := tmp_path / "ids.txt").write_text("id\nc1\nC0\n")
    warning = select("view", mixed, "--exclude-ids", path).err
    assert "2 of the 3 lines" in warning and "line 1, 'id'" in warning and len(ids("view")) == 5
    path.write_text(json.dumps(["c1", "m0"]))
    assert "one id on each line" in select("json", mixed, "--exclude-ids", path, status=2).err
    path.write_text("\n")
    assert "is empty" in select("empty", mixed, "--exclude-ids", path, status=2).err
    path.write_bytes(b"c1\ncaf\xe9\n")
    assert "save it as UTF-8" in select("latin", mixed, "--exclude-ids", path, status=2).err


def test_a_sample_depends_on_the_seed_and_the_rows_alone(planned, select, ids):
    one = planned("one", rows("a", 60)).root
    other = planned("other", rows("a", 60)[::-1], shard_size=9000, format="modelopt").root
    select("ten", one, "--sample", 10)
    select("again", other, "--sample", 10)
    select("twenty", one, "--sample", 20)
    select("seeded", one, "--sample", 10, "--seed", 1)
    assert len(ids("ten")) == 10 and ids("ten") == ids("again")[::-1] != ids("seeded")
    assert set(ids("ten")) < set(ids("twenty"))
    assert "finds only 60" in select("all", one, "--sample", 61).err and len(ids("all")) == 60


def test_a_sample_is_even_also_over_twins():
    hashes = np.concatenate([np.full(50, 7), np.arange(100, 150)]).astype(np.uint64)
    draws = np.array([chance.sample(hashes, 20, seed) for seed in range(500)])
    assert (abs(draws.mean(0) - 0.2) < 0.08).all()
    assert set(draws[:, :50].sum(1)) <= set(range(2, 19))


def test_a_merge_prefixes_ids_only_if_they_collide(planned, select, ids, tmp_path):
    a, b, c = (planned(n, rows(stem, 2)).root for n, stem in zip("ABC", "aba", strict=True))
    select("apart", a, b)
    assert ids("apart") == ["a0", "a1", "b0", "b1"]
    select("same-names", a, c)
    assert ids("same-names") == ["1-dump/a0", "1-dump/a1", "2-dump/a0", "2-dump/a1"]
    (path := tmp_path / "ids.txt").write_text("a0\nchat/a1\n")
    select("named", a.rename(tmp_path / "chat"), c, "--exclude-ids", path)
    assert ids("named") == ["dump/a1"]


def test_a_view_of_views_names_the_dumps_and_lists_nothing_twice(planned, select, ids, tmp_path):
    a, b = (planned(name, rows("a", 5)).root for name in "AB")
    select("both", a, b)
    select("short", tmp_path / "both", "--max-seq-len", 13)
    assert ids("short") == ["1-dump/a0", "2-dump/a0"]
    select("split", tmp_path / "both", "--holdout", 0.4)
    select("joined", tmp_path / "split/validation", tmp_path / "split/train", tmp_path / "short")
    assert ids("joined") == ids("both")
    assert [member.dump.root for member in members_of(tmp_path / "joined")] == [a, b]
    select("with-dump", tmp_path / "short", b)
    assert len(ids("with-dump")) == 6


def test_a_dump_without_conversations_is_not_passed_over(planned, select):
    empty = planned("empty", ["no row"]).root
    outcome = select("view", planned("full", rows("a", 2)).root, empty, status=2)
    assert f"{empty} has no planned conversation" in outcome.err
