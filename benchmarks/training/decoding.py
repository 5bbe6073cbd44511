"""Checks that a batch decodes to the same values on the GPU as on the CPU, in every codec."""

from pathlib import Path

import numpy as np
import synthetic
import torch
from torch.utils.data import DataLoader

from hsdump.dataset.dump_source import DumpSource
from hsdump.store.states.layout import POST, PRE
from hsdump.training.samples import Collate, Samples

LENGTHS = [(40, 30), (5, 300)]
PIECES = np.array([[0, 20, 40, 70, 70], [1, 0, 5, 200, 204], [1, 180, 200, 305, 305]])
ROUNDING = 2**-7  # of bf16: the devices may sum a norm in different orders


def check_decoding(work: Path, scale: synthetic.Scale) -> dict[str, bool]:
    agrees = {}
    for dtype in "int4", "fp8", "bf16":
        root = work / f"decoding-{dtype}"
        synthetic.write_dump(root, work / "model", scale, LENGTHS, dtype=dtype)
        for last_state, tolerance in (PRE, 0), (POST, ROUNDING):
            samples = Samples(DumpSource(root), PIECES, last_state)
            (batch,) = DataLoader(samples, 3, collate_fn=Collate(dict, list), pin_memory=True)
            agrees[f"{dtype}, {last_state}"] = all(
                torch.allclose(found[key].cpu().float(), value.float(), rtol=tolerance, atol=0)
                and found[key].device.type == synthetic.DEVICE
                for found, wanted in zip(batch.to(synthetic.DEVICE), batch.to("cpu"), strict=True)
                for key, value in wanted.items()
                if torch.is_tensor(value)
            )
    torch.cuda.empty_cache()
    return agrees
