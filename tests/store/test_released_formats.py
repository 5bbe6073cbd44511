"""Released dumps must open for ever, and docs/format.md must be enough to read one."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import hsdump
from hsdump.cli.main import main
from hsdump.store.dump.groups import groups_of, holdout_rank
from hsdump.store.dump.image_places import find_places
from hsdump.store.dump.plan import Plan
from support.dumps import shared_dump
from support.models import tiny_model

DUMPS = Path(__file__).parents[1] / "fixtures" / "dumps"
PAGE = Path(__file__).parents[2] / "docs" / "format.md"
STATUS = {  # rows, dumped, skipped, tokens
    "v1/shards": (4, 3, 1, 37),
    "v1/fp8": (2, 2, 0, 25),
    "v1/modelopt": (2, 2, 0, 25),
    "v1/speculators": (2, 2, 0, 25),
    "v2/shards": (2, 2, 0, 25),
    "v2/fp8": (2, 2, 0, 25),
    "v2/int4": (2, 2, 0, 25),
    "v3/shards": (2, 2, 0, 26),
    "v3/windows": (2, 2, 0, 76),
}


def assert_same(item, wanted):
    assert item.keys() == wanted.keys() | {"source", "position_ids"}
    assert item["conversation_id"] == wanted["conversation_id"]
    for key in wanted.keys() - {"conversation_id"}:
        rounding = 2**-7 if key == "hidden_states" else 0  # derived, so one bf16 step may differ
        values = torch.as_tensor(wanted[key]).float()
        torch.testing.assert_close(item[key].float(), values, rtol=rounding, atol=0)


@pytest.mark.parametrize("name", STATUS)
def test_a_released_dump_opens_verifies_and_gives_its_status(name, capsys):
    dataset = hsdump.open(DUMPS / name)
    assert dataset.layers == [2, 5]
    for item, line in zip(dataset, (DUMPS / f"{name}.jsonl").read_text().splitlines(), strict=True):
        assert_same(item, json.loads(line))
    assert hsdump.verify(DUMPS / name).faults == []
    assert main(["status", str(DUMPS / name), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert tuple(status[key] for key in ("rows", "dumped", "skipped", "tokens")) == STATUS[name]


def test_a_released_dump_keeps_its_groups_and_their_sides():
    [groups] = groups_of([Plan(DUMPS / "v3/shards")])
    assert groups.tolist() == [16367427957476141927, 10239154748646254948, 4402727138120723867]
    assert holdout_rank(groups).round(4).tolist() == [0.63, 0.6131, 0.888]


def test_a_released_dump_with_images_opens_without_them(capsys):
    one, other = hsdump.open(root := DUMPS / "v2/images")
    assert hsdump.verify(root).faults == []
    assert main(["show", str(root), "--json"]) == 0
    (image,) = json.loads(capsys.readouterr().out.splitlines()[0])["images"]
    assert (image["start"], image["count"], image["grid"]) == (7, 6, [1, 4, 6])
    assert (
        find_places(Plan(root).image_tables, [image["hash"]])[image["hash"]].path == "/data/0.png"
    )
    differs = (one["aux_hidden_states"] != other["aux_hidden_states"]).flatten(1).any(1)
    assert torch.equal(one["input_ids"], other["input_ids"]) and differs.tolist().index(True) == 7


@pytest.mark.parametrize(
    "dump",
    [
        lambda: DUMPS / "v1/shards",
        shared_dump,
        lambda: shared_dump(dtype="fp8"),
        lambda: shared_dump(dtype="int4"),
        lambda: DUMPS / "v2/int4",
        lambda: DUMPS / "v3/windows",
        lambda: shared_dump(no_final_state=True),
        lambda: shared_dump(model=tiny_model("gpt2", dtype="float32"), dtype="bf16"),
    ],
    ids=[
        "version 1",
        "bf16",
        "fp8",
        "int4",
        "padded int4",
        "windows",
        "no final state",
        "LayerNorm",
    ],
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


@pytest.mark.parametrize(("name", "version"), [("v2/shards", 4), ("v1/modelopt", 4)])
def test_a_newer_version_of_a_format_is_refused(name, version, tmp_path):
    path = shutil.copytree(DUMPS / name, tmp_path / "dump") / "dump.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))
    with pytest.raises(hsdump.UsageError, match=f"version {version}: upgrade hsdump"):
        hsdump.open(path.parent)
