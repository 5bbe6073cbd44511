"""Which conversations a run trains on and validates on. No trainer starts here."""

import numpy as np
import pytest

import hsdump
from hsdump.store.dump.groups import is_held_out
from hsdump.store.dump.sides import choose_held_out
from hsdump.training.trainers.launch import Reach
from support.data import token_rows, write_jsonl
from support.trainer_dumps import dump_rows, hsdump_cli
from support.training import start_run


def start(dump, trainer="speculators", *words, **settings):
    sides = start_run(dump, trainer, *words, **settings).samples(None, Reach(), 512)
    return [{side[at]["conversation_id"] for at in range(len(side))} for side in sides]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A large input with three twins, and then a small one."""
    folder, chats = tmp_path_factory.mktemp("mixed"), token_rows(24, lengths=(12, 14))
    chats += [row | {"id": f"twin-{row['id']}"} for row in chats[:3]]
    first = "--input-file", write_jsonl(folder / "chats.jsonl", chats)
    return dump_rows(folder / "dump", token_rows(3, seed=1, lengths=(14, 40)), *first)


@pytest.mark.parametrize("share", [None, 0.5, 0.95])
def test_every_source_is_on_both_sides_and_twins_on_one(mixed, share):
    train, validation = start(mixed, holdout=share)
    assert len(train | validation) == len(train) + len(validation) == 30
    for side in train, validation:
        assert {name.startswith("s1-") for name in side} == {True, False}
        assert all((f"c{n}" in side) == (f"twin-c{n}" in side) for n in range(3))


def test_the_trainers_own_ratio_counts(mixed):
    assert start(mixed, "speculators", "--train-data-ratio", "0.5") == start(mixed, holdout=0.5)
    assert not start(mixed, holdout=0)[1]


def test_a_holdout_is_taken_as_it_is(mixed):
    assert hsdump_cli("select", mixed, "--holdout", 0.4, "--output-dir", "split") == 0
    halves = [set(hsdump.open(f"split/{name}").ids) for name in ("train", "validation")]
    named = "data.eval_hidden_states_path=split/validation", "output_dir=other"
    assert start("split") == start("split/train", "specforge", *named) == halves
    with pytest.raises(hsdump.UsageError, match="leave out --holdout"):
        start("split", holdout=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_groups_keep_their_sides_however_the_data_grows(seed):
    random = np.random.default_rng(seed)
    groups = random.choice(random.integers(2**63, size=40, dtype=np.uint64), 80)
    sources, trained, held = groups % np.uint64(5), groups[:0], groups[:0]
    for count in 2, 9, 30, 80:
        marks = choose_held_out(groups[:count], sources[:count], 0.1, trained, held)
        trained = np.union1d(trained, groups[:count][~marks])
        held = np.union1d(held, groups[:count][marks])
        assert not np.intersect1d(trained, held).size
    assert set(trained % np.uint64(5)) == set(sources)


def test_a_large_source_is_split_as_select_splits_it():
    groups = np.random.default_rng(0).integers(2**63, size=1000, dtype=np.uint64)
    assert (choose_held_out(groups, np.zeros(1000, int), 0.05) == is_held_out(groups, 0.05)).all()


def test_one_group_cannot_be_split(tmp_path):
    with pytest.raises(hsdump.UsageError, match="--holdout 0"):
        start(dump_rows(tmp_path / "dump", token_rows(1)))


def test_an_unfinished_dump_needs_a_flag_and_says_what_it_lacks(tmp_path, capsys):
    half = "--num-shards", 2, "--shard-id-begin", 1
    root = dump_rows(tmp_path / "dump", token_rows(12), *half)
    dataset = hsdump.open(root)
    missing = dataset.num_missing
    assert 0 < missing == 12 - len(dataset) and f"{missing} of its 12" in capsys.readouterr().err
    with pytest.raises(hsdump.UsageError, match=f"lacks {missing} of its 12 .* --allow-partial"):
        start(root)
    assert set.union(*start(root, allow_partial=True)) == set(dataset.ids)


@pytest.mark.parametrize(
    ("trainer", "word"),
    [
        ("speculators", "--total-seq-len=12"),
        ("specforge", "data.max_length=12"),
        ("modelopt", "training.training_seq_len=12"),
    ],
)
def test_a_length_that_would_cut_trained_tokens_is_refused(mixed, trainer, word):
    cut = sum(int(item["loss_mask"][12:].sum()) for item in hsdump.open(mixed))
    with pytest.raises(hsdump.UsageError, match=f"would cut {cut} trained tokens off"):
        start(mixed, trainer, word)


def test_a_length_that_cuts_only_untrained_tokens_is_taken(tmp_path):
    rows = [row | {"loss_mask": [0, 1, 1] + [0] * 17} for row in token_rows(2, lengths=(20, 20))]
    assert all(start(dump_rows(tmp_path / "dump", rows), "speculators", "--total-seq-len", "8"))
