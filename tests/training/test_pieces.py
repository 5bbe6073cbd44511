"""Which rows a trainer gets, and how they travel to it."""

import functools
import math
import pickle
import random

import numpy as np
import pytest
import torch

import hsdump
from hsdump.store.states.layout import POST
from hsdump.store.states.windows import MARGIN, kept_positions
from hsdump.training.pieces import cut
from hsdump.training.samples import Collate
from hsdump.training.trainers.launch import Reach
from support import training
from support.data import random_mask, random_tokens, token_rows
from support.trainer_dumps import dump_rows, hsdump_cli

WINDOW, LENGTH = 8, 48
SHORT = f"--total-seq-len={LENGTH}"
MASKS = [[0] * 100 + [1] * 20, [1] * 150, [0] * 30 + [1] * 5 + [0] * 60 + [1] * 70 + [0] * 9]
ROWS = [
    {"id": f"c{seed}", "input_ids": random_tokens(len(mask), seed), "loss_mask": mask}
    for seed, mask in enumerate(MASKS)
]
TRAINED = [(row["id"], at) for row in ROWS for at in np.flatnonzero(row["loss_mask"]).tolist()]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return training.target_model(tmp_path_factory.mktemp("target") / "model")


@pytest.fixture(scope="module")
def dump(model, tmp_path_factory):
    """Makes int4 dumps with more layers than a drafter reads."""

    @functools.cache
    def made(*flags):
        root = tmp_path_factory.mktemp("long") / "dump"
        flags = "--dtype", "int4", "--layers", "eagle3,dflash", *flags
        return dump_rows(root, ROWS, *flags, model=model)

    return made


def pieces(root, reach, *words, trainer="speculators", **settings):
    run = training.start_run(root, trainer, *words, holdout=0, **settings)
    return run.samples(POST, reach, 512)[0]


def own_tokens(samples):
    items = samples.__getitems__(range(len(samples)))
    own = [(item["conversation_id"], item["position_ids"][item["loss_mask"] > 0]) for item in items]
    return [(name, at) for name, positions in own for at in positions.tolist()]


@pytest.mark.parametrize("seed", range(50))
def test_each_trained_token_is_in_one_piece_with_all_that_it_reads(seed):
    rng = random.Random(seed)
    mask = np.array(random_mask(rng.randint(2, 400), seed))
    reach = Reach(rng.randint(MARGIN, 60), rng.randint(0, MARGIN))
    length = reach.shortest_batch + rng.randint(0, 100)
    stored, counts = set(kept_positions(mask, reach.before - MARGIN)), np.zeros_like(mask)
    for start, first, last, stop in cut(mask, reach, length):
        counts[first:last] += mask[first:last]
        assert start == max(first - reach.before, 0) and last + reach.after - start <= length
        assert not mask[stop : last + reach.after].any() and stored >= set(range(start, stop))
    assert (counts == mask).all()


@pytest.mark.parametrize("flags", [(), ("--window", WINDOW)])
def test_a_batch_has_the_rows_of_the_whole_dump_and_travels_encoded(dump, flags):
    samples = pieces(dump(*flags), Reach(WINDOW + 2, 3), SHORT)
    assert own_tokens(samples) == TRAINED and max(samples.lengths()) <= LENGTH
    assert samples.lengths()[0] == WINDOW + 2 + 20
    batch = Collate(dict, list)(samples.__getitems__(range(len(samples))))
    whole = hsdump.open(dump())
    columns = [whole.layers.index(layer) for layer in (2, 6, 9)]
    for item in pickle.loads(pickle.dumps(batch)).to("cpu"):
        wanted, rows = whole.by_id(item["conversation_id"]), item["position_ids"]
        wanted["aux_hidden_states"] = wanted["aux_hidden_states"][:, columns]
        for key in "input_ids", "aux_hidden_states", "hidden_states":
            assert torch.equal(item[key], wanted[key][rows])
    decoded_bytes = sum(samples.lengths()) * (len(whole.layers) + 1) * 128 * 2
    assert len(batch.states) == 1 and len(pickle.dumps(batch.states)) < 0.4 * decoded_bytes


