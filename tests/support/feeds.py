"""Starting a feed, and talking to it."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from support.servers import START_SECONDS, free_port


@dataclass
class Feed:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def ask(self, route, body=None, **headers):
        """The reply's status and bytes. A list is sent as token ids, and a dict as JSON."""
        if isinstance(body, list | dict):
            body = np.array(body, "<i4").tobytes() if isinstance(body, list) else json.dumps(body)
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", route, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def metric(self, name):
        lines = self.ask("/metrics")[1].decode().splitlines()
        (value,) = (line.split()[1] for line in lines if line.startswith(f"hsdump_feed_{name} "))
        return float(value)

    def wait(self, is_alive):
        deadline = time.monotonic() + START_SECONDS
        while is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self.ask("/health")[0] == 200:
                    return self
            time.sleep(0.02)
        raise RuntimeError("the feed did not start")


@contextlib.contextmanager
def feed_in_thread(make_backend=None, waits=True, **settings):
    from hsdump.jobs.feed.backends import backend_of
    from hsdump.jobs.feed.connections import listen
    from hsdump.jobs.feed.options import FeedConfig
    from hsdump.jobs.feed.server import serve

    config = FeedConfig(**{"port": free_port(), "memory": "16MiB"} | settings)
    backend, feed = (make_backend or backend_of)(config), Feed(config.port)
    loop, listener = asyncio.new_event_loop(), listen(config.host, config.port)
    task = loop.create_task(serve(config, backend, listener))
    task.add_done_callback(lambda _: listener.close())
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
    thread.start()
    try:
        yield feed.wait(lambda: not task.done() or task.result()) if waits else feed
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()


def start_feed(port, *words, **options):
    """`hsdump feed`, as a process."""
    command = [sys.executable, "-m", "hsdump", "feed", "--port", str(port), *map(str, words)]
    return subprocess.Popen(command, **options)


def train_and_kill(words):
    """`hsdump train speculators`. It kills the feed's engine early on, and later the feed.

    Each sample leaves a line in `seen`: its id, and how far its states are from Transformers'.
    """
    import torch
    from transformers import AutoModel

    from hsdump.cli.main import main
    from hsdump.training.trainers import speculators

    feed, model, convert = psutil.Process(int(words[0])), words[1], speculators.to_sample
    with torch.random.fork_rng():
        reference, count = AutoModel.from_pretrained(model).eval(), 0

    def watched(item):
        nonlocal count
        if "conversation_id" not in item:  # the proof of the teacher
            return convert(item)
        if (count := count + 1) == 3:
            max(feed.children(recursive=True), key=lambda each: each.create_time()).kill()
        elif count == 14:
            feed.kill()
        with torch.no_grad():
            true = reference(item["input_ids"][None], output_hidden_states=True).hidden_states
            ours = [*item["aux_hidden_states"].unbind(1), reference.norm(item["pre_norm_states"])]
        pairs = zip(ours, (true[layer][0] for layer in (2, 6, 9, -1)), strict=True)
        error = max(float(((a - b).norm(dim=-1) / b.norm(dim=-1)).max()) for a, b in pairs)
        with Path("seen").open("a") as seen:
            print(item["conversation_id"], error, file=seen)
        return convert(item)

    with mock.patch.object(speculators, "to_sample", watched):
        return main(words[2:])
