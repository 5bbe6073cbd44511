"""A feed on the embedded engine or on a dump, and `hsdump.open` over it."""

import json
import pickle
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import hsdump
from hsdump.common.errors import EngineDownError
from support.commands import call
from support.data import random_tokens, token_rows, write_jsonl
from support.feeds import feed_in_thread
from support.masks import save_byte_tokenizer
from support.models import tiny_model
from support.servers import free_port
from support.trainer_dumps import (
    POISON,
    dump_rows,
    export_dump,
    hsdump_cli,
    poisoned,
    poisoned_model,
)
from support.watching import file_stats, wait_until

ROWS = token_rows(6) + token_rows(6, seed=1, prefix=random_tokens(40, seed=9))
STATES = "aux_hidden_states", "hidden_states", "pre_norm_states"


def live(**settings):
    model = tiny_model(dtype="float32")
    return feed_in_thread(**{"model": model, "engine": "transformers"} | settings)


def plan_rows(root, rows, *flags, model=None):
    files = "--input-file", write_jsonl(root.with_suffix(".jsonl"), rows), "--output-dir", root
    assert hsdump_cli("plan", "--model", model or tiny_model(dtype="float32"), *files, *flags) == 0
    return root


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return dump_rows(tmp_path_factory.mktemp("feed") / "dump", ROWS)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return plan_rows(tmp_path_factory.mktemp("feed") / "plan", ROWS)


@pytest.fixture(scope="module")
def feed():
    with live(max_seq_len=200) as feed:
        yield feed


def assert_same(items, wanted, tolerance=1e-4):
    for item, true in zip(items, wanted, strict=True):
        assert item.keys() == true.keys() and item["conversation_id"] == true["conversation_id"]
        for key in "input_ids", "loss_mask":
            assert torch.equal(item[key], true[key])
        for key in item.keys() & set(STATES):
            assert item[key].dtype == true[key].dtype
            assert (
                (item[key] - true[key]).norm(dim=-1) <= tolerance * true[key].norm(dim=-1)
            ).all()


def test_a_plan_and_a_feed_give_what_the_dump_would_hold(dump, plan, feed):
    dataset = hsdump.open(plan, feed=feed.url, pre_norm=True)
    assert len(hsdump.open(plan)) == 0 and dataset.ids == [row["id"] for row in ROWS]
    assert_same(dataset, hsdump.open(dump, pre_norm=True))
    assert dataset[0]["source"].endswith("plan.jsonl")


def test_only_what_is_not_dumped_is_asked_for(dump, feed, tmp_path):
    half = plan_rows(tmp_path / "half", ROWS)
    assert hsdump_cli("run", "--output-dir", half, "--engine", "transformers", "--limit", 5) == 0
    before = feed.metric("conversations_total")
    assert_same(hsdump.open(half, feed=f"{feed.url}/v1"), hsdump.open(dump))
    wait_until(lambda: feed.metric("conversations_total") - before == len(ROWS) - 5, seconds=10)


def test_a_loader_keeps_its_order_with_workers(dump, plan, feed):
    dataset = pickle.loads(pickle.dumps(hsdump.open(plan, feed=feed.url)))
    batches = [[7, 0, 3], [11, 7], [2, 10, 5, 1]]
    loader = DataLoader(dataset, batch_sampler=batches, collate_fn=list, num_workers=2)
    true = hsdump.open(dump)
    assert_same([i for batch in loader for i in batch], [true[n] for b in batches for n in b])


@pytest.mark.parametrize(
    ("dtype", "tolerance", "row_bytes"), [("fp8", 0.06, 4 * 132), ("int4", 0.16, 3 * 68 + 100)]
)
def test_states_travel_in_any_codec(dump, plan, dtype, tolerance, row_bytes):
    with live(dtype=dtype) as feed:
        assert_same(hsdump.open(plan, feed=feed.url), hsdump.open(dump), tolerance=tolerance)
        assert len(feed.ask("/v1/states", [40] * 10)[1]) == 10 * row_bytes


