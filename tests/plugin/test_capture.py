"""The plugin on real vLLM, against Transformers. `make test-gpu` runs this file too."""

import asyncio
import json
import os
import socket
import urllib.request
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch

import hsdump
from hsdump.engines.vllm.channel import KEY_ARG, POSITION_ARG, Channel, Meta, new_key
from hsdump.engines.vllm.engine import VllmRank
from hsdump.store.states.conversation import Conversation
from hsdump.store.writer.order import Order
from support.data import (
    assert_matches_transformers,
    dump_rows,
    random_tokens,
    token_row,
    token_rows,
    verify_strictly,
)
from support.models import edited_model, tiny_model
from support.servers import SMALL_GPU_CACHE, serve
from support.watching import wait_until

pytestmark = pytest.mark.vllm
LAYERS = "0,2,5"
HUGE_TOKEN = 505  # its embedding is beyond fp16


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Small steps, several prefills at once and a cache that cannot hold them all."""

    def plant(weights):
        weights["model.embed_tokens.weight"][HUGE_TOKEN, 0] = 100_000

    # Rows of 4,096 bytes, so that O_DIRECT is used.
    source = tiny_model("qwen3", hidden_size=512, initializer_range=0.02)
    model = edited_model(source, tmp_path_factory.mktemp("capture") / "model", plant)
    flags = f"""--layers {LAYERS} --host-buffer 2MiB --skip-tokenizer-init --max-model-len 1024
        --max-num-batched-tokens 256 --long-prefill-token-threshold 96 --max-num-seqs 16
        --block-size 32 --num-gpu-blocks-override 40""".split()
    if torch.cuda.is_available():
        flags += SMALL_GPU_CACHE
    with serve(model, *flags) as running:
        yield running


def dump_and_check(server, folder, rows, **options):
    result = dump_rows(folder, rows, layers=LAYERS, **server.options | options)
    assert result.complete
    assert_matches_transformers(folder / "dump", rows)
    return result


def test_mixed_lengths_in_chunks_with_preemption(server, tmp_path):
    before = server.metric("vllm:num_preemptions_total")
    rows = token_rows(6, lengths=(600, 1000)) + token_rows(20, seed=1, lengths=(11, 200))
    dump_and_check(server, tmp_path, rows, shard_size="12MiB")
    assert server.metric("vllm:num_preemptions_total") > before
    runner = json.loads((tmp_path / "dump" / "engine.json").read_text())["engine"]
    print(runner)
    if forced := os.getenv("VLLM_USE_V2_MODEL_RUNNER"):
        assert runner.endswith(f"runner {int(forced) + 1}")


def test_shared_prefixes_are_computed_and_stored_once(server, tmp_path):
    prefix = random_tokens(300)
    rows = token_rows(8, prefix=prefix)
    rows += [token_row("prefix", prefix), token_row("twin", rows[0]["input_ids"])]
    result = dump_and_check(server, tmp_path, rows, max_inflight=1)
    assert result.computed_tokens < 0.4 * result.tokens
    assert result.bytes < 0.3 * result.tokens * 4096


def test_short_conversations_share_requests(server, tmp_path):
    rows = token_rows(40, lengths=(11, 14))
    rows.append(token_row("twin", rows[0]["input_ids"]))
    before = server.metric("http_requests_total")
    dump_and_check(server, tmp_path, rows)
    assert 0 < server.metric("http_requests_total") - before < 30


def test_evicted_prefixes_cost_no_row(server, tmp_path):
    """Somebody else's long prompts fill the cache between two that share a prefix."""
    prefix, (first, second) = random_tokens(512), (random_tokens(40, seed) for seed in (1, 2))
    rows = [token_row("first", prefix + first), token_row("second", prefix + second)]
    complete_prompts = VllmRank._complete

    async def then_evict(engine, prompts, *rest):
        await complete_prompts(engine, prompts, *rest)
        for seed in (3, 4):
            await asyncio.to_thread(
                complete, server, random_tokens(1000, seed), None, cache_salt=new_key()
            )

    kept = dump_and_check(server, tmp_path / "kept", rows, max_inflight=1)
    with mock.patch.object(VllmRank, "_complete", then_evict):
        evicted = dump_and_check(server, tmp_path / "evicted", rows, max_inflight=1)
    assert (kept.computed_tokens, evicted.computed_tokens) == (512 + 80, 2 * 512 + 80)
    assert kept.bytes == evicted.bytes


def test_more_prefixes_at_once_than_the_cache_holds(server, tmp_path):
    rows = [
        row
        for seed in (1, 2, 3)
        for row in token_rows(4, seed, lengths=(100, 400), prefix=random_tokens(500, seed))
    ]
    dump_and_check(server, tmp_path, rows)


@pytest.mark.parametrize("format", ["shards", "modelopt"])
def test_a_prompt_sent_twice_is_whole_twice(server, tmp_path, format):
    rows = [token_row(name, random_tokens(334)) for name in ("first", "again")]
    dump_and_check(server, tmp_path / "one", rows, format=format)
    dump_and_check(server, tmp_path / "two", rows, format=format)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "fp8"},
        {"dtype": "int4"},
        {"dtype": "fp16"},
        {"dtype": "fp32"},
        {"format": "speculators"},
        {"format": "specforge"},
        {"no_final_state": True},
    ],
    ids=str,
)
def test_one_server_writes_every_layout(server, tmp_path, options):
    dump_and_check(server, tmp_path, token_rows(6, lengths=(11, 300)), **options)


