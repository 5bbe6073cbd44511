"""A holdout keeps together whatever would leak from one half into the other."""

import itertools
import random
import re

import numpy as np
import pytest

from hsdump.prepare.plan.row_origin import origin_column
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.rows import parse_row
from hsdump.store.dump.groups import groups_of, is_held_out
from hsdump.store.dump.openings import MAX_CHATS
from hsdump.store.dump.plan import Plan, source_names
from support.data import write_jsonl
from support.masks import make_encoder
from support.plans import ask, tokens

OPTIONS = InputOptions(input_file="none")


def questions(count, first=0):
    return [ask(f"Question {n}?", "Yes.", id=f"r{n}") for n in range(first, first + count)]


def found_groups(*roots):
    """Each conversation's group, as the position of the group's first conversation."""
    groups = np.concatenate(groups_of([Plan(root) for root in roots])).tolist()
    firsts = {}
    return [firsts.setdefault(group, position) for position, group in enumerate(groups)]


def test_the_halves_share_out_the_rows_by_the_seed_alone(planned, select, ids):
    rows = questions(40)
    one, other = planned("one", rows).root, planned("other", rows[::-1], shard_size=9000).root
    select("split", one, "--holdout", 0.25)
    select("again", other, "--holdout", 0.25)
    select("seeded", one, "--holdout", 0.25, "--seed", 1)
    select("larger", one, "--holdout", 0.5)
    held = ids("split/validation")
    assert sorted(held + ids("split/train")) == sorted(row["id"] for row in rows)
    assert held == ids("again/validation")[::-1] != ids("seeded/validation")
    assert set(held) < set(ids("larger/validation"))


def test_the_fraction_is_that_of_the_groups():
    assert is_held_out(np.arange(100_000, dtype=np.uint64), 0.05).mean() == pytest.approx(
        0.05, 0.05
    )


@pytest.mark.parametrize(("fraction", "half"), [(0.001, "validation"), (0.999, "train")])
def test_an_empty_half_is_refused_with_a_fraction_that_works(planned, select, ids, fraction, half):
    root = planned("job", questions(5)).root
    said = select("split", root, "--holdout", fraction, status=2).err
    select("split", root, "--holdout", re.search(rf"{half}/. Give at \w+ ([\d.]+),", said)[1])
    assert len(ids(f"split/{half}")) == 1


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_train_every_token_go_by_the_shortest_that_they_begin_with(planned, seed):
    rng = random.Random(seed)
    texts = [[9] * 8 + rng.choices(range(3), k=rng.randint(3, 6)) for _ in range(50)]
    rows = [tokens(text, [rng.randrange(2), *[1] * (len(text) - 1)]) for text in texts]
    heads = [min((t for t in texts if text[: len(t)] == t), key=len) for text in texts]
    assert found_groups(planned("job", rows, shard_size=3000).root) == list(map(heads.index, heads))


@pytest.fixture(scope="module")
def tokenized(model):
    """Turn a chat into a row of tokens that trains all its answers, or only the last."""
    encoders = {each: make_encoder(model, train_on=each) for each in ("assistant", "last")}

    def convert(row, train_on="assistant"):
        [found] = encoders[train_on].encode([parse_row(row, OPTIONS)])
        return tokens(found.input_ids.tolist(), found.loss_mask.tolist())

    return convert


def generated(row, reply, source="prompts.jsonl"):
    """`reply`, as `generate` writes it for that input row."""
    return reply | origin_column(row, parse_row(row, OPTIONS), row.get("id"), source)