@pytest.mark.parametrize("format", ["shards", "speculators", "modelopt"])
def test_a_dump_is_served_bit_for_bit(dump, plan, tmp_path, format):
    dtype = ["--dtype", "fp8"] if format == "shards" else []
    served = export_dump(dump, tmp_path / "served", format, *dtype)
    own = plan_rows(tmp_path / "own", ROWS, *dtype)
    with feed_in_thread(dump=served) as feed:
        assert_same(hsdump.open(own, feed=feed.url), hsdump.open(served), tolerance=0)
        status, text = feed.ask("/v1/states", [40] * 12)
        assert (status, text) == (422, b"absent: the dump has no states of these tokens")


@pytest.mark.parametrize(
    ("flags", "seed", "differs"),
    [
        ([], 1, "revision or weights"),
        (["--layers", "2,4"], 0, "the layers: 2,4 in the first, 2,4,5 in"),
        (["--layers", "dflash"], 0, "the layers"),
        (["--no-final-state"], 0, "the final state"),
    ],
)
def test_a_feed_of_other_states_is_refused(feed, tmp_path, flags, seed, differs):
    model = tiny_model(seed=seed, dtype="float32") if seed else None
    with pytest.raises(hsdump.UsageError, match=differs):
        hsdump.open(plan_rows(tmp_path / "other", ROWS, *flags, model=model), feed=feed.url)


def test_a_feed_with_another_tokenizer_is_refused(tmp_path):
    from transformers import AutoTokenizer

    save_byte_tokenizer(model := shutil.copytree(tiny_model(dtype="float32"), tmp_path / "model"))
    plan = plan_rows(tmp_path / "plan", ROWS, model=model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other := shutil.copytree(model, tmp_path / "other"))
    with live(model=other) as feed, pytest.raises(hsdump.UsageError, match="the tokenizer"):
        hsdump.open(plan, feed=feed.url)


def test_a_restart_is_waited_out_and_checked(dump, plan):
    with live() as feed:
        dataset = hsdump.open(plan, feed=feed.url)
        impatient = hsdump.open(plan, feed=feed.url, feed_timeout=0.1)
    with pytest.raises(EngineDownError, match=r"'c0'.* gave no states for 0.1 s"):
        impatient[0]
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, dataset)
        with live(port=feed.port, dtype="bf16"):
            assert_same(reading.result(), hsdump.open(dump), tolerance=0.01)
    other = tiny_model(seed=1, dtype="float32")
    with live(port=feed.port, model=other), pytest.raises(hsdump.UsageError, match="weights"):
        dataset[0]


def test_a_bad_conversation_costs_only_itself(tmp_path):
    model, shared = poisoned_model(tmp_path / "model"), ROWS[6:]
    plan = plan_rows(tmp_path / "plan", [poisoned(shared[0]), *shared[1:]], model=model)
    with live(model=model) as feed, ThreadPoolExecutor(6) as pool:
        dataset = hsdump.open(plan, feed=feed.url)
        bad, *others = [pool.submit(dataset.__getitem__, at) for at in range(6)]
        assert all(other.result()["hidden_states"].isfinite().all() for other in others)
        with pytest.raises(hsdump.HsdumpError, match=r"'s1-c0'.*422: not_finite"):
            bad.result()
        assert feed.ask("/v1/states", [POISON])[0] == 422 and feed.ask("/health")[0] == 200


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/v1/states", [40] * 201, 413),
        ("/v1/states", [40, 512], 400),
        ("/v1/states", [-1], 400),
        ("/v1/states", b"", 400),
        ("/v1/states", b"12345", 400),
        ("/v1/completions", {"prompt": [40] * 201}, 413),
        ("/v1/completions", {"prompt": "text"}, 400),
        ("/v1/completions", {"prompt": [2**70]}, 400),
        ("/v1/completions", {"prompt": [[40]]}, 400),
        ("/v1/completions", b"[" * 5000, 400),
    ],
)
def test_a_bad_request_is_refused(feed, route, body, status):
    assert feed.ask(route, body)[0] == status
    assert feed.ask("/v1/states", [40])[0] == 200


