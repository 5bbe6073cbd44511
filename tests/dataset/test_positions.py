"""Reading only some tokens of an item."""

import numpy as np
import pytest
import torch

import hsdump
from hsdump.common.errors import DamagedError
from hsdump.store.containers import segments
from hsdump.store.containers.safetensors import TensorFile
from hsdump.store.states.windows import MARGIN, kept_positions, positions_of, runs_of
from support.dumps import ROWS, dump_rows, first_file, flip_bit, shared_dump


def test_a_window_keeps_each_trained_token_and_those_before_it():
    random = np.random.default_rng(0)
    for _ in range(200):
        mask, window = random.random(random.integers(1, 90)) < 0.04, int(random.integers(1, 20))
        wanted = [at for at in range(len(mask)) if mask[at : at + window + MARGIN + 1].any()]
        kept = kept_positions(mask, window)
        assert kept.tolist() == wanted == positions_of(runs_of(kept)).tolist()


@pytest.mark.parametrize("flags", [{}, {"dtype": "fp8"}, {"dtype": "int4"}, {"format": "modelopt"}])
def test_some_positions_are_those_rows_of_the_whole_item(flags):
    root, random = shared_dump(**flags), np.random.default_rng(0)
    dataset, encoded = hsdump.open(root), hsdump.open(root, decode=False)
    for position, whole in enumerate(dataset):
        length = len(whole["input_ids"])
        assert whole["position_ids"].tolist() == list(range(length))
        for wanted in np.arange(7, 14), np.flatnonzero(random.random(length) < 0.5):
            late = encoded.read(position, wanted)
            for item in dataset.read(position, wanted), late | late["states"].decode():
                for key in whole.keys() - {"conversation_id", "source"}:
                    assert torch.equal(item[key], whole[key][wanted])


@pytest.mark.parametrize("wanted", [[], [3, 2], [2, 2], [-1], [0, 10_000]])
def test_positions_that_an_item_lacks_are_refused(wanted):
    with pytest.raises(hsdump.UsageError, match=r"must ascend|has no states of token"):
        hsdump.open(shared_dump()).read(0, wanted)


def test_only_the_segments_with_the_positions_are_read_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "MAX_ROWS", 4)
    dump_rows(tmp_path / "dump", ROWS[:1])
    path = first_file(tmp_path / "dump")
    flip_bit(path, TensorFile(path).entry("states").start)
    dataset = hsdump.open(tmp_path / "dump")
    assert len(dataset.read(0, np.arange(4, 12))["hidden_states"]) == 8
    with pytest.raises(DamagedError, match="fails the checksum"):
        dataset.read(0, np.arange(3, 12))
