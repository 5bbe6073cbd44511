"""What earlier releases offered still works, and their dumps open and resume."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import hsdump
from hsdump.cli.main import main
from hsdump.store.containers.safetensors import TensorFile
from support.data import write_jsonl
from support.generation import request
from support.releases import (
    CASES,
    dump_case,
    format_version,
    public_surface,
    state_bytes,
    unstamped,
    version_1_tensors,
)
from support.stub_vllm import Stub

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(FIXTURES / "dumps" / "v1-every-format.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_every_command_flag_name_and_default_is_still_there():
    released = (FIXTURES / "release" / "surface.txt").read_text().splitlines()
    assert len(released) > 700
    changed = (FIXTURES / "release" / "changed.txt").read_text().splitlines()
    assert sorted(set(released) - set(public_surface())) == sorted(changed)
    changelog = (FIXTURES.parents[1] / "CHANGELOG.md").read_text()
    for line in changed:
        name = re.search(r"(?:--|\.)([\w-]+)", line)[1]
        assert f"--{name.replace('_', '-')}" in changelog, line


def _size(name, data):
    """A stamp lies in the padding of a safetensors header, but adds to a torch file."""
    if name.startswith("shards"):
        return {name: (t["dtype"], t["shape"]) for name, t in version_1_tensors(data).items()}
    return len(data if name.endswith(".safetensors") else unstamped(data))


def assert_same_dump(ours, theirs):
    """Other processors round otherwise, so the values may differ by one step of their type."""
    sizes = [
        {name: _size(name, data) for name, data in state_bytes(root).items()}
        for root in (ours, theirs)
    ]
    assert sizes[0] == sizes[1] and hsdump.verify(ours).faults == []
    step = {"fp8": 2**-3, "fp32": 1e-4}.get(theirs.parent.suffix[1:], 2**-7)
    for item, wanted in zip(hsdump.open(ours), hsdump.open(theirs), strict=True):
        assert item.pop("conversation_id") == wanted.pop("conversation_id")
        assert Path(item.pop("source")).name == Path(wanted.pop("source")).name == "rows.jsonl"
        for key in ("input_ids", "loss_mask"):
            assert torch.equal(item.pop(key), wanted.pop(key))
        torch.testing.assert_close(item, wanted, rtol=step, atol=1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if "int4" not in case])
def test_the_same_input_gives_the_same_dump_and_a_half_done_one_resumes(work, tmp_path, case):
    whole, half = (work / "released" / case / name for name in ("whole", "half"))
    assert hsdump.verify(whole).faults == []
    assert dump_case(work, tmp_path / "fresh", case).complete
    assert_same_dump(tmp_path / "fresh", whole)
    assert format_version(tmp_path / "fresh") == 3
    for name in ("dump.json", "engine.json"):
        ours, theirs = (
            json.loads((root / name).read_text()) for root in (tmp_path / "fresh", whole)
        )
        assert ours.keys() >= theirs.keys()

    resumed = shutil.copytree(half, tmp_path / "resumed")
    result = dump_case(work, resumed, case)
    assert result.complete and 0 < result.conversations < 4
    assert state_bytes(resumed).items() > state_bytes(half).items()
    assert_same_dump(resumed, whole)
    assert format_version(resumed) == format_version(tmp_path / "fresh")


def test_a_dump_of_version_1_gets_new_shards_and_keeps_its_views(work, tmp_path):
    root = shutil.copytree(work / "released" / "shards.bf16" / "half", tmp_path / "dump")
    old = state_bytes(root)
    hsdump.select(hsdump.SelectConfig(dumps=root, output_dir=tmp_path / "view"))
    assert 0 < len(hsdump.open(tmp_path / "view")) < 4 and hsdump.status(root).pending
    assert format_version(root) == 1  # reading changes nothing

    assert dump_case(work, root, "shards.bf16").complete and format_version(root) == 3
    for name in state_bytes(root):
        assert TensorFile(root / name).facts["format_version"] == (1 if name in old else 2)
    assert len(list(hsdump.open(tmp_path / "view"))) == 4 and hsdump.verify(tmp_path / "view").ok
    # The new dump.json must not make the folder look like a copy, which would forget its flags.
    home = json.loads((root / "command.json").read_text())["home"]
    assert home.endswith(f":{(root / 'dump.json').stat().st_ino}")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("status {half}", 0),
        ("show {half} --json", 0),
        ("info {half}", 0),
        ("verify {whole}", 0),
        ("verify {half}", 1),
        ("export {whole} --format modelopt --output-dir {new}", 0),
        ("export {half} --format modelopt --output-dir {new}", 1),
        ("vocab {half} --size 8 --format modelopt --output-dir {new}", 0),
        ("vocab {half} --size 8 --format eagle", 2),
        ("plan {job} --output-dir {new}", 0),
        ("plan {job} --output-dir {new} --max-seq-len 4", 1),
        ("run {job} --output-dir {new} --deadline 0s", 1),
        ("run {job} --output-dir {whole} --layers 1", 2),
        ("run {job} --output-dir {new} --dtype int3", 2),
        ("submit {job} --output-dir {new} --dry-run", 0),
        ("show {whole} no-such-id", 2),
        ("status {new}", 2),
    ],
)
def test_exit_statuses(work, tmp_path, line, status):
    places = {name: work / "released" / "shards.bf16" / name for name in ("whole", "half")}
    job = f"--model {work}/model --input-file {work}/rows.jsonl --engine transformers"
    assert main(line.format(**places, job=job, new=tmp_path / "new").split()) == status


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("generate -i {rows} -o {new} {server}", 0),
        ("generate -i {rows} -o {new} {server} --deadline 0s", 1),
        ("generate -i {rows} -o {rows} {server}", 2),
        ("batch -i {requests} -o {new} {server}", 0),
        ("batch -i {requests} -o {new} {server} --deadline 0s", 1),
        ("batch -i {new} -o {new}.out {server}", 2),
        ("readout -i {new} -o {new}.out {server}", 2),
        ("send --input-file {new} --output-dir {new}.out {server}", 2),
        ("serve {model} --layers 99", 2),
    ],
)
def test_exit_statuses_of_the_commands_for_servers(work, tmp_path, line, status):
    places = {"model": work / "model", "new": tmp_path / "new"}
    places["rows"] = write_jsonl(tmp_path / "rows.jsonl", [{"id": "a", "input_ids": [5, 6]}])
    places["requests"] = write_jsonl(tmp_path / "requests.jsonl", [request("a", prompt="Hi")])
    with Stub(str(places["model"])).serving() as stub:
        assert main(line.format(**places, server=f"--base-url {stub.url}").split()) == status
