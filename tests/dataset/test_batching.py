import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import hsdump
from hsdump import LengthBucketSampler, PadCollator
from support.dumps import shared_dump

LENGTHS = np.random.default_rng(0).integers(10, 2000, 4096)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 70), st.integers(1, 6), st.integers(1, 5), st.booleans())
def test_ranks_take_equal_steps_and_cover_the_items(count, batch_size, ranks, drop_last):
    flags = {"num_replicas": ranks, "drop_last": drop_last, "bucket_steps": 3}
    samplers = [
        LengthBucketSampler(LENGTHS[:count], batch_size, rank=rank, **flags)
        for rank in range(ranks)
    ]
    steps = list(zip(*samplers, strict=True))
    assert len(steps) == len(samplers[0])
    assert all(0 < len(batch) == len(step[0]) <= batch_size for step in steps for batch in step)
    seen = [item for step in steps for batch in step for item in batch]
    if drop_last:
        assert len(seen) == len(set(seen)) == count - count % (batch_size * ranks)
    else:
        assert set(seen) == set(range(count)) and len(seen) < count + ranks


def test_a_step_needs_little_padding_on_any_rank():
    samplers = [LengthBucketSampler(LENGTHS, 8, num_replicas=4, rank=rank) for rank in range(4)]
    longest = [LENGTHS[np.concatenate(step)].max() for step in zip(*samplers, strict=True)]
    assert 32 * sum(longest) < 1.03 * LENGTHS.sum()
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.3


def test_the_order_depends_on_seed_and_epoch_alone():
    def batches(seed, epoch):
        sampler = LengthBucketSampler(LENGTHS, 8, seed=seed)
        sampler.set_epoch(epoch)
        return [frozenset(batch) for batch in sampler]

    assert batches(1, 2) == batches(1, 2)
    assert not set(batches(1, 2)) & (set(batches(1, 3)) | set(batches(2, 1)))


@pytest.mark.parametrize(
    "flags", [{"batch_size": 0}, {"num_replicas": 2}, {"num_replicas": 2, "rank": 2}]
)
def test_a_sampler_that_cannot_be_right_is_refused(flags):
    with pytest.raises(hsdump.UsageError):
        LengthBucketSampler(LENGTHS, **{"batch_size": 4} | flags)


def test_a_loader_gives_padded_batches():
    dataset = hsdump.open(shared_dump())
    collate = PadCollator(pad_token_id=3, max_length=45, pad_to_multiple_of=8)
    sampler, seen = LengthBucketSampler(dataset.lengths, 4), []
    assert dataset.lengths.min() < 45 < dataset.lengths.max()
    for batch in DataLoader(dataset, batch_sampler=sampler, collate_fn=collate):
        width = batch["input_ids"].shape[1]
        assert width % 8 == 0 and width <= 48
        for row, name in enumerate(batch["conversation_id"]):
            item = dataset.by_id(name)
            length = min(len(item["input_ids"]), 45)
            assert batch["attention_mask"][row].tolist() == [1] * length + [0] * (width - length)
            assert batch["source"][row] == item["source"]
            for key in item.keys() - {"conversation_id", "source"}:
                assert torch.equal(batch[key][row, :length], item[key][:length])
                assert (batch[key][row, length:] == (3 if key == "input_ids" else 0)).all()
            seen.append(name)
    assert sorted(seen) == dataset.ids
