"""No row is lost or repeated, wherever a command is stopped."""

import subprocess
import sys
import time

import pytest

import hsdump
from hsdump.common.errors import UsageError
from hsdump.engines.vllm.base import RemoteServer
from hsdump.jobs.generate.journal import Journal, journal_path
from hsdump.jobs.generate.rows import Outcome, Row
from hsdump.prepare.rows.records import Record
from support.data import write_jsonl
from support.generation import read_lines, request
from support.plans import TEMPLATE, save_model

ROWS = [Row(at, "in", Record(at, f"row {at}")) for at in range(4)]
SETTINGS = {"command": "test"}
KILLED = {
    "generate": (lambda at: {"id": at, "prompt": "Hi"}, "source_id", ("--max-tokens", 2)),
    "batch": (lambda at: request(at, prompt="Hi", max_tokens=2), "custom_id", ()),
    "readout": (lambda at: {"id": at, "question": "?", "options": ["a", "b"]}, "id", ()),
}


def write_missing(path):
    with Journal(path, ("é", "n")) as journal:
        journal.resume(SETTINGS, {}, ROWS, overwrite=False)
        for row, count in zip(ROWS, (1, 0, 3, 1), strict=True):
            if row.index not in journal:
                journal.save(row, Outcome([{"é": row.index, "n": n} for n in range(count)]))
    return path.read_bytes()


def token_rows(count):
    return [{"id": at, "input_ids": [1, at]} for at in range(count)]


def test_either_file_may_end_at_any_byte(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    path = tmp_path / "out.jsonl"
    whole, entries = write_missing(path), journal_path(path).read_bytes()
    header = entries.index(b"\n") + 1  # synced before any row is written
    for size in range(len(whole)):
        for padding in (b"", b"\0" * (len(whole) - size)):
            path.write_bytes(whole[:size] + padding)
            assert write_missing(path) == whole
    for size in range(header, len(entries)):
        journal_path(path).write_bytes(entries[:size])
        assert write_missing(path) == whole
    assert journal_path(path).read_bytes() == entries


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", KILLED)
def test_a_killed_command_resumes(command, thinker, name):
    make_row, key, flags = KILLED[name]
    write_jsonl(command.input, map(make_row, range(12)))
    arguments = command.arguments(name, *thinker.flags, *flags, "--max-inflight", 1)
    with subprocess.Popen([sys.executable, "-m", "hsdump", *arguments]) as process:
        while not command.output.exists() or command.output.read_bytes().count(b"\n") < 3:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    kept = command.output.read_bytes().splitlines(keepends=True)
    assert len(kept) < 12
    command.output.write_bytes(b"".join(kept)[:-9])
    assert command.status(name, None, *thinker.flags, *flags) == 0
    assert sorted(int(line[key]) for line in read_lines(command.output)) == list(range(12))
    assert command.output.read_bytes().startswith(b"".join(kept[:-1]))


def test_new_and_mended_rows_are_added(command, stub):
    rows = token_rows(5)
    assert command.status("generate", [rows[0], {"id": 1}, rows[2]], "--base-url", stub.url) == 0
    assert command.status("generate", rows, "--base-url", stub.url) == 0
    assert sorted(line["index"] for line in read_lines(command.output)) == list(range(5))
    assert stub.count == 5 and not command.errors.exists()


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (token_rows(3)[::-1], (), "changed, moved or left"),
        (token_rows(2), (), "changed, moved or left"),
        (token_rows(3), ("--top-k", 5), "--top-k: 0 then, 5 now"),
    ],
)
def test_a_resume_that_would_mix_results_is_refused(command, stub, capsys, rows, flags, message):
    before = command.lines("generate", token_rows(3), "--base-url", stub.url)
    assert command.status("generate", rows, "--base-url", stub.url, *flags) == 2
    assert message in capsys.readouterr().err
    assert read_lines(command.output) == before


def test_files_that_are_not_its_own_work_are_left_alone(command, stub, capsys):
    lines = command.lines("generate", token_rows(3), "--base-url", stub.url)
    for message in ("was edited at or after line 1", "no journal"):
        write_jsonl(command.output, lines[::-1])
        assert command.status("generate", None, "--base-url", stub.url) == 2
        assert message in capsys.readouterr().err
        assert read_lines(command.output) == lines[::-1]
        journal_path(command.output).unlink(missing_ok=True)
    command.output = command.input
    assert command.status("generate", None, "--base-url", stub.url, "--overwrite") == 2
    assert read_lines(command.input) == token_rows(3)


