"""All fixture rows, through `plan`, `status --rows` and `show --json`."""

import json

import pytest
from transformers import AutoTokenizer

from hsdump.cli.main import main
from support.masks import FIXTURES, SMOL, TRL_TEMPLATES, runs

EXPECTED = [json.loads(line) for line in (FIXTURES / "expected.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("name", sorted({row["file"] for row in EXPECTED}))
def test_status_reason_id_and_mask(name, tmp_path, capsys):
    def lines(*argv):
        capsys.readouterr()
        assert main(argv) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    expected = [row for row in EXPECTED if row["file"] == name]
    model, template = expected[0].get("model", SMOL), expected[0].get("template")
    dump, path = str(tmp_path / "dump"), str(FIXTURES / name)
    flags = ["--model", model, "--input-file", path, "--output-dir", dump, "--max-seq-len", "512"]
    flags += ["--chat-template", str(TRL_TEMPLATES / template)] if template else []
    assert main(["plan", *flags]) == 0
    assert [entry.name for entry in tmp_path.iterdir()] == ["dump"]

    rows = lines("status", dump, "--rows")
    assert [(r["file"], r["row"], r["id"], r["status"], r["reason"]) for r in rows] == [
        (path, r["row"], r["id"], r["status"].replace("ok", "pending"), r["reason"])
        for r in expected
    ]
    tokenizer = AutoTokenizer.from_pretrained(model)
    usable = [row for row in expected if row["status"] == "ok"]
    shown = lines("show", dump, "--json")
    assert len({line["id"] for line in shown}) == len(usable)
    for want, got in zip(usable, shown, strict=True):
        assert (got["file"], got["row"]) == (path, want["row"])
        assert want["id"] in (None, got["id"])
        rest = under = "\0".join(runs(tokenizer, got["input_ids"], got["loss_mask"]))
        outside = "\0".join(runs(tokenizer, got["input_ids"], got["loss_mask"], value=0))
        for text in want["trained"]:
            assert text in rest
            rest = rest.partition(text)[2]
        for text in want["untrained"]:
            assert text in outside and text not in under
