"""What a new user tries first."""

import io
import json
import os
import re
import subprocess
import sys

import pytest

import hsdump
from hsdump.cli.config_file import read_config_file
from hsdump.cli.main import main
from hsdump.prepare.rows.options import InputOptions
from support.commands import call
from support.data import token_rows, write_jsonl
from support.models import tiny_model
from support.plans import Job, chat, save_model
from support.spoiling import contents

ROWS = token_rows(8)
EMBEDDED = "--engine", "transformers"


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return "--model", tiny_model(), "--input-file", "rows.jsonl", "--output-dir", "dump"


@pytest.mark.parametrize("format", ["shards", "modelopt", "speculators"])
def test_a_limit_holds_after_the_whole_input_was_planned(flags, capsys, format):
    flags += "--format", format
    assert call(capsys, "plan", *flags).status == 0
    assert call(capsys, "run", *flags, *EMBEDDED, "--limit", 3).status == 0
    assert hsdump.open("dump").ids == ["c0", "c1", "c2"]
    assert "This run dumped 5 " in call(capsys, "run", *flags, *EMBEDDED).out
    assert hsdump.verify("dump", reference=True).faults == []


@pytest.mark.parametrize(("name", "value"), [("dtype", "fp8"), ("window", 30)])
def test_a_plan_binds_only_once_something_is_dumped(flags, capsys, tmp_path, name, value):
    other = "--" + name.replace("_", "-"), value
    assert call(capsys, "plan", *flags).status == call(capsys, "plan", *flags, *other).status == 0
    assert json.loads((tmp_path / "dump" / "dump.json").read_text())[name] == value
    assert call(capsys, "run", *flags, *other, *EMBEDDED).status == 0
    before, refused = contents(tmp_path / "dump"), call(capsys, "plan", *flags)
    assert refused.status == 2 and other[0] in refused.err
    assert contents(tmp_path / "dump") == before


def test_the_folder_alone_resumes_with_its_settings_and_inputs(
    flags, capsys, tmp_path, monkeypatch
):
    own = "--layers", "1,3", "--dtype", "fp16", "--format", "modelopt", "--limit", 2
    assert call(capsys, "run", *flags, *own, *EMBEDDED).status == 0
    write_jsonl(tmp_path / "rows.jsonl", ROWS + token_rows(2, seed=1))
    monkeypatch.chdir(tmp_path / "dump")
    assert "10 rows: 10 dumped" in call(capsys, "run", "--output-dir", ".").out
    assert hsdump.verify(".", reference=True).faults == []
    assert call(capsys, "run", "--output-dir", tmp_path / "new").status == 2


def test_without_its_inputs_the_folder_alone_dumps_what_is_planned(flags, capsys):
    call(capsys, "plan", *flags)
    os.remove("rows.jsonl")
    assert "8 rows: 8 dumped" in call(capsys, "run", "--output-dir", "dump", *EMBEDDED).out


@pytest.mark.parametrize(
    "line",
    [
        "run --model m --input-file rows.jsonl --output-dir s3://bucket/x",
        "plan --model m --input-file rows.jsonl --output-dir gs://bucket/x",
        "send --input-file rows.jsonl --output-dir s3://bucket/x",
        "export dump --format modelopt --output-dir s3://bucket/x",
        "vocab dump --size 8 --format modelopt --output-dir s3://bucket/x",
        "generate --model m --input-file rows.jsonl --output-file s3://bucket/x.jsonl",
        "batch --model m --input-file rows.jsonl --output-file s3://bucket/x.jsonl",
        "readout --model m --input-file rows.jsonl --output-file s3://bucket/x.jsonl",
    ],
)
def test_an_object_store_is_no_place_to_write(flags, capsys, line):
    refused = call(capsys, *line.split())
    assert refused.status == 2 and "disk" in refused.err and "copy" in refused.err
    assert os.listdir() == ["rows.jsonl"]


