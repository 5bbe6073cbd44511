"""A feed outlasts crowds of callers and stalled ones, and its /health says how it is."""

import asyncio
import contextlib
import resource
import select
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hsdump
from hsdump.common.tasks import raise_open_file_limit
from hsdump.dataset.feed_protocol import IMAGE_REQUEST_TYPE
from hsdump.jobs.feed.backends import DumpBackend
from support.data import random_tokens, token_row, token_rows
from support.faulty_server import FaultyServer
from support.feeds import Feed, feed_in_thread, start_feed
from support.models import tiny_model
from support.servers import free_port, serve_app
from support.trainer_dumps import dump_rows, export_dump
from support.watching import wait_until

ROWS = [*token_rows(4), token_row("long", random_tokens(2000))]
SHORT, LONG = ROWS[0]["input_ids"], ROWS[-1]["input_ids"]
ROW_BYTES = 4 * 128 * 4


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return dump_rows(tmp_path_factory.mktemp("callers") / "dump", ROWS)


def head(length, kind="application/octet-stream", route="/v1/states"):
    lines = f"POST {route} HTTP/1.1", "Host: feed", f"Content-Type: {kind}"
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


def whole_request(tokens):
    return head(4 * len(tokens)) + np.array(tokens, "<i4").tobytes()


@pytest.fixture
def connect():
    """Opens a connection that sends these bytes, and stays open until the test ends."""
    with contextlib.ExitStack() as stack:

        def connect(feed, data):
            caller = stack.enter_context(socket.socket())
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            caller.settimeout(60)
            caller.connect(("127.0.0.1", feed.port))
            caller.sendall(data)
            return caller

        yield connect


def status_of(caller):
    return int(caller.recv(12)[-3:])


@pytest.mark.slow
def test_thousands_of_callers_at_once_under_a_limit_of_1024_files(dump, connect, tmp_path):
    raise_open_file_limit()
    feed, log = Feed(free_port()), tmp_path / "log"
    with log.open("w") as sink:
        process = start_feed(feed.port, dump, "--memory", "16MiB", stderr=sink)
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    try:
        feed.wait(lambda: process.poll() is None)
        silent = [connect(feed, b"") for _ in range(400)]
        assert feed.ask("/health")[0] == 200 and status_of(silent[0]) == 408
        stalled = [connect(feed, head(8)) for _ in range(1200)]
        wait_until(
            lambda: feed.ask("/health") == (503, b"too many callers are waiting"), seconds=20
        )
        for caller in [*silent, *stalled]:
            caller.close()

        wait_until(lambda: feed.ask("/health")[0] == 200, seconds=20)
        crowd = [connect(feed, whole_request(SHORT)) for _ in range(2000)]
        statuses = Counter(map(status_of, crowd))
        assert statuses[200] > 100 and statuses.keys() <= {200, 408, 503}
        assert feed.ask("/v1/states", SHORT)[0] == 200
        assert "rror" not in log.read_text()
    finally:
        process.kill()
        process.wait()


def test_a_request_that_stalls_or_trickles_gets_a_408(dump, connect):
    starts = b"", head(8)[:30], head(8) + b"1234", head(9, route="/v1/completions") + b"{"
    with feed_in_thread(dump=dump, caller_timeout=0.3) as feed:
        stalled, trickling = [connect(feed, start) for start in starts], connect(feed, head(4000))
        while not select.select([trickling], [], [], 0.05)[0]:
            trickling.sendall(b"1")
        assert [status_of(caller) for caller in [*stalled, trickling]] == [408] * 5
        assert feed.ask("/v1/states", SHORT)[0] == 200


def test_stalled_uploads_give_the_memory_for_images_back(dump, connect):
    with feed_in_thread(dump=dump, caller_timeout=0.4) as feed:
        stalled = [connect(feed, head(60 << 20, IMAGE_REQUEST_TYPE) + b" ") for _ in range(40)]
        assert {status_of(caller) for caller in stalled} == {408, 503}
        assert feed.ask("/v1/states", b"{}", **{"Content-Type": IMAGE_REQUEST_TYPE})[0] == 400


def test_a_reader_that_stalls_gives_its_rows_back(dump, connect):
    size = len(LONG) * ROW_BYTES
    with feed_in_thread(dump=dump, caller_timeout=1, memory=int(1.5 * size)) as feed:
        stalled = connect(feed, whole_request(LONG))
        assert status_of(stalled) == 200
        assert len(feed.ask("/v1/states", LONG)[1]) == size
        assert sum(map(len, iter(lambda: stalled.recv(1 << 20), b""))) < size


@pytest.mark.slow
def test_health_follows_a_server_that_dies_with_nothing_to_do(tmp_path):
    server = FaultyServer(tiny_model(), tmp_path / "default")
    settings = {"model": tiny_model(), "channel_dir": tmp_path, "max_seq_len": 200}
    with serve_app(server.app()) as url, feed_in_thread(base_url=url, **settings) as feed:
        server.down = True
        assert feed.ask("/health") == (503, b"its engines are restarting")
        wait_until(lambda: feed.metric("memory_bytes"), seconds=30)  # the feed's own request
        server.boot()
        server.down = False
        wait_until(lambda: feed.metric("computed_tokens_total"), seconds=30)
        assert feed.ask("/health")[0] == 200 and feed.ask("/v1/states", SHORT)[0] == 200


@pytest.mark.slow
def test_speculators_online_client_loses_no_sample_while_the_feed_starts(dump, tmp_path):
    from speculators.train.data import ArrowDataset

    export = export_dump(dump, tmp_path / "export", "speculators")
    for path in export.glob("hidden_states/*"):
        path.unlink()
    may_start = threading.Event()

    class SlowToStart(DumpBackend):
        async def engines(self, stack):
            (engine,) = await super().engines(stack)
            start = engine.start

            async def start_late():
                await asyncio.to_thread(may_start.wait, 60)
                return await start()

            engine.start = start_late
            return [engine]

    settings = {"dump": dump, "caller_timeout": 0.2, "served_model_name": "./its/name"}
    with feed_in_thread(SlowToStart, waits=False, **settings) as feed, ThreadPoolExecutor() as pool:
        # One try for each sample, which ends after a second of silence.
        impatient = {"request_timeout": 1, "max_retries": 0, "generation_validation_retries": 0}
        theirs = ArrowDataset(
            4096, export, vllm_endpoint=f"{feed.url}/v1", model="./its/name", **impatient
        )
        samples = [pool.submit(theirs._get_raw_data, index) for index in range(len(ROWS))]
        threading.Timer(3, may_start.set).start()
        assert feed.ask("/health") == (503, b"its engines are starting")
        wanted = {tuple(item["input_ids"].tolist()): item for item in hsdump.open(dump)}
        for sample in (future.result() for future in samples):
            item = wanted.pop(tuple(sample["input_ids"].tolist()))
            assert torch.equal(sample["hidden_states"], item["aux_hidden_states"].flatten(1))
        assert not wanted