def another_form(rng, texts, tokenized):
    """A copy, a beginning or another sample of a chat, in one of the ways that data has them."""
    whole = ask(*texts)
    texts = texts[: rng.randrange(2, len(texts) + 1, 2)]
    if rng.random() < 0.5:
        texts = [*texts[:-1], f"Sample {rng.random()}"]
    row = ask(*texts)
    return rng.choice(
        [
            row,
            row | {"system": "Be brief."},
            generated(whole, tokenized(row, "last")),
            tokenized(row) | row | {"source_id": texts[0], "sample": 0, "finish_reasons": ["stop"]},
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_no_group_straddles_a_holdout_and_no_conversation_changes_sides(
    planned, select, ids, tokenized, seed
):
    rng, numbers = random.Random(seed), itertools.count()
    chats = [[f"Topic {n}?", "Yes.", "Why?", "So.", "And?", "Well."] for n in range(40)]

    def new_row():
        topic = rng.randrange(len(chats))
        texts = chats[topic]
        if topic % 3:
            row = another_form(rng, texts, tokenized)
        else:  # this one has only rows of tokens, and its first answer has a row from the start
            row = tokenized(ask(*texts[: rng.choice([2, 4, 6])]), rng.choice(["assistant", "last"]))
        return row | {"id": f"{topic}-{next(numbers)}"}

    starts = [tokenized(ask(*chats[n][:2])) | {"id": f"{n}-first"} for n in range(0, 40, 3)]
    inputs = {"one": list(starts), "other": list(starts)}
    sides = {}
    for step in range(4):
        for rows in inputs.values():
            rows += [new_row() for _ in range(30)]
            rng.shuffle(rows)
        flags = {"shard_size": rng.choice([3000, 10**6]), "per_turn": seed % 2 == 1}
        roots = [planned(name, rows, **flags).root for name, rows in inputs.items()]
        select(f"split{step}", *roots[: 1 + step // 2], "--holdout", 0.4, "--seed", seed)
        for half in ("train", "validation"):
            for name in ids(f"split{step}/{half}"):
                topic = name.rpartition("/")[2].partition("-")[0]
                assert sides.setdefault(topic, half) == half, name
    assert 5 < list(sides.values()).count("validation") < 30


OPENINGS = {
    "a greeting": lambda n: ask("Hi", "Hello!", f"Q{n}", "A"),
    "examples": lambda n: ask(*["1+1?", "2"] * 3, f"Q{n}", "A"),
    "the system prompt": lambda n: ask("Sum up.", "A", system=f"Text {n}"),
    "only the answer": lambda n: ask("A poem!", f"Poem {n}"),
}


@pytest.mark.parametrize("as_tokens", [False, True], ids=["chats", "tokens"])
@pytest.mark.parametrize("row", OPENINGS.values(), ids=OPENINGS)
def test_a_common_opening_joins_no_chats(planned, tokenized, row, as_tokens):
    count = MAX_CHATS + 1
    rows = [tokenized(row(n)) if as_tokens else row(n) for n in [*range(count), 7]]
    assert found_groups(planned("job", rows).root) == [*range(count), 7]


def test_chats_keep_their_group_when_their_opening_becomes_common(planned):
    row, count = OPENINGS["a greeting"], MAX_CHATS + 1
    few = planned("few", [row(n) for n in range(3)], per_turn=True).root
    planned("job", [row(n) for n in range(3)], per_turn=True)
    sample = ask("Hi", "Hey.", "Q1", "Another answer")
    root = planned("job", [*map(row, range(count)), sample], per_turn=True).root
    rows = [0, 0, 0, *range(3, count), 0]
    assert found_groups(root) == [2 * each for each in rows for _turn in range(2)]

    many = planned("many", list(map(row, range(count))), per_turn=True).root
    merged = found_groups(many, few)  # those of `few` are one group, which their twins join
    assert merged == [2 * each for each in [*rows[:-1], 0, 0, 0] for _turn in range(2)]


def test_a_long_chat_with_a_row_for_each_turn_is_one_group(planned):
    rows = [
        ask("Task", "a", *[text for _ in range(steps) for text in (str(attempt), "b")])
        for attempt in range(MAX_CHATS // 8)
        for steps in range(1, 10)
    ]
    assert len(rows) > MAX_CHATS and set(found_groups(planned("job", rows).root)) == {0}


def test_a_merge_joins_chats_with_their_tokens(planned, tokenized):
    chats = planned("chats", questions(3)).root
    samples = [tokenized(ask(f"Question {n}?", "Another answer.")) for n in (2, 5, 0)]
    assert found_groups(chats, planned("tokens", samples).root) == [0, 1, 2, 2, 4, 0]
    assert found_groups(planned("both", samples + questions(3)).root) == [0, 1, 2, 2, 4, 0]


def test_generated_rows_keep_the_source_and_the_id_of_their_row(
    planned, select, ids, tokenized, tmp_path
):
    rows = [
        generated(row, tokenized(ask("Hi", f"Reply {n}")), source) | {"id": f"{row['id']}-{n}"}
        for row, source in zip(
            questions(3), ["chat.jsonl", "a/code.jsonl", "a/code.jsonl"], strict=True
        )
        for n in range(2)
    ]
    again = generated(rows[2], tokenized(ask("Hi", "Once more")), "own.jsonl") | {"id": "again"}
    own = write_jsonl(
        tmp_path / "own.jsonl", [*rows, again, rows[0] | {"id": "bad", "hsdump": {"group": 1}}]
    )
    job = planned("job", None, input_file=own)
    assert job.rows("reason")[-1] == ("unsupported_content",)
    assert found_groups(job.root) == [0, 0, 2, 2, 4, 4, 2]
    assert source_names(Plan(job.root)).to_pylist() == ["chat.jsonl"] * 2 + ["a/code.jsonl"] * 5
    (path := tmp_path / "ids.txt").write_text("r1\n")
    select("code", job.root, "--source", "code*", "--exclude-ids", path)
    select("file", job.root, "--source", "own.jsonl")
    assert ids("code") == ["r2-0", "r2-1"] and len(ids("file")) == 7


def test_the_turns_of_one_row_go_by_its_id(planned, select, ids, tmp_path):
    rows = [ask(f"Question {n}?", "A", "So?", "B", id=f"r{n}") for n in range(3)]
    (path := tmp_path / "ids.txt").write_text("r0\nr2\n")
    select("view", planned("job", rows, per_turn=True).root, "--exclude-ids", path)
    assert ids("view") == ["r1:t0", "r1:t1"]


def test_the_hashes_of_openings_never_change(planned):
    """Rows that a later release adds to a dump must find the groups that it has stored."""
    rows = [ask("Q", "A", "So?", "B", system="S"), tokens(range(12), [0] * 6 + [1] * 6)]
    stored = Plan(planned("job", rows).root).stored_origins(["turn_openings", "token_openings"])
    assert [stored[0][0].as_py().hex("-", 8), stored[1][1].as_py().hex("-", 8)] == [
        "6861382dce07f08d-16dac660e04d80e8-a34bc61ae49dc3fa-c7863059c767cb27",
        "01e06f5b887c49c2-b08b455a2635feac",
    ]
