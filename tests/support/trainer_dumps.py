"""Small dumps of a tiny model, made through the command line."""

import shlex

import hsdump
from hsdump.cli.main import main
from support.data import write_jsonl
from support.models import edited_model, tiny_model

POISON = 505  # a token that no seeded row has


def hsdump_cli(*words):
    return main([str(word) for word in words])


def dump_rows(root, rows, *flags, model=None, status=0):
    """Dump on the embedded engine, in units of about three conversations."""
    data = write_jsonl(root.with_name(f"{root.name}-{len(rows)}.jsonl"), rows)
    files = ["--input-file", data, "--output-dir", root, "--shard-size", "200KiB"]
    engine = ["--model", model or tiny_model(dtype="float32"), "--engine", "transformers"]
    assert hsdump_cli("run", *engine, *files, *flags) == status
    return root


def export_dump(source, root, format, *flags, status=0):
    assert hsdump_cli("export", source, "--format", format, "--output-dir", root, *flags) == status
    return root


def saved_flags(root):
    return shlex.split((root / "trainer_flags.txt").read_text())


def flip_bit(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def poisoned_model(folder, value=float("nan")):
    """The tiny model, with that value in the embedding of POISON."""

    def edit(weights):
        weights["model.embed_tokens.weight"][POISON] = value

    return edited_model(tiny_model(dtype="float32"), folder, edit)


def poisoned(row):
    return row | {"input_ids": [*row["input_ids"][:-1], POISON]}


def items(root):
    return {item["conversation_id"]: item for item in hsdump.open(root)}
