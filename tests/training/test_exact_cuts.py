"""speculators' real drafters get the same gradients from the pieces as from the whole."""

import argparse
import contextlib
import dataclasses
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hsdump.dataset.dump_source import DumpSource
from hsdump.store.states.layout import PRE
from hsdump.training.pieces import choose_pieces
from hsdump.training.samples import Collate, Samples
from hsdump.training.trainers.speculators import to_sample
from support.data import random_mask, random_tokens
from support.models import tiny_model
from support.trainer_dumps import dump_rows

pytestmark = pytest.mark.slow  # importing the trainer takes seconds

SEEDS = {"eagle3": 8, "dflash": 8, "dflash2": 2, "dspark": 2, "xpress": 2}
TOKENS, ROUNDING = 96, 1e-5
ALL_TRAINED = 0  # the position of a conversation


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    masks = [[1] * TOKENS, *(random_mask(TOKENS, seed) for seed in range(1, 8))]
    rows = [
        {"id": seed, "input_ids": random_tokens(TOKENS, seed), "loss_mask": mask}
        for seed, mask in enumerate(masks)
    ]
    return DumpSource(dump_rows(tmp_path_factory.mktemp("cuts") / "dump", rows))


@pytest.fixture(autouse=True)
def losses_are_sums(monkeypatch):
    """speculators divides by a batch's trained tokens plus an epsilon. This one drowns them."""
    monkeypatch.setattr("speculators.losses.utils._LOSS_REDUCTION_EPS", 2.0**32)
    monkeypatch.setattr("speculators.models.dspark.metrics._EPS", 2.0**32)


class Drafter:
    """Built by speculators from its own flags, and fed as `hsdump train` feeds it."""

    def __init__(self, source, algorithm, *flags):
        from speculators.model import SpeculatorModel
        from speculators.train import cli
        from speculators.train.config import TrainConfig

        from hsdump.training.trainers import speculators_windows

        words = ["--verifier-name-or-path", tiny_model(dtype="float32"), "--mask-token-id", 0]
        words += ["--speculator-type", algorithm, "--max-anchors", TOKENS, *flags]
        words += ["--draft-attn-impl", "sdpa", "--loss-implementation", "eager"]
        words += ["--target-layer-ids", *source.layers]
        args = argparse.Namespace(**TrainConfig.resolve(list(map(str, words))).flatten())
        torch.manual_seed(0)
        kind, size = SpeculatorModel.registry[algorithm], source.settings.vocab_size
        self.model = cli.build_draft_model(args, kind, None, None, size).float()
        for parameter in self.model.parameters():  # a head of zeros would hide a fault
            parameter.data += torch.randn_like(parameter) * 0.02
        self.settings = kind.get_trainer_kwargs(**vars(args))[0]
        self.reach = speculators_windows.reach_of(self.model, algorithm, args.ttt_steps)
        self.source, self.hooks, self.has_blocks = (
            source,
            speculators_windows,
            "eagle" not in algorithm,
        )

    def on_whole(self, position):
        """As the trainer does by itself. It starts no block in a batch's last rows, hence room."""
        whole = Samples(self.source, np.array([[position, 0, 0, TOKENS, TOKENS]]), PRE)
        return self._add_up([[whole[0]]], TOKENS + self.reach.after, to_sample)

    def on_pieces(self, position, length, reach=None, packed=False, hooked=True):
        launch = SimpleNamespace(max_length=length, row_rule=None)
        used = np.arange(len(self.source)) == position
        table = choose_pieces(self.source, used, launch, reach or self.reach, None)
        items = Samples(self.source, table, PRE).__getitems__(range(len(table)))
        batches = [[item] for item in items]
        if packed:
            batches = [items]
            length = sum(len(item["input_ids"]) for item in items) + self.reach.after
        hooked &= self.has_blocks
        with self.hooks.own_anchors(self.model) if hooked else contextlib.nullcontext():
            return self._add_up(
                batches, length, self.hooks.to_block_sample if hooked else to_sample
            )

    def _add_up(self, batches, length, convert):
        """Return the gradient, and the trainer's own counts of the tokens at each draft step."""
        from speculators.models.eagle3.data import shift_batch
        from speculators.train.data import CollateFn

        shift = None if self.has_blocks else shift_batch
        theirs = CollateFn(length, self.model.hidden_size, dtype=torch.float32, preprocess=shift)
        counts = Counter()
        self.model.zero_grad()
        for items in batches:
            batch = Collate(convert, theirs)(items).to("cpu")
            _, loss, metrics = self.model(**batch, **self.settings)
            (loss * 2.0**32).backward()
            for name, value in metrics.items():
                if name.startswith(("full_acc", "accuracy")) and name.endswith("_total"):
                    counts[name] += int(value)
        gradients = [
            each.grad.flatten() for each in self.model.parameters() if each.grad is not None
        ]
        return torch.cat(gradients), counts


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(
    ("algorithm", "seed"), [(name, seed) for name, count in SEEDS.items() for seed in range(count)]
)
def test_the_gradients_of_the_pieces_add_up_to_those_of_the_whole(source, algorithm, seed):
    rng = random.Random(f"{algorithm} {seed}")
    flags = ["--sliding-window", rng.randint(2, 14), "--num-layers", 1 + seed % 3]
    if algorithm == "eagle3":
        flags += ["--ttt-steps", rng.randint(1, 4)]
    else:
        flags += ["--block-size", rng.randint(3, 6)]
    if algorithm in ("dflash", "dspark"):
        flags += ["--sample-from-anchor" if seed % 2 else "--no-sample-from-anchor"]
    drafter = Drafter(source, algorithm, *flags)
    length = drafter.reach.shortest_batch + rng.randint(0, 24)
    wanted, counts = drafter.on_whole(seed)
    assert counts and all(counts.values())
    for packed in False, True:
        found, found_counts = drafter.on_pieces(seed, length, packed=packed)
        assert error(found, wanted) < ROUNDING and found_counts == counts


