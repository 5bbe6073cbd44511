"""Damage to a JSONL output, its folder of replies or the files beside them."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest

from support.commands import call
from support.data import write_jsonl
from support.generation import read_lines, request
from support.spoiling import Spoiler, contents

NUM_SEEDS = int(os.getenv("NUM_SEEDS", "40"))
NAMES = (
    "out.jsonl",
    ".out.jsonl.journal",
    ".out.jsonl.replies/settings.json",
    "out.errors.jsonl",
    "out.progress.jsonl",
    "out.jsonl.1.bak",
)
ROWS = {
    "generate": lambda at, token: {"id": str(at), "input_ids": [token, at]},
    "batch": lambda at, token: request(at, prompt=[token, at]),
}


def follow(message, output, away):
    def move_away(path):
        path.rename(away / str(len(os.listdir(away))))

    if line := re.search(r"from line (\d+) on", message):
        lines, number = output.read_bytes().splitlines(keepends=True), int(line[1])
        move_away(output)
        output.write_bytes(b"".join(lines[: number - 1]))
    elif "move it away" in message:
        move_away(Path(re.search(r"error: (\S+)", message)[1]))
    else:
        assert "another --output-file" in message, message
        move_away(output.parent)


def prompts(name, output):
    lines = read_lines(output)
    if name == "generate":
        return sorted((line["id"], line["input_ids"][:2]) for line in lines)
    choices = ((line["custom_id"], line["response"]["body"]["choices"][0]) for line in lines)
    return sorted((key, choice["prompt_token_ids"]) for key, choice in choices)


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
@pytest.mark.parametrize("name", ROWS)
def test_a_rerun_gives_the_clean_output_or_a_remedy_that_does(stub, tmp_path, capsys, name, seed):
    def run(folder, token, count):
        rows = write_jsonl(tmp_path / "in.jsonl", (ROWS[name](at, token) for at in range(count)))
        output = tmp_path / folder / "out.jsonl"
        return call(capsys, name, "-i", rows, "-o", output, "--base-url", stub.url)

    rng, output, away = (
        random.Random(f"{name} {seed}"),
        tmp_path / "job/out.jsonl",
        tmp_path / "away",
    )
    assert run("other", 8, 6).status == run("job", 7, rng.choice((3, 6))).status == 0
    away.mkdir()
    spoiler = Spoiler(rng, output.parent, tmp_path / "other", NAMES)
    foreign = spoiler.spoil()
    shutil.rmtree(tmp_path / "other")
    if rng.random() < 0.3:
        with output.open("ab") as file:
            file.write(line := b'{"id":"appended by its user"}\n')
        foreign.add(line)

    story = list(spoiler.done)
    while (rerun := run("job", 7, 6)).status:
        story.append(rerun.err)
        assert (rerun.status == 2 or "damaged" in rerun.err) and len(story) < 8, story
        follow(rerun.err, output, away)
    assert prompts(name, output) == [(str(at), [7, at]) for at in range(6)], story
    kept = contents(tmp_path).values()
    assert all(any(data in found for found in kept) for data in foreign), story
