"""All fixture rows, through `plan`, `status --rows` and `show --json`."""

import functools
import json
import os
from pathlib import Path

import pytest

from hsdump.cli.main import main
from hsdump.prepare.chat import loading, renderer
from hsdump.prepare.plan import planner, showing
from support.masks import FIXTURES, TRL_TEMPLATES, make_encoder, runs
from support.models import SMOL

FORMS = FIXTURES.with_name("forms")
EXPECTED = [
    json.loads(line) | {"folder": folder}
    for folder in (FIXTURES, FORMS, FORMS / "extra")
    for line in (folder / "expected.jsonl").read_bytes().splitlines()
]
OWN_TEMPLATES = {
    # It prints a call's id and arguments, but not its name.
    "call_by_id.jinja": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<|id|>{{ c.id }}<|with|>{{ c.function.arguments | tojson }}<|called|>{% endfor %}<|done|>"
        "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    ),
    # It opens an assistant turn at the end of every chat.
    "open_ended.jinja": (
        "{% for m in messages %}<|im_start|>[{{ m.role }}]"
        "{{ '[say]' + m.content + '[/say]' if m.role == 'assistant' else m.content }}<|im_end|>"
        "{% endfor %}<|im_start|>[assistant]{{ '[say]' if add_generation_prompt }}"
    ),
}
load_once = functools.cache(loading.load_tokenizer)
facts_once = functools.cache(planner.read_model_facts)


@pytest.fixture(autouse=True)
def shared_loading(monkeypatch, tmp_path_factory):
    """One `datasets` cache for all folders, too."""
    import datasets

    cache = tmp_path_factory.getbasetemp() / "datasets"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(planner, "read_model_facts", facts_once)
    for module in (renderer, showing):
        monkeypatch.setattr(module, "load_tokenizer", load_once)
    monkeypatch.setattr(renderer.Renderer, "tokenizer_hash", "not compared here")


def test_the_fixtures_are_all_there():
    assert len(EXPECTED) == 82 + 68


@pytest.mark.parametrize(
    "path",
    list(dict.fromkeys(str(row["folder"] / row["file"]) for row in EXPECTED)),
    ids=lambda path: os.path.relpath(path, FIXTURES.parent),
)
def test_status_reason_id_and_mask(path, tmp_path, capsys, monkeypatch):
    def lines(*argv):
        capsys.readouterr()
        assert main(argv) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    monkeypatch.chdir(tmp_path)
    for name, source in OWN_TEMPLATES.items():
        Path(name).write_text(source)
    expected = [row for row in EXPECTED if row["folder"] / row["file"] == Path(path)]
    model, template = expected[0].get("model", SMOL), expected[0].get("template")
    flags = ["--model", model, "--input-file", path, "--output-dir", "dump", "--max-seq-len", "512"]
    flags += ["--chat-template", str(TRL_TEMPLATES / template)] if template else []
    flags += [f"--dismiss={row['reason']}" for row in expected if row["reason"]]
    (report,) = lines("plan", "--json", *flags, *expected[0].get("flags", []))
    assert set(os.listdir()) == {"dump", *OWN_TEMPLATES}
    assert not report["notes"]

    rows = lines("status", "dump", "--rows")
    assert [(r["file"], r["row"], r["id"], r["status"], r["reason"]) for r in rows] == [
        (path, r["row"], r["id"], r["status"].replace("ok", "pending"), r["reason"])
        for r in expected
        for _ in range(r.get("split_into", 1))
    ]
    tokenizer = make_encoder(model).tokenizer
    usable = [row for row in expected if row["status"] == "ok"]
    shown = lines("show", "dump", "--json")
    assert len({line["id"] for line in shown}) == sum(row.get("split_into", 1) for row in usable)
    for want in usable:
        got = [line for line in shown if (line["file"], line["row"]) == (path, want["row"])]
        suffixes = [f":t{turn}" for turn in range(want.get("split_into", 0))] or [""]
        assert want["id"] is None or [g["id"] for g in got] == [want["id"] + s for s in suffixes]
        ids, mask = ([n for line in got for n in line[key]] for key in ("input_ids", "loss_mask"))
        rest = under = "\0".join(runs(tokenizer, ids, mask))
        outside = "\0".join(runs(tokenizer, ids, mask, value=0))
        for text in want["trained"]:
            assert text in rest
            rest = rest.partition(text)[2]
        for text in want["untrained"]:
            assert text in outside and text not in under
