"""Released dumps must open for ever, and docs/format.md must be enough to read one."""

import json
import re
from pathlib import Path

import pytest
import torch

import hsdump
from hsdump.cli.main import main
from support.dumps import shared_dump
from support.models import tiny_model

V1 = Path(__file__).parents[1] / "fixtures" / "dumps" / "v1"
PAGE = Path(__file__).parents[2] / "docs" / "format.md"
STATUS = {  # rows, dumped, skipped, tokens
    "shards": (4, 3, 1, 37),
    "fp8": (2, 2, 0, 25),
    "modelopt": (2, 2, 0, 25),
    "speculators": (2, 2, 0, 25),
}


def assert_same(item, wanted):
    assert item.keys() == wanted.keys() | {"source"}
    assert item["conversation_id"] == wanted["conversation_id"]
    for key in wanted.keys() - {"conversation_id"}:
        rounding = 2**-7 if key == "hidden_states" else 0  # derived, so one bf16 step may differ
        values = torch.as_tensor(wanted[key]).float()
        torch.testing.assert_close(item[key].float(), values, rtol=rounding, atol=0)


@pytest.mark.parametrize("name", STATUS)
def test_a_version_1_dump_opens_verifies_and_gives_its_status(name, capsys):
    dataset = hsdump.open(V1 / name)
    assert dataset.layers == [2, 5]
    for item, line in zip(dataset, (V1 / f"{name}.jsonl").read_text().splitlines(), strict=True):
        assert_same(item, json.loads(line))
    assert hsdump.verify(V1 / name).faults == []
    assert main(["status", str(V1 / name), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert tuple(status[key] for key in ("rows", "dumped", "skipped", "tokens")) == STATUS[name]


@pytest.mark.parametrize(
    "dump",
    [
        lambda: V1 / "shards",
        shared_dump,
        lambda: shared_dump(dtype="fp8"),
        lambda: shared_dump(no_final_state=True),
        lambda: shared_dump(model=tiny_model("gpt2", dtype="float32"), dtype="bf16"),
    ],
    ids=["version 1", "bf16", "fp8", "no final state", "LayerNorm"],
)
def test_the_reader_on_the_format_page_agrees_with_ours(dump):
    (source,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert "import hsdump" not in source and "from hsdump" not in source
    names = {}
    exec(source, names)
    shards = sorted(dump().glob("shards/*.safetensors"))
    found = dict(pair for shard in shards for pair in names["read_shard"](shard))
    for item, index in zip(hsdump.open(dump()), sorted(found), strict=True):
        assert_same(item, found[index])
