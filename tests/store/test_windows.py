"""Dumps that store only windows: every command that makes or takes one."""

import json
import shutil

import numpy as np
import pytest

import hsdump
from hsdump.cli.main import main
from hsdump.store.dump.plan import Plan
from hsdump.store.formats.shards import Shard
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.rows import shard_rows
from hsdump.store.states.windows import kept_positions, positions_of
from support.data import random_tokens, write_jsonl
from support.dumps import dump_rows, edit_tensors, first_file
from support.feeds import feed_in_thread
from support.models import SMOL, tiny_model
from support.windows import assert_has_windows_of, gappy_rows, masked_row

ROWS, WINDOW = gappy_rows(), 4


def dump(root, rows=ROWS, **flags):
    assert dump_rows(root, rows, **{"shard_size": 200_000} | flags).complete
    return root


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return dump(tmp_path_factory.mktemp("windows") / "whole")


@pytest.fixture(scope="module")
def windowed(whole):
    return dump(whole.with_name("windowed"), window=WINDOW)


def call(*words):
    return main(list(map(str, words)))


def export(source, root, **flags):
    config = hsdump.ExportConfig(**{"dump": source, "output_dir": root, "format": "shards"} | flags)
    assert hsdump.export(config).complete
    return root


def test_a_shard_has_one_row_for_each_kept_prefix_and_any_sharer_writes_it():
    random = np.random.default_rng(0)
    for _ in range(100):
        texts = sorted([0] * 30 + random.integers(2, size=n).tolist() for n in range(1, 30, 5))
        conversations = [
            Conversation(0, "", np.array(ids, np.int32), random.random(len(ids)) < 0.05)
            for ids in texts
        ]
        rows, row_of = shard_rows(conversations, True, 1), {}
        for ids, conversation, ranges in zip(texts, conversations, rows.kept, strict=True):
            kept = kept_positions(conversation.loss_mask, 1)
            for at, row in zip(kept, positions_of(ranges), strict=True):
                assert row_of.setdefault(tuple(ids[: at + 1]), row) == row
        assert sorted(row_of.values()) == list(range(rows.num_rows))
        for ids, ranges in zip(texts, rows.written, strict=True):
            wanted = [row_of.get(tuple(ids[: at + 1]), -1) for at in range(len(ids))]
            assert positions_of(ranges).clip(-1).tolist() == wanted


@pytest.mark.parametrize(
    "flags", [{}, {"dtype": "fp8"}, {"dtype": "int4"}, {"no_shared_prefixes": True}]
)
def test_a_run_stores_the_windows_and_no_other_row(flags, tmp_path):
    root = dump(tmp_path / "windowed", window=WINDOW, **flags)
    assert_has_windows_of(root, dump(tmp_path / "whole", **flags), WINDOW)
    num_rows = sum(Shard(path).states.num_rows for path in root.glob("shards/*"))
    assert num_rows == hsdump.status(root).stored_rows <= hsdump.open(root).lengths.sum()
    assert hsdump.verify(root, reference=True).faults == []


def test_the_folder_alone_resumes_with_its_window_and_another_is_refused(whole, tmp_path):
    root = dump(tmp_path / "dump", ROWS[:2], window=WINDOW)
    write_jsonl(tmp_path / "dump.jsonl", ROWS)
    assert hsdump.run(hsdump.RunConfig(output_dir=root)).complete
    assert_has_windows_of(root, whole, WINDOW, tolerance=0.01)
    for window in None, WINDOW + 1:
        with pytest.raises(hsdump.UsageError, match="--window: 4 in the dump"):
            dump(root, window=window)


def test_a_token_outside_the_windows_cannot_be_read(windowed, whole):
    dataset = hsdump.open(windowed)
    part = dataset.read(2, [21, 55, 56])["hidden_states"]
    assert part.equal(hsdump.open(whole)[2]["hidden_states"][[21, 55, 56]])
    with pytest.raises(hsdump.UsageError, match="has no states of token 22"):
        dataset.read(2, [21, 22])


def test_verify_names_the_token_of_a_wrong_row(windowed, tmp_path):
    root = shutil.copytree(windowed, tmp_path / "dump")
    shard = Shard(first_file(root))
    row = shard.ranges(0)[-1][0] + shard.ranges(0)[-1][1] - 1
    edit_tensors(shard.path, lambda tensors: tensors["states"][row].zero_())
    assert "token 99 of 'end'" in hsdump.verify(root).faults[0]


def test_a_dump_json_with_another_window_is_noticed(windowed, tmp_path):
    path = shutil.copytree(windowed, tmp_path / "dump") / "dump.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"window": 9}))
    assert hsdump.verify(path.parent).faults
    with pytest.raises(hsdump.HsdumpError, match="has the window 4"):
        hsdump.open(path.parent)[0]