def test_a_batch_may_mix_ways_of_storing(dump, model, tmp_path):
    layers = "--layers", "eagle3,dflash"
    other = dump_rows(tmp_path / "other", token_rows(2, seed=1), *layers, model=model)
    assert hsdump_cli("select", dump(), other, "--output-dir", "view") == 0
    samples = pieces("view", Reach())
    items = samples.__getitems__([0, 3, 4, 1])
    batch = Collate(dict, list)(items)
    assert len(batch.states) == 3
    for found, item in zip(batch.to("cpu"), items, strict=True):
        for key, wanted in item["states"].decode().items():
            assert torch.equal(found[key].float(), wanted.float())


def test_a_rank_may_get_an_empty_batch():
    assert Collate(dict, list)([]).to("cpu") == []


@pytest.mark.parametrize(
    ("reach", "window", "words"),
    [
        (Reach(WINDOW + MARGIN + 1), None, "reads 17 rows .* with --window 9, or approximate"),
        (Reach(), None, "needs whole conversations. Dump again without --window"),
        (Reach(), WINDOW + 1, "with --window 9, this drafter reads 17 rows"),
    ],
)
def test_a_drafter_that_reaches_further_than_the_dump_is_refused(dump, reach, window, words):
    root = dump("--window", WINDOW)
    with pytest.raises(hsdump.UsageError, match=f"has only windows of {WINDOW}, and .*{words}"):
        pieces(root, reach, window=window)
    assert own_tokens(pieces(root, reach, window=WINDOW)) == TRAINED


def test_full_attention_is_cut_only_on_request(dump, capsys):
    assert pieces(dump(), Reach()).lengths() == list(map(len, MASKS))
    with pytest.raises(hsdump.UsageError, match="approximate with --window 12"):
        pieces(dump(), Reach(), SHORT)
    assert own_tokens(pieces(dump(), Reach(), SHORT, window=12)) == TRAINED
    assert "as --window asks" in capsys.readouterr().err


def test_a_batch_that_is_too_short_for_the_window_is_refused(dump):
    with pytest.raises(hsdump.UsageError, match=r"too short for 3 conversations.* at least 51"):
        pieces(dump(), Reach(40, 0), SHORT)
    assert own_tokens(pieces(dump(), Reach(40, 0), "--total-seq-len=51")) == TRAINED


def test_a_window_that_specforge_cannot_use_is_counted(tmp_path, capsys):
    mask = [0, 1, 1] + [0] * 40 + [1]
    rows = [{"input_ids": random_tokens(44), "loss_mask": mask}]
    root = dump_rows(tmp_path / "dump", rows, "--layers", "dflash")
    words = ("training.strategy=dflash",)
    assert pieces(root, Reach(), *words, trainer="specforge", window=WINDOW).lengths() == [3]
    assert "Leaving out 1 trained tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trainer", "has_gpu", "word"),
    [
        ("speculators", True, "--total-seq-len 8192"),
        ("speculators", False, "--total-seq-len 256"),
        ("specforge", True, "data.max_length=8192"),
        ("modelopt", True, "training.training_seq_len=174"),
    ],
)
def test_the_batch_does_not_follow_the_dumps_limit(dump, monkeypatch, trainer, has_gpu, word):
    config = hsdump.TrainConfig(trainer=trainer, dump=dump("--max-seq-len", 200), dry_run=True)
    monkeypatch.setattr("hsdump.training.trainers.on_cpu.has_accelerator", lambda: has_gpu)
    assert word in " ".join(hsdump.train(config).trainer_args)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["speculators", "specforge", "modelopt"])
def test_each_trainer_takes_steps_on_windows(run, dump, tmp_path, trainer):
    dflash = "--speculator-type", "dflash", "--num-layers", 1, "--block-size", 4
    words = {
        "speculators": [SHORT, "--sliding-window", WINDOW, *dflash],
        "specforge": [f"data.max_length={LENGTH}", "training.max_steps=3"],
        "modelopt": [f"training.training_seq_len={LENGTH}"],
    }[trainer]
    flags = [] if trainer == "speculators" else ["--window", WINDOW]
    root = dump("--window", WINDOW)
    output = run(tmp_path, "hsdump", *training.train_words(trainer, root, *words, flags=flags))
    assert ("as --window asks" if flags else "gets 8 rows before each trained token") in output
    if trainer == "speculators":
        losses = [training.speculators_result(tmp_path)[0]["loss_epoch"]]
    else:
        losses = training.specforge_losses(output) or training.modelopt_losses(tmp_path)
    assert losses and all(0 < loss < math.inf for loss in losses)
