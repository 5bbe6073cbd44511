import json
import os
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import hsdump
from hsdump.cli.main import main
from hsdump.common.errors import DamagedError, StorageError, UsageError
from hsdump.common.options import given_values, split
from hsdump.jobs import job as running
from hsdump.jobs.work import Backlog
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.settings import DumpSettings
from support.plans import ROW_BYTES, Job, chat, save_model, tokens

ESCAPES = "\x1b[2J\x07\r\x9b\u202e"


@pytest.mark.parametrize(
    ("rows", "flags", "exit_status"),
    [
        ([*[chat("a")] * 19, "broken"], [], 0),
        ([*[chat("a")] * 19, "broken"], ["--strict"], 1),
        ([*[chat("a")] * 19, chat("")], ["--strict"], 0),
        ([chat(""), "broken"], ["--dismiss", "*"], 1),
        ([], [], 1),
        ([chat("a")], ["--layers", "99"], 2),
    ],
)
def test_exit_status(job, rows, flags, exit_status):
    job.write(rows)
    assert main(job.argv(*flags)) == exit_status


def test_plan_reports_lengths_tokens_and_bytes(job):
    job.write([tokens([1] * 16), tokens([2] * 17), tokens([3] * 100, [0] * 99 + [1])])
    report = hsdump.plan(job.config())
    assert report.lengths == {16: 1, 32: 1, 64: 0, 128: 1}
    assert (report.status.planned_tokens, report.status.trained_tokens) == (133, 34)
    assert report.bytes_needed["bf16"] == 133 * (ROW_BYTES + 5)
    assert report.bytes_needed["fp32"] == 133 * (2 * ROW_BYTES + 5)
    job.commit(0)
    assert hsdump.plan(job.config()).bytes_needed["bf16"] == 0


def test_a_dump_that_cannot_fit_is_refused_unless_overridden(job, monkeypatch):
    plan = job.plan([tokens([1] * 100), tokens([2] * 100)], shard_size=1)
    usage = SimpleNamespace(total=10**9, free=150 * ROW_BYTES)
    backlog = Backlog(Dump(plan.root), range(len(plan.units)))

    def asked(**flags):
        return split(running.Job, given_values(job.config(**flags)))

    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(StorageError, match=r"26\.6 kB.*19\.2 kB.*--ignore-free-space"):
        running.require_space(asked(), backlog, [0, 1])
    running.require_space(asked(), backlog, [1])
    running.require_space(asked(ignore_free_space=True), backlog, [0, 1])


def test_show_marks_the_trained_text(job, capsys, monkeypatch):
    job.plan([chat("first"), chat("zwölf", id=12)])
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert main(["show", str(job.root)]) == 0
    assert "<s>user\nSay it.</s><s>assistant\n⟦first</s>⟧" in capsys.readouterr().out
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert main(["show", str(job.root), "12"]) == 0
    assert "assistant\n\x1b[32mzwölf</s>\x1b[0m" in capsys.readouterr().out
    assert main(["show", str(job.root), "13"]) == 2
    assert "no conversation '13'" in capsys.readouterr().err


def test_show_gives_ids_when_the_tokenizer_is_gone(weightless_model, tmp_path, capsys):
    job = Job(shutil.copytree(weightless_model, tmp_path / "model"), tmp_path)
    job.plan([tokens(range(12), [0] * 10 + [1, 1])])
    shutil.rmtree(job.model)
    assert main(["show", str(job.root)]) == 0
    assert "8 9⟦ 10 11⟧" in capsys.readouterr().out


def test_control_characters_never_reach_the_terminal(job, capsys):
    job.input = job.input.with_name(os.fsdecode(ESCAPES.encode() + b"\xff.jsonl"))
    job.write([chat(ESCAPES, id=ESCAPES), chat("b", id=ESCAPES), {ESCAPES + "\ud800": 1}])
    root = str(job.root)
    commands = ["status", root], ["status", root, "--rows"], ["show", root, ESCAPES]
    for argv in (job.argv(), job.argv("--dismiss", "*"), *commands, ["show", root, "--json"]):
        assert main(argv) == (argv == job.argv())
        output = "".join(capsys.readouterr())
        assert "[2J" in output and not set(output) & set("\x1b\x07\r\x9b\u202e")


