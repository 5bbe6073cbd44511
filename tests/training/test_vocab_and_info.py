import collections
import json
import shlex
import shutil

import numpy as np
import pytest
import torch

from support.data import write_jsonl
from support.models import VOCAB_SIZE, tiny_model
from support.trainer_dumps import dump_rows, export_dump, hsdump_cli, saved_flags


def trained_counts(rows):
    pairs = (pair for row in rows for pair in zip(row["input_ids"], row["loss_mask"], strict=True))
    return collections.Counter(token for token, trained in pairs if trained)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 50, 400, VOCAB_SIZE])  # the rows train on fewer than 400
def test_a_plan_alone_gives_the_vocabulary_that_speculators_would_choose(rows, tmp_path, size):
    from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

    root, data = tmp_path / "dump", write_jsonl(tmp_path / "in.jsonl", rows)
    files = "--input-file", data, "--output-dir", root
    assert hsdump_cli("plan", "--model", tiny_model(), *files, "--format", "speculators") == 0
    assert hsdump_cli("vocab", root, "--size", size) == 0
    counts = trained_counts(rows)
    assert torch.load(root / "token_freq.pt", weights_only=True) == counts
    d2t, t2d = build_vocab_mappings_from_distribution(counts, size, VOCAB_SIZE)
    for name, wanted in {"d2t": d2t, "t2d": t2d}.items():
        torch.testing.assert_close(torch.from_numpy(np.load(root / f"{name}-{size}.npy")), wanted)


def test_vocab_reports_its_coverage_and_writes_nothing_else(shards, rows, tmp_path, capsys):
    flags = "--size", 20, "--format", "modelopt", "--output-dir", tmp_path
    assert hsdump_cli("vocab", shards, *flags) == 0
    counts = trained_counts(rows)
    covered = sum(count for _, count in counts.most_common(20)) / counts.total()
    assert f"{covered:.2%}" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["d2t-20.pth"]


def test_vocab_refuses_a_wrong_call(shards, capsys):
    def refusal(*flags):
        assert hsdump_cli("vocab", shards, "--size", *flags) == 2
        return capsys.readouterr().err

    assert "--format" in refusal(10)
    assert "above the model's 512" in refusal(VOCAB_SIZE + 1, "--format", "modelopt")
    assert "--size" in refusal(0, "--format", "modelopt")
    assert "among the samples" in refusal(
        9, "--format", "modelopt", "--output-dir", shards / "data"
    )


def test_info_the_card_and_the_printed_flags_agree(shards, rows, tmp_path, capsys):
    root = export_dump(shards, tmp_path / "my dump", "speculators", "--layers", "2,6")
    printed = capsys.readouterr().out.partition("flags:\n")[2]
    assert shlex.split(printed.replace("\\\n", "")) == saved_flags(root)
    assert hsdump_cli("info", root, "--json") == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["layers"], info["dumped"], info["exported_from"]) == ([2, 6], 12, str(shards))
    assert info["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert info["trained_tokens"] == trained_counts(rows).total()
    assert info["trainer_flags"] == saved_flags(root)
    assert hsdump_cli("info", root) == 0
    text, card = capsys.readouterr().out, (root / "README.md").read_text()
    assert "the last state before the norm" in text
    assert all(line in card for line in text.splitlines())


def test_the_card_follows_the_dump_until_the_user_takes_it_over(rows, tmp_path):
    card = dump_rows(tmp_path / "dump", rows[:2]) / "README.md"
    dump_rows(card.parent, rows[:4])
    assert "4 of 4 planned" in card.read_text()
    card.write_text("My own words.")
    dump_rows(card.parent, rows[:6])
    assert card.read_text() == "My own words."


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_moved_dump_gets_new_flags_unless_its_user_edited_them(shards, tmp_path, is_edited):
    first = export_dump(shards, tmp_path / "first", "speculators")
    moved = shutil.copytree(first, tmp_path / "moved", ignore=shutil.ignore_patterns(".*"))
    flags = saved_flags(first)
    if is_edited:
        (moved / "trainer_flags.txt").write_text(shlex.join(flags[:-2]) + "\n")
    export_dump(shards, moved, "speculators")
    updated = [word.replace(str(first), str(moved)) for word in flags]
    assert saved_flags(moved) == (flags[:-2] if is_edited else updated)


def test_what_the_trainer_cannot_take_is_pointed_out(rows, tmp_path, capsys):
    lone = rows[0] | {"loss_mask": [0] * (len(rows[0]["input_ids"]) - 1) + [1]}
    dump_rows(tmp_path / "dump", [lone, rows[1]], "--format", "specforge", "--layers", "0,3")
    printed = capsys.readouterr().out
    assert "no id for layer 0" in printed
    assert "two consecutive trained tokens, and this dump has at least 1." in printed


def test_info_refuses_a_folder_that_is_no_dump(tmp_path, capsys):
    assert hsdump_cli("info", tmp_path) == 2
    assert "not a dump" in capsys.readouterr().err
