"""A mount that fails for a while, or that caches "no such file", costs time and nothing else."""

import errno
import json
import os
import shutil

import pytest

import hsdump
from hsdump.common import commit, outages
from hsdump.common.errors import OutageError
from hsdump.engines.transformers_engine import TransformersEngine
from hsdump.jobs.launchers import slurm_task
from hsdump.jobs.launchers.slurm_script import STOPPED_STATUS
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.replies.folder import ReplyFolder
from hsdump.store.writer.order import Receipt
from hsdump.training.export import export
from support.commands import call
from support.data import token_rows, write_jsonl
from support.dumps import ROWS, copy_dump
from support.feeds import feed_in_thread
from support.generation import read_lines
from support.models import tiny_model
from support.mounts import (
    cached_as_absent,
    failing_once_everywhere,
    failure,
    intercepting,
    recording,
)
from support.stub_vllm import Stub
from support.watching import snapshot

FORMATS = "shards", "speculators"
WRONG_WORDS = "damaged", "start again", "writable", "is missing", "not a dump"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "mount" / "dump"


@pytest.fixture
def line(tmp_path, root):
    root.parent.mkdir()
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    words = "--model", tiny_model(), "--input-file", rows, "--output-dir", root
    return *words, "--engine", "transformers", "--shard-size", 130_000, "--skip-proofs"


def assert_blames_no_file(outcome):
    assert not [word for word in WRONG_WORDS if word in outcome.out + outcome.err], outcome


