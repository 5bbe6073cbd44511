"""A holdout keeps together whatever would leak from one half into the other."""

import random

import numpy as np
import pytest

from hsdump.dataset.select import chance, groups
from hsdump.dataset.select.pool import Pool
from hsdump.store.dump.plan import Plan
from support.data import write_jsonl
from support.plans import chat, tokens


@pytest.fixture
def no_tokens(monkeypatch):
    """As in a large dump, where the probe can miss a pair."""
    monkeypatch.setattr(groups, "prefix_pairs", lambda _: (np.zeros(0, int),) * 2)


def found_groups(*roots):
    pool = Pool.of(roots, groups.GROUP_COLUMNS)
    return groups.find_groups(pool).tolist()


def test_the_halves_share_out_the_rows_by_the_seed_alone(planned, select, ids):
    rows = [chat(number, id=f"r{number}") for number in range(40)]
    one, other = planned("one", rows).root, planned("other", rows[::-1], shard_size=9000).root
    select("split", one, "--holdout", 0.25)
    select("again", other, "--holdout", 0.25)
    select("seeded", one, "--holdout", 0.25, "--seed", 1)
    held = ids("split/validation")
    assert len(held) == 10 and sorted(held + ids("split/train")) == sorted(r["id"] for r in rows)
    assert held == ids("again/validation")[::-1] != ids("seeded/validation")


@pytest.mark.parametrize(("share", "held"), [(0.001, 1), (0.999, 4)])
def test_neither_half_is_empty(planned, select, ids, share, held):
    select("split", planned("job", list(map(chat, range(5)))).root, "--holdout", share)
    assert (len(ids("split/train")), len(ids("split/validation"))) == (5 - held, held)


def test_the_ledger_alone_shows_twins_and_rows_in_any_dump(planned, tmp_path, no_tokens):
    first = planned("first", [chat(1, id="a"), chat(2, id="b"), chat(1, id="c"), chat(3, id="d")])
    moved = write_jsonl(tmp_path / "moved.jsonl", [chat(4), chat(3, id="d")])
    other_mask = planned("masked", None, input_file=moved, train_on="all").root
    twin = planned("twin", [chat(2, id="z")]).root
    assert found_groups(first.root, other_mask, twin) == [0, 1, 0, 3, 4, 3, 1]


def test_a_row_for_each_turn_is_found_beyond_the_probed_units(planned, select, ids, monkeypatch):
    monkeypatch.setattr(groups, "PROBED_UNITS", 2)
    rows = [
        {"id": f"{number}-{turns}", "messages": chat(number)["messages"] * turns}
        for number in range(12)
        for turns in (1, 2, 3)
    ]
    job = planned("job", rows, shard_size=15_000, train_on="last")
    assert len(Plan(job.root).units) > 4
    select("split", job.root, "--holdout", 0.5)
    train, held = ({i.split("-")[0] for i in ids(f"split/{h}")} for h in ("train", "validation"))
    assert len(train) == len(held) == 6 and not train & held
    for seed in range(10):  # the probed units seldom hold two of these that belong together
        select(f"thin{seed}", job.root, "--holdout", 0.5, "--sample", 8, "--seed", seed)
        halves = (ids(f"thin{seed}/{half}") for half in ("train", "validation"))
        assert not set.intersection(*({i.split("-")[0] for i in half} for half in halves))


@pytest.mark.parametrize("seed", range(4))
def test_groups_are_exactly_the_chains_of_prefixes(planned, seed):
    rng = random.Random(seed)
    texts = [[9] * 8 + rng.choices(range(3), k=rng.randint(3, 6)) for _ in range(50)]
    rows = [tokens(text, [rng.randrange(2), *[1] * (len(text) - 1)]) for text in texts]
    one = planned("one", rows[:30], shard_size=3000).root
    other = planned("other", rows[30:], no_shared_prefixes=True).root
    heads = [min((t for t in texts if text[: len(t)] == t), key=len) for text in texts]
    assert found_groups(one, other) == list(map(heads.index, heads))


def test_a_huge_group_does_not_become_the_validation_half():
    members = np.concatenate([np.zeros(80, int), np.arange(80, 100)])
    for seed in range(50):
        held = chance.hold_out(np.arange(100, dtype=np.uint64), members, 0.1, seed)
        assert held.sum() == held[80:].sum() == 10


def test_the_turns_of_one_row_stay_together(planned, select, ids, tmp_path, no_tokens):
    rows = [{"id": f"r{n}", "messages": chat(n)["messages"] * 3} for n in range(8)]
    root = planned("job", rows, per_turn=True).root
    (path := tmp_path / "ids.txt").write_text("r0\nr1\n")
    select("split", root, "--holdout", 0.5, "--exclude-ids", path)
    train, held = ([name[:2] for name in ids(f"split/{half}")] for half in ("train", "validation"))
    assert len(train) == len(held) == 9 and set(train) ^ set(held) == {f"r{n}" for n in range(2, 8)}