def test_fp16_overflow_fails_that_row_alone(server, tmp_path):
    rows = token_rows(3)
    huge = token_row("huge", [*random_tokens(20), HUGE_TOKEN])
    result = dump_rows(tmp_path, [huge, *rows], layers=LAYERS, dtype="fp16", **server.options)
    assert (result.complete, result.status.failed) == (False, 1)
    (record,) = (tmp_path / "dump" / "failures").iterdir()
    assert "too large for fp16" in record.read_text()
    assert [item["conversation_id"] for item in hsdump.open(tmp_path / "dump")] == [
        "c0",
        "c1",
        "c2",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "2,3"}, r"captures layers \[0, 2, 5\]"),
        ({"channel_dir": None}, "plugin does not answer"),
        ({"model": "other"}, "check --model"),
    ],
)
def test_a_server_that_does_not_fit_is_refused(server, tmp_path, options, message):
    if "model" in options:
        options = {"model": tiny_model("qwen3", seed=1, hidden_size=512)}
    if "channel_dir" in options:
        options = {"channel_dir": tmp_path / "elsewhere"}
    with pytest.raises(hsdump.UsageError, match=message):
        dump_rows(tmp_path, token_rows(2), **{"layers": LAYERS} | server.options | options)


def body(server, ids, key, slot=0, **more):
    keyed = {"vllm_xargs": {KEY_ARG: key, POSITION_ARG: slot}} if key else {}
    return json.dumps(
        {"model": server.model, "prompt": ids, "max_tokens": 1} | keyed | more
    ).encode()


def complete(server, *args, **more):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        server.url + "/completions", body(server, *args, **more), headers
    )
    with urllib.request.urlopen(request, timeout=120) as reply:
        return json.load(reply)


def post_order(server, key, root, ids):
    channel = Channel(server.channel_dir / "default")
    conversation = Conversation(0, "c", np.array(ids, np.int32), np.ones(len(ids), np.uint8))
    shape = {"layers": (2,), "final_state": True, "dtype": "bf16", "hidden_size": 512}
    order = Order(
        root=root, files=["c.pt"], format="modelopt", conversations=[conversation], **shape
    )
    channel.post(key, Meta(order=order))
    return channel


def answer(channel, key):
    wait_until(lambda: key in channel.answered(), every=0.01, seconds=120)
    return channel.read_answer(key)


def test_a_bad_meta_file_or_key_fails_only_its_request(server, tmp_path):
    ids, root = random_tokens(40), tmp_path / "out"
    channel = post_order(server, "good", root, ids)
    channel.meta_path("malformed").write_text('{"order": 7}')
    (tmp_path / "outside.meta").write_bytes(channel.meta_path("good").read_bytes())
    channel.meta_path("link").symlink_to(tmp_path / "outside.meta")
    for key in ("tokens", "slot"):
        post_order(server, key, root, ids)
    expected = {
        "malformed": "malformed",
        "link": "cannot read",
        "tokens": "differ",
        "slot": "position",
    }
    if os.geteuid() == 0:  # only root can give a file away
        post_order(server, "foreign", root, ids)
        os.chown(channel.meta_path("foreign"), 12345, 12345)
        expected["foreign"] = "another user"

    for key, message in expected.items():
        complete(server, ids[::-1] if key == "tokens" else ids, key, slot=int(key == "slot"))
        assert message in answer(channel, key).error.detail
    outside = str(tmp_path / "outside")
    for key in ("missing", outside, os.path.relpath(outside, channel.folder), 7):
        complete(server, ids, key)
    assert (
        complete(server, ids, None, max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"]
        == 3
    )
    assert [path.name for path in tmp_path.iterdir()] == ["outside.meta"]

    complete(server, ids, "good", cache_salt="good")
    assert answer(channel, "good").error is None
    assert torch.load(root / "c.pt", weights_only=True)["input_ids"].tolist() == ids


def test_cached_tokens_never_make_a_file(server, tmp_path):
    ids = random_tokens(200, seed=5)
    complete(server, ids, None)
    channel = post_order(server, "unsalted", tmp_path, ids)
    complete(server, ids, "unsalted")
    assert answer(channel, "unsalted").error.reason == "missing_rows"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("then", ["resend", "withdraw"])
def test_an_aborted_request(server, tmp_path, then):
    """The connection drops as soon as the first rows are on the disk."""
    for number in range(20):  # a fast engine can finish before the abort reaches it
        ids, key, root = random_tokens(1000, number), f"{then}{number}", tmp_path / str(number)
        channel = post_order(server, key, root, ids)
        data, address = body(server, ids, key, cache_salt=key), urlsplit(server.url)
        with socket.create_connection((address.hostname, address.port)) as connection:
            head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
            connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
            wait_until((root / ".partial").exists, every=0.0005)
        complete(server, random_tokens(1000), None, cache_salt=key + "other")
        if key not in channel.answered():
            break
    else:
        pytest.fail("no request was aborted")
    if then == "withdraw":
        channel.withdraw(key)
        # After two minutes the files would go as abandoned, withdrawn or not.
        wait_until(lambda: not any((root / ".partial").iterdir()), seconds=60)
        assert not (root / "c.pt").exists()
        return
    complete(server, ids, key, cache_salt=key)
    assert answer(channel, key).error is None
    result = verify_strictly(root, format="modelopt", model=server.model, layers="2")
    assert (result.faults, result.num_compared) == ([], 1)