def assert_whole(root):
    result = hsdump.verify(root)
    assert (result.faults, result.num_conversations) == ([], len(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_run_outlasts_a_failure_of_each_of_its_calls(format, line, root, capsys):
    with failing_once_everywhere(root) as places:
        outcome = call(capsys, "run", *line, "--format", format)
    assert outcome.status == 0 and len(places) > 80, outcome.err
    assert_blames_no_file(outcome)
    assert_whole(root)


@pytest.mark.slow
def test_regenerating_outlasts_a_failure_of_each_of_its_calls(line, root, capsys):
    with Stub(str(tiny_model())).serving() as stub, failing_once_everywhere(root) as places:
        outcome = call(capsys, "run", *line, "--regenerate", "--base-url", stub.url)
    assert outcome.status == 0, outcome.err
    assert any("replies" in place[1][0] for place in places)
    assert stub.count == len(read_lines(root / "regenerated.jsonl")) == len(ROWS)
    assert_blames_no_file(outcome)
    assert_whole(root)


@pytest.mark.slow
def test_a_worker_goes_on_if_another_has_just_replaced_the_replies(line, root, capsys, monkeypatch):
    mark_written, marks = ReplyFolder.mark_written, []

    def overtaken(folder, *args):
        mark_written(folder, *args)
        marks.append(folder)
        if len(marks) <= 2:
            os.utime(folder.output, (len(marks), len(marks)))

    monkeypatch.setattr(ReplyFolder, "mark_written", overtaken)
    with Stub(str(tiny_model())).serving() as stub:
        outcome = call(capsys, "run", *line, "--regenerate", "--base-url", stub.url)
    assert outcome.status == 0 and len(marks) > 2, outcome.err
    assert_whole(root)


def test_no_size_is_looked_up_in_a_folder_that_another_node_is_building(tmp_path):
    building = tmp_path / commit.TEMP_FOLDER / f"{'0' * 8}-1-{'0' * 12}.tmp"
    building.mkdir(parents=True)
    (building / "ledger.parquet").touch()
    with recording(building) as calls:
        commit.remove_dead_temps(tmp_path)
    assert calls == [("stat", building)]  # a cached size of 0 would later look like damage


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("command", [["status"], ["verify", "--repair"]])
def test_a_failed_read_is_never_damage(command, format, tmp_path, capsys):
    root = copy_dump(tmp_path, format)
    before, expected, num_failed = snapshot(root, "**/*.*"), call(capsys, *command, root), 0
    with failing_once_everywhere(root, depth=2):
        while (outcome := call(capsys, *command, root)).status:
            assert_blames_no_file(outcome)
            assert "Check the mount" in outcome.out + outcome.err
            num_failed += 1
    assert num_failed > 3 and outcome.out == expected.out
    assert snapshot(root, "**/*.*") == before


@pytest.mark.parametrize("format", [*FORMATS, "specforge"])
def test_no_decision_rests_on_a_cached_absence(format, tmp_path, capsys):
    root = copy_dump(tmp_path, format)
    before = snapshot(root, "**/*.*")
    for command in ["status"], ["verify", "--repair"], ["run", "--output-dir"]:
        expected = call(capsys, *command, root)
        with cached_as_absent(root):
            outcome = call(capsys, *command, root)
        assert (outcome.status, outcome.out) == (0, expected.out), outcome.err
    assert snapshot(root, "**/*.*") == before


def test_a_repair_moves_nothing_while_a_listed_file_cannot_be_opened(tmp_path, capsys, monkeypatch):
    root = copy_dump(tmp_path, "speculators")

    def hide(name, path):
        if path.name == "hs_1.safetensors":
            raise failure(errno.ENOENT, path)

    monkeypatch.setattr(outages, "CACHE_SECONDS", 0)
    with intercepting(root, hide):
        outcome = call(capsys, "verify", "--repair", root)
    assert outcome.status == 1 and "hs_1.safetensors just now" in outcome.out
    assert_whole(root)


@pytest.mark.parametrize("make", [commit.make_folder, commit.make_file])
def test_what_another_node_has_just_made_is_used(make, tmp_path):
    make(tmp_path / "new")
    with cached_as_absent(tmp_path) as hidden:
        make(tmp_path / "new")
    assert not hidden


def test_readers_and_watchers_wait(tmp_path, capsys):
    root = copy_dump(tmp_path)
    dataset = hsdump.open(root)
    with failing_once_everywhere(root) as places:
        assert [item["input_ids"].tolist() for item in dataset] == [r["input_ids"] for r in ROWS]
        assert places
        outcome = call(capsys, "status", "--watch", root)
    assert outcome.status == 0 and "100.0% done" in outcome.out and "Waiting" in outcome.err


def test_a_task_is_requeued_when_an_outage_outlasts_its_timeout(line, root, capsys):
    assert call(capsys, "submit", *line, "--timeout", 0.2, "--tasks", 1, "--dry-run").status == 0
    (job_file,) = (root / "submissions").iterdir()

    def refuse_commits(name, path):
        if name == "link" and path.stat().st_size > 10_000:
            raise failure(errno.ENOTCONN, path)

    with intercepting(root, refuse_commits):
        assert slurm_task.main(str(job_file), "0") == STOPPED_STATUS
    assert "of waiting did not help" in capsys.readouterr().err
    assert hsdump.status(root).pending == len(ROWS)  # and none is recorded as failed
    assert slurm_task.main(str(job_file), "0") == 0
    assert_whole(root)


@pytest.mark.parametrize("format", FORMATS)
def test_a_unit_is_sent_once_to_a_server_that_writes_elsewhere(format, line, capsys, monkeypatch):
    sent = []

    async def dump_elsewhere(self, order, advance, isolated):
        sent.append(json.dumps(order.files))
        return Receipt()

    monkeypatch.setattr(TransformersEngine, "dump", dump_elsewhere)
    outcome = call(capsys, "run", *line, "--format", format, "--timeout", 0.3)
    assert outcome.status == 1 and "do not share that folder" in outcome.errors[-1]
    assert len(sent) == len(set(sent)) > 0


def test_an_export_writes_a_file_once_even_if_it_never_shows(tmp_path, monkeypatch):
    source, written = copy_dump(tmp_path), []

    def write_elsewhere(self, order, originals, read):
        written.extend(order.files)
        return {}

    monkeypatch.setattr(export._Copier, "_write", write_elsewhere)
    monkeypatch.setattr(export, "DEFAULT_TIMEOUT", 0.2)
    config = hsdump.ExportConfig(dump=source, format="speculators", output_dir=tmp_path / "out")
    with pytest.raises(OutageError, match="reported as written"):
        hsdump.export(config)
    assert len(written) == len(set(written)) > 0


def test_an_input_that_cannot_be_seen_just_now_loses_no_row(tmp_path, capsys):
    folder, root = tmp_path / "rows", tmp_path / "dump"
    folder.mkdir()
    for seed in 0, 1:
        write_jsonl(folder / f"{seed}.jsonl", token_rows(3, seed))
    line = "plan", "--model", tiny_model(), "--input-file", folder, "--output-dir", root
    assert call(capsys, *line).status == 0
    shutil.copy(write_jsonl(tmp_path / "2.jsonl", token_rows(3, 2)), folder)
    with failing_once_everywhere(folder):
        outcome = call(capsys, *line)
    assert outcome.status == 0, outcome.err
    assert (hsdump.status(root).pending, hsdump.status(root).removed) == (9, 0)


@pytest.mark.parametrize("name", ["rows", "rows/*", "rows/*/part-*", "rows/**/part-*", "r*/**"])
def test_finding_inputs_and_weights_misses_no_file(name, tmp_path, capsys):
    mount = tmp_path / "mount"
    for seed in range(3):
        (folder := mount / "rows" / str(seed)).mkdir(parents=True)
        write_jsonl(folder / "part-0", token_rows(3, seed))
    model = shutil.copytree(tiny_model(), mount / "model")
    line = "plan", "--model", model, "--input-file", mount / name, "--output-dir"
    with failing_once_everywhere(mount, depth=5):
        outcome = call(capsys, *line, tmp_path / "dump")
    assert outcome.status == 0, outcome.err
    assert call(capsys, *line, tmp_path / "clean").status == 0
    assert hsdump.status(tmp_path / "dump").pending == 9
    settings = [DumpSettings.of(tmp_path / each) for each in ("dump", "clean")]
    assert settings[0].revision and settings[0].revision == settings[1].revision


def test_a_feed_waits_for_its_dump_and_outlives_a_longer_outage(tmp_path):
    root = copy_dump(tmp_path)

    def refuse(name, path):
        raise failure(errno.EIO, path)

    with feed_in_thread(dump=root, timeout=1) as feed:
        with failing_once_everywhere(root) as places:
            assert feed.ask("/v1/states", ROWS[0]["input_ids"])[0] == 200 and places
        with intercepting(root, refuse):
            status, text = feed.ask("/v1/states", ROWS[1]["input_ids"])
        assert status != 200 and b"Check the mount" in text
        assert feed.ask("/v1/states", ROWS[1]["input_ids"])[0] == 200


@pytest.mark.parametrize("name", ["rename", "link"])
def test_a_commit_is_repeated_if_its_folder_vanishes_from_this_nodes_view(name, line, root, capsys):
    missed = []

    def miss_once(call_name, path):
        if call_name == name and path.suffix == ".tmp" and not missed:
            missed.append(path)
            raise failure(errno.ENOENT, path)

    with intercepting(root, miss_once):
        assert call(capsys, "plan", *line).status == 0 and missed
