"""Half-done jobs of release 0.1 resume, with their own settings."""

import json
import tarfile
from pathlib import Path

import pytest

import hsdump
from hsdump.cli.main import main
from hsdump.store.replies.folder import folder_of
from support.generation import read_lines
from support.models import SMOL
from support.stub_vllm import Stub

ARCHIVE = Path(__file__).parents[2] / "fixtures" / "generated" / "v1.tar.xz"
COMMANDS = {
    "generate": (["generate", "--n", "2", "--seed", "5"], "id", 2),
    "openai": (["batch"], "custom_id", 1),
    "dynamo": (["batch"], "index", 1),
    "readout": (["readout", "--thinking"], "id", 1),
}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    # Transformers 5 saved the sample's tokenizer, under a class name that version 4 lacks.
    config = tmp_path / "model" / "tokenizer_config.json"
    config.write_text(config.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stub():
    with Stub("model", tokens=(80, 81, 2)).serving() as server:
        yield server


def resume(stub, name, *flags):
    files = "-i", f"{name}.in.jsonl", "-o", f"{name}.jsonl"
    return main([*COMMANDS[name][0], *files, "--base-url", stub.url, *flags])


@pytest.mark.parametrize("name", COMMANDS)
def test_the_rest_is_answered_and_appended(stub, name):
    output, (_, key, per_row) = Path(f"{name}.jsonl"), COMMANDS[name]
    before = output.read_bytes().rpartition(b"\n")[0]
    for _ in range(2):
        assert resume(stub, name) == 0
        assert stub.count == 3 * per_row and output.read_bytes().startswith(before)
        lines = read_lines(output)
        assert len(lines) == len({line[key] for line in lines}) == 6 * per_row
    assert not Path(f".{name}.jsonl.journal").exists()


def test_generate_keeps_that_releases_defaults(stub, capsys):
    bodies = []

    async def note(body):
        bodies.append(body)

    stub.before = note
    assert resume(stub, "generate", "--temperature", "0.5") == 2
    assert "--temperature: 1.0 then, 0.5 now" in capsys.readouterr().err
    assert resume(stub, "generate") == 0
    assert {(body["temperature"], body["top_k"]) for body in bodies} == {(1, 0)}
    assert sorted(body["seed"] for body in bodies) == list(range(11, 17))
    same_prompt = [line for line in read_lines(Path("generate.jsonl")) if line["index"] in (0, 5)]
    assert len({tuple(line["input_ids"][:-3]) for line in same_prompt}) == 1  # so, no thinking


def test_finished_lines_that_the_journal_lacks_are_set_aside(stub):
    journal, lines = Path(".generate.jsonl.journal"), Path("generate.jsonl").read_bytes()
    journal.write_bytes(journal.read_bytes()[:-5])
    assert resume(stub, "generate") == 0 and len(read_lines(Path("generate.jsonl"))) == 12
    kept = Path("generate.jsonl.1.bak").read_bytes()
    assert kept.count(b"\n") == 2 and lines.endswith(kept)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b"Say it.", b"Say no.", "was edited"), (None, b'{"id": "mine"}\n', "from line 7 on")],
)
def test_an_edited_output_is_left_alone(stub, capsys, old, new, message):
    output = Path("generate.jsonl")
    whole = output.read_bytes().rpartition(b"\n")[0] + b"\n"
    output.write_bytes(edited := whole.replace(old, new) if old else whole + new)
    assert resume(stub, "generate") == 2 and message in capsys.readouterr().err
    assert output.read_bytes() == edited and not stub.count


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize(("folder", "num_dumped"), [("regenerating", 0), ("dumping", 2)])
def test_run_regenerate_goes_on_in_either_stage(smol_server, folder, num_dumped):
    replies = Path(folder, "regenerated.jsonl")
    before = replies.read_bytes()
    line = ["run", "--model", SMOL, *smol_server.flags, "--input-file", "prompts.jsonl"]
    line += ["--output-dir", folder, "--regenerate", "--max-tokens", "4", "--layers", "final"]
    shards = {path: path.read_bytes() for path in Path(folder).glob("shards/*")}
    assert main([*line, "--dtype", "int4", "--shard-size", "12KB"]) == 0
    assert len(shards) == num_dumped and all(p.read_bytes() == data for p, data in shards.items())
    assert replies.read_bytes().startswith(before) and hsdump.verify(folder).ok
    dumped = {item["conversation_id"]: item["input_ids"].tolist() for item in hsdump.open(folder)}
    assert dumped == {row["id"]: row["input_ids"] for row in read_lines(replies)}
    assert len(dumped) == hsdump.status(folder).rows == 4
    record = json.loads((folder_of(replies) / "settings.json").read_text())
    assert record["begun_by_0_1"] and record["facts"]["weights"]
