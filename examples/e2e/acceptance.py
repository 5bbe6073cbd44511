"""How often a drafter's tokens are the ones that the target goes on to write."""

from pathlib import Path

import numpy as np
import torch
from speculators.models.eagle3 import Eagle3DraftModel

import hsdump

RESAMPLES = 2000


def first_token_acceptance(checkpoint: Path, held_out: Path) -> dict:
    return acceptance_by_step(checkpoint, held_out, num_steps=1)[0]


@torch.no_grad()
def acceptance_by_step(checkpoint: Path, held_out: Path, num_steps: int) -> list[dict]:
    """For each step, the share of drafts that are accepted up to and including it.

    The replies are greedy, so a draft token is accepted just when it is the reply's next one. A
    token outside the draft vocabulary counts as a miss, unlike in the trainer's own accuracy.
    """
    config = Eagle3DraftModel.config_class.from_pretrained(checkpoint)
    config.transformer_layer_config._attn_implementation = "sdpa"
    drafter = Eagle3DraftModel.from_pretrained(checkpoint, config=config).float().eval()
    counts = [_count(drafter, item, num_steps) for item in hsdump.open(held_out)]
    return [_summarize(of_step) for of_step in np.array(counts).swapaxes(0, 1)]


def _count(drafter: Eagle3DraftModel, item: dict, num_steps: int) -> list[list[int]]:
    ids, in_reply = item["input_ids"], item["loss_mask"].bool()
    # From the states at t and the token at t + 1, step k guesses the token at t + 2 + k.
    steps = drafter(
        hidden_states=item["aux_hidden_states"][None, :-2].flatten(2).float(),
        input_ids=ids[None, 1:-1],
        document_ids=torch.zeros(1, len(ids) - 2, dtype=torch.long),
        position_ids=torch.arange(1, len(ids) - 1)[None],
        ttt_steps=num_steps,
    )
    counts, drafted = [], in_reply[1:-1]
    accepted = possible = torch.ones_like(drafted)
    for step, guesses in enumerate(steps):
        wanted = ids[2 + step :]
        guessed = guesses[0, : len(wanted)]
        drafted = drafted[: len(wanted)] & in_reply[2 + step :]
        accepted = accepted[: len(wanted)] & (guessed + drafter.d2t[guessed] == wanted)
        possible = possible[: len(wanted)] & drafter.t2d[wanted]
        counts.append([int(hits[drafted].sum()) for hits in (drafted, accepted, possible)])
    return counts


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
