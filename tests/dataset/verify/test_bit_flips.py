"""A flipped bit anywhere is either reported or changes nothing that is read."""

import random

import pytest
import torch

import hsdump
from support.dumps import ROWS, dump_rows, flip_bit

FLIPS_PER_FILE = 40


def contents(root):
    return [
        {key: v.tolist() if isinstance(v, torch.Tensor) else v for key, v in item.items()}
        for item in hsdump.open(root)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "globs"),
    [
        ("shards", ["shards/*", "plan/*/*"]),
        ("modelopt", ["data/*/*", "units/*"]),
        ("speculators", ["hidden_states/*", "rows/*", "*.arrow"]),
    ],
)
def test_no_flip_goes_unnoticed_or_crashes(format, globs, tmp_path):
    root, rng = tmp_path / "dump", random.Random(0)
    rows = [{**r, "input_ids": r["input_ids"][:12], "loss_mask": [1] * 12} for r in ROWS[:2]]
    dump_rows(root, rows, format=format, layers="2")
    wanted = contents(root)
    for path in sorted(path for glob in globs for path in root.glob(glob)):
        data, reported = path.read_bytes(), 0
        # Headers and tables lie at both ends. Padding would only dilute the sample.
        ends = {*range(len(data))[:1500], *range(len(data))[-1500:]}
        offsets = sorted(at for at in ends if data[max(at - 8, 0) : at + 8].strip(b"\0 "))
        for _ in range(FLIPS_PER_FILE):
            offset, bit = rng.choice(offsets), rng.randrange(8)
            flip_bit(path, offset, bit)
            if hsdump.verify(root, workers=1).faults:
                reported += 1
            else:
                assert contents(root) == wanted, (path, offset, bit)
            path.write_bytes(data)
        assert reported, path