def test_export_cuts_windows_narrows_them_and_never_widens_them(whole, windowed, tmp_path):
    cut = export(whole, tmp_path / "cut", window=WINDOW)
    assert_has_windows_of(cut, whole, WINDOW)
    assert_has_windows_of(export(windowed, tmp_path / "same"), whole, WINDOW)
    assert_has_windows_of(export(cut, tmp_path / "narrow", window=1), whole, 1)
    assert hsdump.verify(tmp_path / "narrow", reference=True).faults == []
    assert hsdump.status(cut).stored_rows == hsdump.status(windowed).stored_rows
    with pytest.raises(hsdump.UsageError, match="holds only windows of 4"):
        export(windowed, tmp_path / "wide", window=5)


def test_no_trainers_format_takes_windows(windowed, tmp_path):
    with pytest.raises(hsdump.UsageError, match="train with `hsdump train`"):
        export(windowed, tmp_path / "export", format="speculators")
    with pytest.raises(hsdump.UsageError, match="train with `hsdump train`"):
        dump(tmp_path / "dump", format="modelopt", window=WINDOW)


def test_a_view_may_mix_windows_and_its_export_has_the_smallest(windowed, tmp_path):
    other = dump(tmp_path / "other", [masked_row("other", random_tokens(50, 5), (45, 50))])
    assert call("select", other, windowed, "--output-dir", tmp_path / "view") == 0
    lengths = hsdump.open(windowed).lengths.tolist()
    assert [len(item["position_ids"]) for item in hsdump.open(tmp_path / "view")] == [50, *lengths]
    exported = hsdump.open(export(tmp_path / "view", tmp_path / "export"))
    assert [len(item["position_ids"]) for item in exported] == [17, *lengths]


def planned(root, rows, *flags):
    rows_file = write_jsonl(root.with_suffix(".jsonl"), rows)
    assert call("plan", "--input-file", rows_file, "--output-dir", root, *flags) == 0
    return root


@pytest.mark.parametrize("backend", ["model", "whole", "windowed"])
def test_a_feed_sends_only_the_windows(backend, whole, windowed, tmp_path):
    plan = planned(tmp_path / "plan", ROWS, "--model", tiny_model(), "--window", WINDOW)
    live = {"model": tiny_model(), "engine": "transformers"}
    settings = live if backend == "model" else {"dump": whole.with_name(backend)}
    with feed_in_thread(**settings) as feed:
        assert_has_windows_of(plan, whole, WINDOW, 0.01 * (backend == "model"), feed.url)
        assert feed.metric("tokens_total") <= hsdump.open(windowed).lengths.sum()
        for runs in [5, 0], [-1, 2], [95, 6], [10, 5, 12, 1]:
            header = {"X-Num-Runs": str(len(runs) // 2)}
            assert feed.ask("/v1/states", runs + ROWS[0]["input_ids"], **header)[0] == 400


def test_a_feed_of_windows_refuses_callers_that_need_more(whole, windowed):
    with feed_in_thread(dump=windowed) as feed:
        with pytest.raises(hsdump.UsageError, match="has only windows of 4"):
            hsdump.open(whole, feed=feed.url)
        status, text = feed.ask("/v1/states", ROWS[0]["input_ids"])
        assert status == 422 and b"has only windows" in text


def test_plan_says_what_a_window_would_save(tmp_path, capsys):
    model = tiny_model(max_position_embeddings=16384)
    rows = [masked_row(f"d{n}", random_tokens(10_000, n), (9556, 10_000)) for n in range(3)]
    planned(tmp_path / "dump", rows, "--model", model, "--max-seq-len", 10_000)
    assert "--window 2048 would save 75%" in capsys.readouterr().out
    planned(tmp_path / "dump", rows, "--model", model, "--max-seq-len", 10_000, "--window", 2048)
    assert "Windows of 2,048 and shared prefixes save 75.0%" in capsys.readouterr().out
    assert Plan(tmp_path / "dump").num_kept().tolist() == [2500] * 3


@pytest.mark.vllm
def test_on_vllm_with_shared_prefixes_chunks_and_a_resume(smol_server, tmp_path):
    """The prefix is longer than a step, and is computed once: by whichever request comes first."""
    rows, flags = gappy_rows(scale=5), smol_server.options | {"engine": "vllm", "max_inflight": 1}
    rows += [masked_row(f"r{n}", random_tokens(300, n + 20), (280, 300)) for n in range(2)]
    flags["shard_size"] = "5MiB"
    whole = dump(tmp_path / "whole", rows, **flags)
    root, flags = tmp_path / "windowed", flags | {"window": 32}
    first = dump_rows(root, rows, num_shards=2, shard_id_step=2, **flags)
    second = dump_rows(root, rows, **flags)
    assert first.conversations and second.conversations and second.complete
    assert first.computed_tokens + second.computed_tokens < 0.8 * (first.tokens + second.tokens)
    assert_has_windows_of(root, whole, 32)


@pytest.mark.slow
def test_the_teacher_check_takes_windows(smol_files, tmp_path):
    question = "Please think of the days, the months and the seasons. " * 8 + "Name them."
    answer = (
        "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and "
        "Sunday. The months are January, February, March, April, May, June, July and August."
    )
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    root = dump(tmp_path / "dump", [{"messages": turns}], model=SMOL, window=1)
    result = hsdump.verify(root, teacher=True)
    assert hsdump.open(root)[0]["position_ids"][0] > 90
    assert result.faults == [] and result.teacher_accuracy > 0.6
