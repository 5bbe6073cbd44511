"""A holdout keeps together whatever would leak from one half into the other."""

import random
import re

import numpy as np
import pytest

from hsdump.store.dump.groups import groups_of, is_held_out
from hsdump.store.dump.plan import Plan
from support.plans import ask, tokens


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