def test_batch_sets_another_tools_output_aside(command, stub):
    command.output.write_text("earlier\n")
    assert command.status("batch", [request(0, prompt=[1])], "--base-url", stub.url) == 0
    assert read_lines(command.output)[0]["custom_id"] == "0"
    assert command.output.with_name("out.jsonl.1.bak").read_text() == "earlier\n"


def test_an_output_in_the_input_folder_is_not_input(tmp_path, stub):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "rows.jsonl", [*token_rows(2), "invalid"])
    config = hsdump.GenerateConfig(
        input_file=folder, output_file=folder / "own.jsonl", base_url=stub.url
    )
    assert [hsdump.generate(config).rows for _ in range(2)] == [3, 3]


def test_a_second_writer_is_refused(tmp_path):
    with Journal(tmp_path / "out", ("é",)), pytest.raises(UsageError, match="another process"):
        write_missing(tmp_path / "out")


def test_lines_that_a_user_has_appended_stop_a_rerun(command, stub, capsys):
    command.lines("generate", token_rows(3), "--base-url", stub.url)
    command.output.write_bytes(command.output.read_bytes() + b'{"id": "mine"}\n')
    before = command.output.read_bytes()
    for rows in (token_rows(3), token_rows(4)):
        assert command.status("generate", rows, "--base-url", stub.url) == 2
        assert "Move all from line 4 on" in capsys.readouterr().err
        assert command.output.read_bytes() == before


def test_finished_lines_outlive_a_wrong_byte_in_the_journal(command, stub):
    lines = command.lines("generate", token_rows(5), "--base-url", stub.url)
    entries = journal_path(command.output).read_bytes().split(b"\n")
    entries[2] = b"X" + entries[2][1:]
    journal_path(command.output).write_bytes(b"\n".join(entries))
    assert command.status("generate", None, "--base-url", stub.url, "--deadline", "0s") == 1
    kept = read_lines(command.output.with_name("out.jsonl.1.bak"))
    assert read_lines(command.output) + kept == lines


def test_rows_that_kill_the_server_do_not_keep_a_rerun_from_new_rows(command, stub, monkeypatch):
    deaths = []

    async def before(body):
        if body["prompt"][1] in range(5, 50, 10) and stub.is_up:
            stub.is_up = False
            deaths.append(body["prompt"][1])

    async def restart(*_):
        stub.is_up = True

    monkeypatch.setattr(RemoteServer, "restart", restart)
    stub.before, flags = before, ("--base-url", stub.url, "--max-inflight", 1)
    assert command.status("generate", token_rows(60), *flags) == 1
    assert command.status("generate", token_rows(70), *flags, "--deadline", "0s") == 1
    deaths.clear()
    stub.is_up = True
    assert command.status("generate", None, *flags) == 1
    assert (len(read_lines(command.output)), len(read_lines(command.errors))) == (65, 5)
    assert deaths == [5, 15, 25, 35, 45]
    stub.before, stub.is_up = None, True
    assert command.status("generate", None, *flags) == 0 and not command.errors.exists()


def test_a_changed_template_is_noticed(command, stub, tmp_path, capsys):
    flags = "--base-url", stub.url, "--model", save_model(tmp_path / "chatty")
    command.lines("generate", [{"prompt": "Hi"}], *flags)
    save_model(tmp_path / "chatty", "Changed. " + TEMPLATE)
    assert command.status("generate", [{"prompt": "Hi"}, {"prompt": "Ho"}], *flags) == 2
    assert "chat template has changed" in capsys.readouterr().err


def test_a_rows_settings_reach_the_prompt_and_unused_text_is_named(command, stub, tmp_path, capsys):
    model = save_model(tmp_path / "chatty", "{{ reasoning_effort }}" + TEMPLATE)
    rows = [{"prompt": "Hi", "context": "Tides", "reasoning_effort": e} for e in ("a", "abc")]
    lines = command.lines(
        "generate", rows, "--base-url", stub.url, "--model", model, "--keep-order"
    )
    assert len(lines[1]["input_ids"]) - len(lines[0]["input_ids"]) == 2
    assert capsys.readouterr().err.count("the field 'context', which is not used") == 1


def test_a_column_flag_that_matches_no_row_is_refused(command, stub, capsys):
    flags = "--base-url", stub.url, "--id-column", "uid"
    assert command.status("generate", token_rows(2), *flags) == 2 and not stub.count
    assert "no row has the column of --id-column 'uid'" in capsys.readouterr().err
