"""Seeded input rows."""

import json
import random

from support.models import VOCAB_SIZE


def random_tokens(count, seed=0):
    """Ids from 30 to 499, which leaves others free for tests to give a meaning."""
    rng = random.Random(seed)
    return [rng.randrange(30, VOCAB_SIZE - 12) for _ in range(count)]


def token_row(name, ids):
    half = len(ids) // 2
    return {"id": name, "input_ids": ids, "loss_mask": [0] * half + [1] * (len(ids) - half)}


def token_rows(count, seed=0, lengths=(12, 60), prefix=()):
    """Pre-tokenized rows with the ids c0, c1..., or s1-c0... under another seed."""
    rng = random.Random(seed)
    return [
        token_row(
            f"s{seed}-c{number}" if seed else f"c{number}",
            [*prefix, *random_tokens(rng.randint(*lengths), rng.random())],
        )
        for number in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