@pytest.mark.parametrize("algorithm", SEEDS)
def test_a_window_that_is_too_short_gives_other_gradients(source, algorithm):
    own = ("--ttt-steps", 3) if algorithm == "eagle3" else ("--block-size", 4)
    drafter = Drafter(source, algorithm, "--sliding-window", 8, "--num-layers", 1, *own)
    wanted, _ = drafter.on_whole(ALL_TRAINED)
    for rows in drafter.reach.before - 1, drafter.reach.before // 2:
        shorter = dataclasses.replace(drafter.reach, before=rows)
        assert error(drafter.on_pieces(ALL_TRAINED, 40, shorter)[0], wanted) > 10 * ROUNDING


def test_two_layers_of_eagle_reach_further_than_one(source):
    one, two = (Drafter(source, "eagle3", "--sliding-window", 8, "--num-layers", n) for n in (1, 2))
    found, _ = two.on_pieces(ALL_TRAINED, 40, one.reach)
    assert error(found, two.on_whole(ALL_TRAINED)[0]) > 10 * ROUNDING


def test_with_one_mask_the_blocks_before_a_cut_lose_their_ends(source):
    drafter = Drafter(source, "dflash", "--sliding-window", 8, "--num-layers", 1, "--block-size", 4)
    wanted, counts = drafter.on_whole(ALL_TRAINED)
    found, found_counts = drafter.on_pieces(ALL_TRAINED, 40, hooked=False)
    assert error(found, wanted) > 10 * ROUNDING and found_counts.total() < counts.total()


@pytest.mark.parametrize(
    "flags",
    [
        "eagle3 --num-layers 2 --full-attention-indices 1",
        "dflash --num-layers 2 --full-attention-indices 0",
        "xpress --num-layers 1 --sample-from-anchor",
        "peagle",
    ],
)
def test_other_drafters_are_not_cut(source, flags):
    assert not Drafter(source, *flags.split()).reach.has_window
