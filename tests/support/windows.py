"""Conversations whose windows leave gaps, and comparing a windowed dump with a whole one."""

import numpy as np
import torch

import hsdump
from support.data import random_tokens

STATES = "aux_hidden_states", "pre_norm_states"  # as stored; the derived norm may round otherwise


def masked_row(name, ids, *trained):
    mask = np.zeros(len(ids), int)
    for start, stop in trained:
        mask[start:stop] = 1
    return {"id": name, "input_ids": ids, "loss_mask": mask.tolist()}


def gappy_rows(scale=1):
    """Most share a prefix, of which each keeps other tokens. One is another's twin."""
    prefix = random_tokens(60 * scale)

    def row(name, seed, *trained):
        ids = [*prefix, *random_tokens(40 * scale, seed)] if seed else random_tokens(30 * scale, 7)
        return masked_row(name, ids, *((start * scale, stop * scale) for start, stop in trained))

    return [
        row("end", 1, (95, 100)),
        row("twin", 1, (40, 45)),
        row("across", 2, (20, 22), (62, 70)),
        row("early", 3, (1, 3), (90, 94)),
        row("whole", 0, (5, 30)),
    ]


def assert_has_windows_of(windowed, whole, window, tolerance=0.0, feed=None):
    """Each item has just the positions of the definition, and the whole dump's rows at them."""
    windowed, whole = (
        hsdump.open(windowed, pre_norm=True, feed=feed),
        hsdump.open(whole, pre_norm=True),
    )
    assert windowed.ids == whole.ids
    assert windowed.lengths.sum() < whole.lengths.sum()
    for item, full, length in zip(windowed, whole, windowed.lengths, strict=True):
        mask = full["loss_mask"]
        kept = [at for at in range(len(mask)) if mask[at : at + window + 9].any()]
        assert item["position_ids"].tolist() == kept and len(kept) == length
        for key in "input_ids", "loss_mask":
            assert torch.equal(item[key], full[key][kept])
        for key in STATES:
            found, wanted = item[key].float(), full[key][kept].float()
            assert ((found - wanted).norm(dim=-1) <= tolerance * wanted.norm(dim=-1)).all()
