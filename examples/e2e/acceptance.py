"""How often a drafter's first token is the one that the target goes on to write."""

from pathlib import Path

import numpy as np
import torch
from speculators.models.eagle3 import Eagle3DraftModel

import hsdump

RESAMPLES = 2000


@torch.no_grad()
def first_token_acceptance(checkpoint: Path, held_out: Path) -> dict:
    """The replies are greedy, so a draft token is accepted just when it is the reply's next one.

    A token outside the draft vocabulary counts as a miss, unlike in the trainer's own accuracy.
    """
    config = Eagle3DraftModel.config_class.from_pretrained(checkpoint)
    config.transformer_layer_config._attn_implementation = "sdpa"
    drafter = Eagle3DraftModel.from_pretrained(checkpoint, config=config).float().eval()
    counts = []
    for item in hsdump.open(held_out):
        ids, in_reply = item["input_ids"], item["loss_mask"].bool()
        # From the states at t and the token at t + 1, it guesses the token at t + 2.
        (guesses,) = drafter(
            hidden_states=item["aux_hidden_states"][None, :-2].flatten(2).float(),
            input_ids=ids[None, 1:-1],
            document_ids=torch.zeros(1, len(ids) - 2, dtype=torch.long),
            position_ids=torch.arange(1, len(ids) - 1)[None],
            ttt_steps=1,
        )
        drafted = in_reply[1:-1] & in_reply[2:]
        accepted = guesses[0] + drafter.d2t[guesses[0]] == ids[2:]
        possible = drafter.t2d[ids[2:]]
        counts.append([int(hits[drafted].sum()) for hits in (drafted, accepted, possible)])
    return _summarize(np.array(counts))


def _summarize(counts: np.ndarray) -> dict:
    """Tokens of one conversation are not independent, so whole conversations are resampled."""
    drafted, accepted, possible = counts.sum(0).tolist()
    picks = np.random.default_rng(0).integers(len(counts), size=(RESAMPLES, len(counts)))
    totals = counts[picks].sum(1)
    return {
        "drafted": drafted,
        "acceptance": accepted / drafted,
        "interval": np.percentile(totals[:, 1] / totals[:, 0], [2.5, 97.5]).tolist(),
        "in_vocabulary": possible / drafted,
    }