def test_an_oversized_request_is_refused_before_it_is_sent(feed):
    with socket.create_connection(("127.0.0.1", feed.port), timeout=5) as caller:
        caller.sendall(b"POST /v1/states HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999999\r\n\r\n")
        assert caller.recv(12) == b"HTTP/1.1 413"


def test_a_key_is_asked_for_and_never_shown(plan, monkeypatch, capsys):
    with live(api_key="SECRET") as feed:
        assert feed.ask("/v1/states", [40], Authorization="Bearer wrong")[0] == 401
        assert feed.ask("/v1/models")[0] == 401 and feed.ask("/metrics")[0] == 200
        with pytest.raises(hsdump.UsageError, match="HSDUMP_FEED_KEY"):
            hsdump.open(plan, feed=feed.url)
        monkeypatch.setenv("HSDUMP_FEED_KEY", "SECRET")
        dataset = hsdump.open(plan, feed=feed.url)
        assert len(dataset[0]["hidden_states"]) == len(ROWS[0]["input_ids"])
    assert b"SECRET" not in pickle.dumps(dataset) and "SECRET" not in str(capsys.readouterr())


def test_callers_wait_while_a_dead_trainers_files_fill_the_memory(dump, monkeypatch, tmp_path):
    body = {"prompt": ROWS[6]["input_ids"], "max_tokens": 1}
    size = 2048 * len(body["prompt"])
    with feed_in_thread(dump=dump, memory=int(3.9 * size), memory_dir=tmp_path) as feed:
        replies = [json.loads(feed.ask("/v1/completions", body)[1]) for _ in range(2)]
        paths = [Path(reply["kv_transfer_params"]["hidden_states_path"]) for reply in replies]
        item = hsdump.open(dump, pre_norm=True)[6]
        wanted = torch.cat([item["aux_hidden_states"], item["pre_norm_states"][:, None]], 1)
        assert torch.equal(load_file(paths[0])["hidden_states"], wanted)
        (third := threading.Thread(target=feed.ask, args=["/v1/completions", body])).start()
        wait_until(lambda: feed.metric("waiting") == 1, seconds=10)
        held = sum(stat.st_size for stat in file_stats(tmp_path).values())
        assert 2 * size < held <= feed.metric("memory_bytes") <= 3.9 * size
        monkeypatch.setattr("hsdump.jobs.feed.online_files.ABANDONED_SECONDS", 0)
        third.join()
        wait_until(
            lambda: (feed.metric("swept_files_total"), feed.metric("memory_bytes")) == (3, 0),
            seconds=10,
        )
        assert not any(path.exists() for path in paths)
        assert feed.ask("/v1/states", [40] * 4 * len(body["prompt"]))[0] == 413
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "either --model"),
        ("{dump} --model m", "either --model"),
        ("{dump} --engine vllm", "drop --engine"),
        ("{dump} --layers 3", "has no layer 3"),
        ("{plan}", "holds no states"),
        ("{dump} --memory 1PB", "--shm-size"),
        ("{dump} --port {port}", "cannot listen on 127.0.0.1"),
    ],
)
def test_a_feed_that_cannot_work_does_not_start(dump, plan, feed, capsys, words, message):
    words = words.format(dump=dump, plan=plan, port=feed.port).split()
    outcome = call(capsys, "feed", "--port", free_port(), *words)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize("url", ["localhost:1", "http://me:SECRET@localhost", "http://localhost:x"])
def test_a_malformed_address_is_refused(plan, url):
    with pytest.raises(hsdump.UsageError, match="must be like") as caught:
        hsdump.open(plan, feed=url)
    assert "SECRET" not in str(caught.value)


def test_an_address_with_no_feed_is_given_up(plan):
    with pytest.raises(EngineDownError, match="check its address"):
        hsdump.open(plan, feed=f"http://127.0.0.1:{free_port()}", feed_timeout=0.1)
