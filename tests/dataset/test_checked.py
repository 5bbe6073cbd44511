"""`hsdump.open` checks the bytes that it returns, and only those."""

import pickle
import random
import re
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

import hsdump
from hsdump.store.containers.safetensors import TensorFile
from hsdump.store.formats import shards as shard_file
from support.dumps import ROWS, copy_dump, dump_rows, first_file, flip_bit, shared_dump

FLIPS_PER_TENSOR = 12
STATES = {"aux_hidden_states", "hidden_states", "pre_norm_states"}


def outcomes(dataset):
    """Each item as bytes, or the error that reading it gave."""
    shard_file._cached_shard.cache_clear()  # two flips can fall within one tick of the file's clock
    found = []
    for position in range(len(dataset)):
        try:
            item = dataset[position]
        except hsdump.HsdumpError as error:
            found.append(error)
        else:
            found.append({k: v.tolist() if torch.is_tensor(v) else v for k, v in item.items()})
    return found


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "int4"])
def test_no_flipped_bit_of_a_shard_gives_a_wrong_value(dtype, tmp_path):
    root, rng = tmp_path / "dump", random.Random(0)
    rows = [{**r, "input_ids": r["input_ids"][:13], "loss_mask": [1] * 13} for r in ROWS[:3]]
    dump_rows(root, rows, dtype=dtype, layers="2")
    dataset, path = hsdump.open(root, pre_norm=True), first_file(root)
    wanted = outcomes(dataset)
    places = {name: (entry.start, entry.stop) for name, entry in TensorFile(path).entries.items()}
    places["header"] = 0, 8 + len(path.read_bytes()[8 : min(places.values())[0]].rstrip())
    for name, span in places.items():
        for _ in range(FLIPS_PER_TENSOR * (20 if name == "header" else 1)):
            offset, bit = rng.randrange(*span), rng.randrange(8)
            flip_bit(path, offset, bit)
            found = outcomes(dataset)
            flip_bit(path, offset, bit)
            assert found != wanted or name == "header", (name, offset, bit)
            for outcome, item in zip(found, wanted, strict=True):
                assert isinstance(outcome, Exception) or outcome == item, (name, offset, bit)


@pytest.mark.parametrize("row", [0, -1], ids=["shared", "own"])
def test_damage_costs_only_the_conversations_that_hold_it(row, tmp_path):
    root = copy_dump(tmp_path)
    dataset, path = hsdump.open(root), first_file(root)
    wanted, file = outcomes(dataset), TensorFile(path)
    flip_bit(path, range(file.entry("states").start, file.entry("states").stop)[row])
    found = outcomes(dataset)
    lost = [at for at, item in enumerate(wanted) if found[at] != item]
    assert len(lost) == (file.entry("conversation_index").shape[0] if row == 0 else 1)
    for at in lost:
        for word in (str(path), repr(dataset.ids[at]), f"hsdump verify {root} --repair"):
            assert word in str(found[at])

    assert not hsdump.verify(root, repair=True).ok
    assert dump_rows(root).complete
    assert not any(isinstance(outcome, Exception) for outcome in outcomes(hsdump.open(root)))


@pytest.mark.parametrize("format", ["modelopt", "speculators", "specforge"])
@pytest.mark.parametrize("bare", [False, True])
def test_a_trainers_file_is_checked_too(format, bare, tmp_path):
    root = copy_dump(tmp_path, format)
    path = first_file(root)
    flip_bit(path, path.stat().st_size // 2)
    if bare:
        (root / "dump.json").unlink()
        shutil.rmtree(root / "plan")
    (error,) = (found for found in outcomes(hsdump.open(root)) if isinstance(found, Exception))
    assert re.search(f"{re.escape(str(path))}.*checksum.*hsdump verify", str(error))


@pytest.mark.parametrize(
    ("format", "dtype"), [("shards", "int4"), ("shards", "fp8"), ("speculators", "bf16")]
)
def test_states_can_be_decoded_later_and_elsewhere(format, dtype):
    root = shared_dump(format, dtype=dtype)
    late = pickle.loads(pickle.dumps(hsdump.open(root, pre_norm=True, decode=False)))
    loader = DataLoader(late, batch_size=None, num_workers=1)
    for item, wanted in zip(loader, hsdump.open(root, pre_norm=True), strict=True):
        assert item.keys() == wanted.keys() - STATES | {"states"}
        states = {key: wanted[key] for key in STATES}
        torch.testing.assert_close(item["states"].decode(), states, rtol=0, atol=0)
    # Torch refuses to mix this device with the CPU, as it does a GPU.
    found = item["states"].decode("meta")
    assert {k: (v.shape, v.dtype) for k, v in found.items() if v.is_meta} == {
        k: (v.shape, v.dtype) for k, v in states.items()
    }


def test_a_worker_hands_over_int4_as_it_is_stored():
    early, late = (hsdump.open(shared_dump(dtype="int4"), decode=d)[8] for d in (True, False))
    assert len(pickle.dumps(late)) < 0.4 * len(pickle.dumps(early))