@pytest.mark.parametrize("name", ["a b?mode=ro#%41", os.fsdecode(b"caf\xe9")])
def test_any_folder_name_will_do(job, name):
    job.root = job.root.with_name(name)
    job.plan([chat("a")])
    assert job.plan([chat("a"), chat("b")]).num_conversations == 2
    assert sorted(job.root.parent.iterdir()) == [job.root, job.input]


def test_status_gives_the_counts_without_torch_or_transformers(job):
    job.plan([tokens([1] * 20), tokens([2] * 30), "broken", chat("")], shard_size=1)
    job.commit(0)
    code = (
        "import sys; from hsdump.cli.main import main; main(['status', sys.argv[1], '--json']); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, job.root])
    size = next((job.root / "shards").iterdir()).stat().st_size
    assert json.loads(output) == dict(
        rows=4, dumped=1, pending=1, skipped=1, invalid=1, failed=0, tokens=20, bytes=size
    )


@pytest.mark.parametrize("command", ["status", "show"])
def test_a_folder_that_is_no_dump(command, tmp_path, capsys):
    assert main([command, str(tmp_path)]) == 2
    assert "is not a dump" in capsys.readouterr().err


def test_an_output_folder_that_cannot_be_made(job, capsys):
    job.write([chat("a")])
    job.root = job.input / "dump"
    assert main(job.argv()) == 1
    assert "cannot write" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["part.json", "units.parquet", "tokens-00000.parquet"])
def test_a_cut_file_is_named(job, name):
    job.plan([chat("a")])
    os.truncate(job.root / "plan" / "0000" / name, 100)
    with pytest.raises(DamagedError, match=name):
        Plan(job.root).read_unit(0)


def test_a_flipped_bit_never_gives_other_tokens(job):
    plan = job.plan([tokens(range(200), id="x")])
    path = job.root / "plan" / "0000" / "tokens-00000.parquet"
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        try:
            [read] = plan.read_unit(0)
        except DamagedError:
            continue
        assert (read.index, read.id, read.input_ids.tolist()) == (0, "x", list(range(200)))


def test_a_lost_part_is_noticed(job):
    job.plan([chat("a")])
    job.plan([chat("a"), chat("b")])
    shutil.rmtree(job.root / "plan" / "0000")
    with pytest.raises(DamagedError, match="0000"):
        job.plan()


def test_a_plan_can_be_copied_again_as_it_grows_but_not_over_another(job, tmp_path):
    job.plan([chat("a")]).copy_to(tmp_path / "copy")
    plan = pickle.loads(pickle.dumps(job.plan([chat("a"), chat("b")])))
    plan.copy_to(tmp_path / "copy")
    assert Plan(tmp_path / "copy").catalog() == plan.catalog()
    with pytest.raises(UsageError, match="another plan"):
        job.plan(output_dir=tmp_path / "other").copy_to(tmp_path / "copy")


@pytest.mark.parametrize("nested", [False, True])
def test_an_architecture_that_only_vllm_knows_can_be_planned(tmp_path, nested):
    model = save_model(tmp_path / "model")
    sizes = json.loads((model / "config.json").read_text()) | {"model_type": "brand_new"}
    sizes |= {"torch_dtype": "float16", "rope_scaling": {"rope_type": "brand_new"}}
    whole = {"model_type": "brand_new_vl", "text_config": sizes} if nested else sizes
    (model / "config.json").write_text(json.dumps(whole))
    job = Job(model, tmp_path)
    assert job.plan([chat("x")]).num_conversations == 1
    settings = DumpSettings.of(job.root)
    assert (settings.layers, settings.hidden_size, settings.dtype) == ((2, 4, 5), 16, "fp16")