@pytest.mark.parametrize("name", InputOptions(input_file=["any"]).column_flags())
def test_a_column_flag_that_matches_no_row_is_refused(flags, capsys, name):
    flag = "--" + name.replace("_", "-")
    refused = call(capsys, "run", *flags, flag, "uid", *EMBEDDED)
    assert refused.status == 2 and f"no row has the column of {flag} 'uid'" in refused.err
    assert not os.path.exists("dump")


def test_a_column_that_some_rows_have_makes_no_noise(flags, capsys, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [*ROWS, ROWS[0] | {"uid": "u"}])
    planned = call(capsys, "plan", *flags, "--id-column", "uid", "--strict")
    assert planned.status == 0 and "no row has" not in planned.err


def test_a_small_run_shows_its_rate_in_a_unit_that_fits(flags, capsys):
    run = call(capsys, "run", *flags, *EMBEDDED)
    assert float(re.findall(r"([\d.]+) [kKM]?B/s", run.err)[-1]) >= 1 and "GB/s" not in run.err


def test_a_block_value_keeps_its_tabs(tmp_path):
    lines = ["cat <<-END", "\tkey:\tvalue\t", "", "\t\t- \xa0# text", "END"]
    block = "".join(f"  {line}\n" for line in lines)
    (tmp_path / "job.yaml").write_text(f"setup: |\n{block}tasks: 2\n")
    values = read_config_file(tmp_path / "job.yaml", {"setup", "tasks"})
    assert values["setup"] == "\n".join(lines) + "\n" and int(values["tasks"]) == 2


@pytest.mark.parametrize(
    ("config", "more"),
    [
        ('api_key: "sk-SECRET\n', ""),
        ("api_key: *SECRET\n", ""),
        ("api_key: [SECRET]\n", ""),
        ("api_key sk-SECRET: x\n", ""),
        ("", "--base-url htp://me:SECRET@127.0.0.1/v1"),
        ("", "--api-kye=1 --apikey SECRET"),
        ("", "--output-dir s3://me:SECRET@bucket/x"),
    ],
)
def test_no_error_repeats_a_key(flags, capsys, tmp_path, config, more):
    (tmp_path / "job.yaml").write_text(config)
    with pytest.raises(SystemExit, match="2"):
        said = call(capsys, "run", *flags, "--config", "job.yaml", *more.split())
        print(said.out + said.err)
        sys.exit(said.status)
    said = "".join(capsys.readouterr())
    assert "error" in said and "SECRET" not in said


def test_no_key_is_stored_with_the_command(flags, capsys, tmp_path):
    keys = "--api-key", "SECRET", "--base-url", "http://me:SECRET@127.0.0.1:9/v1"
    call(capsys, "run", *flags, "--deadline", "0s", *keys)
    call(capsys, "run", *flags[:-1], "other", "--deadline", "0s", "--", "--hf-token", "SECRET")
    stored = contents(tmp_path / "dump") | contents(tmp_path / "other")
    assert sum(path.name == "command.json" for path in stored) == 2
    assert not any(b"SECRET" in data for data in stored.values())


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_stream_changes_no_status_and_no_file(flags, closed):
    command = [sys.executable, "-m", "hsdump", "plan", *map(str, flags)]
    assert subprocess.run(["sh", "-c", f'"$@" {closed}', "sh", *command]).returncode == 0
    assert hsdump.status("dump").pending == len(ROWS)


def test_a_locale_without_unicode_gets_escapes(tmp_path, monkeypatch):
    job = Job(save_model(tmp_path / "model"), tmp_path)
    job.write([chat("Café")])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(job.argv()) == 0 and b"Caf\\xe9" in printed.getvalue()


def test_a_changed_tokenizer_is_noticed(tmp_path, capsys):
    job = Job(save_model(tmp_path / "model"), tmp_path)
    job.plan([chat("Good morning.", id="old")])
    job.commit(0)
    saved = json.loads((job.model / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["G"], vocabulary["o"] = vocabulary["o"], vocabulary["G"]
    (job.model / "tokenizer.json").write_text(json.dumps(saved))
    job.write([chat("Good morning.", id=name) for name in ("old", "new")])
    refused = call(capsys, *job.argv())
    assert refused.status == 2 and "tokenizer has changed" in refused.err
