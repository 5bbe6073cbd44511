"""One job on three nodes and a real network file system: `make test-cluster`.

The first node runs both stages on real vLLM. Two cores cannot start more of those in time, so the
others get their replies from a stand-in, and dump with Transformers.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.data import token_rows, write_jsonl
from support.generation import read_lines
from support.models import tiny_model
from support.netfs import family_of, netfs_cluster, send_signal
from support.watching import wait_until

NUM_ROWS, NUM_NODES, STALL_SECONDS = 300, 3, 5
HANG_SECONDS = 30  # several times what a soft mount takes to fail a call
HSDUMP = sys.executable, "-m", "hsdump"
SLOW_STAND_IN = """
import asyncio, sys, threading
sys.path.insert(0, sys.argv[1])
from support.stub_vllm import Stub
with Stub(sys.argv[2]).serving() as stub:
    stub.before = lambda body: asyncio.sleep(0.1)
    print(stub.url, flush=True)
    threading.Event().wait()
"""


class NodeWorker:
    def __init__(self, node, number, flags, folder):
        self.node, self.number, self._log = node, number, folder / f"worker-{number}.log"
        share = "--num-shards", NUM_NODES, "--shard-id-step", NUM_NODES, "--shard-id-begin", number
        self._looked_at = 0
        with self._log.open("w") as log:
            self.process = node.start(*HSDUMP, "run", *share, *flags, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text()

    def num_waits(self):
        assert self.process.poll() is None, self.log()
        return self.log().count("Waiting for up to")

    def family(self):
        """Its processes. They are cached, since a look-up takes longer than a shard does."""
        if time.monotonic() > self._looked_at + 1:
            self._family, self._looked_at = family_of(self.process), time.monotonic()
        return self._family

    def freeze_if(self, is_in_mid_unit):
        """Hold the worker, so that a fault finds it in mid-unit however busy this machine is."""
        assert self.process.poll() is None, self.log()
        if not is_in_mid_unit(self):
            return False
        self._frozen = self.family()
        send_signal(self._frozen, signal.SIGSTOP)
        if is_in_mid_unit(self):
            return True
        self.thaw()
        return False

    def thaw(self):
        send_signal(self._frozen, signal.SIGCONT)

    def is_waiting_for_the_mount(self):
        """Whether the kernel holds one of its threads until the file system answers."""
        for process in self.family():
            with contextlib.suppress(OSError):
                places = Path(f"/proc/{process.pid}/task").glob("*/wchan")
                if any(place.read_text() == "request_wait_answer" for place in places):
                    return True
        return False

    def is_writing_a_shard(self):
        """Whether it has a temporary file open that is as large as only a shard is."""
        for process in self.family():
            with contextlib.suppress(OSError):
                for link in Path(f"/proc/{process.pid}/fd").iterdir():
                    is_temp = re.search(r"/dump/\.partial/[^/]+$", os.readlink(link))
                    if is_temp and link.stat().st_size > 20_000:
                        return True
        return False


def stand_in_flags(node):
    tests = Path(__file__).parents[1]
    stub = node.start(
        sys.executable, "-c", SLOW_STAND_IN, tests, tiny_model(), stdout=subprocess.PIPE
    )
    return "--engine", "transformers", "--base-url", stub.stdout.readline().decode().strip()


def cut_off_one_and_stall_all(cluster, workers, is_in_mid_unit, every):
    running = list(workers)

    def all_are_frozen():
        running[:] = [worker for worker in running if not worker.freeze_if(is_in_mid_unit)]
        return not running

    wait_until(all_are_frozen, lambda: running[0].log(), every, seconds=400)
    first, *others = workers
    waits_before, hangs_at = first.num_waits(), time.monotonic() + HANG_SECONDS

    def has_met_the_fault():
        # Even a soft mount may leave a write unanswered until the link is back.
        hangs = time.monotonic() > hangs_at and first.is_waiting_for_the_mount()
        return hangs or first.num_waits() > waits_before

    with cluster.cutting_off(first.node):
        first.thaw()
        wait_until(has_met_the_fault, first.log)
    with cluster.stalling():
        for worker in others:
            worker.thaw()
        time.sleep(STALL_SECONDS)


@pytest.mark.vllm
def test_both_stages_outlast_a_node_that_is_cut_off_and_a_stalled_file_server(tmp_path):
    prompts = {row["id"]: row["input_ids"] for row in token_rows(NUM_ROWS)}
    with netfs_cluster(tmp_path) as cluster:
        nodes = [
            cluster.add_node("gpu", is_soft=True),
            cluster.add_node("twin", is_soft=True),
            cluster.add_node("twin", is_soft=False),
        ]
        root, rows = cluster.shared / "dump", cluster.shared / "rows.jsonl"
        lines = [{"id": name, "input_ids": ids} for name, ids in prompts.items()]
        write_jsonl(cluster.server.sees(rows), lines)
        flags = "--model", tiny_model(), "--input-file", rows, "--output-dir", root, "--regenerate"
        flags += "--max-tokens", 24, "--max-seq-len", 128, "--max-inflight", 2
        flags += "--shard-size", "100KB"
        engines = [("--engine", "vllm"), *map(stand_in_flags, nodes[1:])]
        workers = [
            NodeWorker(node, number, [*flags, *engines[number]], tmp_path)
            for number, node in enumerate(nodes)
        ]
        replies = cluster.server.sees(root / ".regenerated.jsonl.replies")

        def has_uncommitted_replies(worker):
            units = (int(log.name.split(".")[0]) for log in replies.glob("plan/*/*/*.log"))
            return any(unit % NUM_NODES == worker.number for unit in units)

        cut_off_one_and_stall_all(cluster, workers, has_uncommitted_replies, every=0.05)
        cut_off_one_and_stall_all(cluster, workers, NodeWorker.is_writing_a_shard, every=0.01)

        for worker in workers:
            assert worker.process.wait(300) == 0, worker.log()
        assert workers[0].log().count("Starting vLLM") == 2, workers[0].log()  # once for each stage
        written = read_lines(cluster.server.sees(root / "regenerated.jsonl"))
        assert sorted(line["id"] for line in written) == sorted(prompts)
        for line in written:
            assert line["input_ids"][: len(prompts[line["id"]])] == prompts[line["id"]]
        checked = nodes[1].run(*HSDUMP, "verify", root, "--reference")
        assert f"Checked {NUM_ROWS} conversations" in checked and "No faults." in checked
