"""The folder rule: whatever befell a dump, a run ends as a clean one or says what to do."""

import functools
import os
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import hsdump
from support.commands import call
from support.data import token_rows, write_jsonl
from support.dumps import ROWS, dump_rows
from support.models import tiny_model
from support.spoiling import Spoiler, contents, files_in

FORMATS = "shards", "speculators", "modelopt", "specforge", "specforge-dflash", "eagle"
NUM_SEEDS = int(os.getenv("NUM_SEEDS", "12"))
MOST_REFUSALS = 8
RECORDS = "dump.json", "engine.json", "plan", "rows"


def layers_of(format):
    return "final" if format == "eagle" else "2,4,5"


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    @functools.cache
    def dumps(format):
        folder = tmp_path_factory.mktemp(format)
        flags = {"format": format, "layers": layers_of(format), "shard_size": shard_size(format)}
        dump_rows(folder / "whole", **flags)
        dump_rows(folder / "half", num_shards=2, shard_id_step=2, **flags)
        dump_rows(folder / "other model", model=tiny_model(seed=1), **flags)
        others = [new | {"id": old["id"]} for new, old in zip(token_rows(9, 1), ROWS, strict=True)]
        dump_rows(folder / "other rows", others, **flags)
        return folder

    return dumps


def shard_size(format):
    return 130_000 // (4 if format == "eagle" else 1)


class User:
    """Does what a message says, going by its words alone."""

    def __init__(self, folder, copy, capsys):
        self.root, self.away, self.copy, self.capsys = (
            folder / "dump",
            folder / "away",
            copy,
            capsys,
        )
        self.away.mkdir()

    def follow(self, message):
        named = [Path(p) for p in re.findall(rf"{re.escape(str(self.root))}/[\w./~-]*\w", message)]
        if command := re.search(r"`hsdump (verify --repair [^`]*)`", message):
            repair = call(self.capsys, *shlex.split(command[1]))
            if repair.errors:
                self.follow(repair.err)
        elif re.search("move it (away|out)", message, re.I) and os.path.lexists(named[0]):
            self.move_away(named[0])
        elif re.search("restore", message, re.I):
            words = re.findall(r"[\w.]*\w", message.replace(str(self.root), ""))
            restored = [name for name in RECORDS if name in words]
            assert restored, message
            for name in restored:
                self.restore(name)
        else:
            assert "another --output-dir" in message, message
            self.move_away(self.root)

    def move_away(self, path):
        path.rename(self.away / str(len(os.listdir(self.away))))

    def restore(self, name):
        if os.path.lexists(self.root / name):
            self.move_away(self.root / name)
        source = self.copy / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, self.root / name)


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
@pytest.mark.parametrize("format", FORMATS)
def test_a_rerun_gives_the_clean_dump_or_a_remedy_that_does(dumps, tmp_path, capsys, format, seed):
    rng, made = random.Random(f"{format} {seed}"), dumps(format)
    start, whole = made / rng.choice(("whole", "half")), made / "whole"
    user = User(tmp_path, start, capsys)
    shutil.copytree(start, user.root)
    names = [path.relative_to(whole) for path in files_in(whole)]
    names += [name.with_stem("mine") for name in names]
    spoiler = Spoiler(rng, user.root, made / rng.choice(("other model", "other rows")), names)
    foreign = spoiler.spoil()

    command = "run", "--model", tiny_model(), "--output-dir", user.root, "--engine", "transformers"
    command += "--format", format, "--layers", layers_of(format), "--shard-size", shard_size(format)
    command += "--input-file", write_jsonl(tmp_path / "rows.jsonl", ROWS)
    story = list(spoiler.done)
    while (run := call(capsys, *command)).status:
        story.append(run.err)
        assert run.errors and len(story) < MOST_REFUSALS + len(spoiler.done), story
        user.follow(run.err[run.err.index("error: ") :])

    assert foreign <= set(contents(tmp_path).values()), story
    assert hsdump.verify(user.root).faults == [], story
    for item, wanted in zip(hsdump.open(user.root), hsdump.open(whole), strict=True):
        assert item.pop("conversation_id") == wanted.pop("conversation_id"), story
        assert item.pop("source") == str(tmp_path / "rows.jsonl") != wanted.pop("source"), story
        torch.testing.assert_close(item, wanted, rtol=2**-6, atol=0.02, msg=str(story))
    if format == "speculators":
        assert stock_rows(user.root) == stock_rows(whole), story


def stock_rows(root):
    """As speculators' trainer pairs the dataset's rows with the files."""
    from datasets import load_from_disk
    from safetensors.torch import load_file

    rows = load_from_disk(root).with_format(None)["input_ids"]
    for at, ids in enumerate(rows):
        assert load_file(root / f"hidden_states/hs_{at}.safetensors")["token_ids"].tolist() == ids
    return sorted(rows)
