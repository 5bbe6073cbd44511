"""Seeded input rows."""

import json
import random

from support.models import VOCAB_SIZE


def random_tokens(count, seed=0):
    """Ids from 30 to 499, which leaves others free for tests to give a meaning."""
    rng = random.Random(seed)
    return [rng.randrange(30, VOCAB_SIZE - 12) for _ in range(count)]


def random_mask(count, seed=0):
    """Trained stretches and gaps of any size, from one token to most of the conversation."""
    rng, mask = random.Random(seed), []
    value = rng.randint(0, 1)
    while len(mask) < count:
        mask += [value] * rng.randint(1, rng.choice([2, 8, count // 2 + 1]))
        value = 1 - value
    return mask[:count] if any(mask[:count]) else [*mask[: count - 1], 1]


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


def dump_rows(folder, rows, **options):
    """Run hsdump on these rows into folder/dump, and return the result."""
    import hsdump

    folder.mkdir(exist_ok=True)
    rows_file = write_jsonl(folder / "rows.jsonl", rows)
    config = hsdump.RunConfig(input_file=rows_file, output_dir=folder / "dump", **options)
    return hsdump.run(config)


def verify_strictly(root, **options):
    """`verify --reference`, held to its fixed thresholds: no allowance for the model's rounding."""
    import hsdump

    result = hsdump.verify(root, reference=True, **options)
    assert not result.rounding_cosines, result.cosines
    return result


def assert_matches_transformers(root, rows, **options):
    """The dump holds exactly these rows, and every state is Transformers' own in float32."""
    import hsdump

    stored = [
        (item["conversation_id"], item["input_ids"].tolist(), item["loss_mask"].tolist())
        for item in hsdump.open(root)
    ]
    assert sorted(stored) == sorted((r["id"], r["input_ids"], r["loss_mask"]) for r in rows)
    result = verify_strictly(root, sample=len(rows), **options)
    assert (result.faults, result.num_compared) == ([], len(rows))
    print(f"lowest mean cosine of a layer: {min(result.cosines.values()):.6f}")
