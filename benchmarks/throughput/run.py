"""Time `hsdump run` beside plain prefill, vLLM's connector and the disk, on one 80 GB GPU.

docs/performance.md has the method. It needs 45 GB of disk and 60 GB of shared memory.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from contestants import Pass, connector, disk, dump, one_at_a_time, prefill
from fleet import H100_MIB, Server, card_mib, feeding, running
from loaders import from_connector, from_feed, plan
from report import chart, table
from starts import first_answer, first_shard
from workloads import Workload, documents, log_normal, uniform

import hsdump

SECTIONS = "dump", "documents", "peers", "small", "feed", "start"
FEED_MEMORY = "8GiB"  # its default
SLOW_FROM, SLOW_UNTIL = 12, 22  # seconds into the long dump


@contextlib.contextmanager
def sampling(measure: Callable[[float], list]) -> Iterator[list]:
    """Twice a second: the seconds so far, and what `measure` makes of them."""
    samples, done, started = [], threading.Event(), time.monotonic()

    def sample() -> None:
        while not done.wait(0.5):
            now = time.monotonic() - started
            samples.append([round(now, 1), *measure(now)])

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def _size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def verify_and_remove(folder: Path) -> list[str]:
    faults = hsdump.verify(folder, workers=4).faults if (folder / "dump.json").exists() else []
    shutil.rmtree(folder, ignore_errors=True)
    return faults


class Bench:
    def __init__(self, args: argparse.Namespace, work: Path, memory: Path) -> None:
        self.args, self.work = args, work
        self.places = {"disk": work, "memory": memory}
        self.results: dict = {"passes": {}, "faults": [], "verified": 0}
        self.verifier = ProcessPoolExecutor(3, multiprocessing.get_context("spawn"))
        self.checks: dict[str, list[tuple[Future, bool]]] = {"disk": [], "memory": []}
        self.started = time.monotonic()
        self.plain = log_normal("plain", args.conversations, 1480)
        self.shared = log_normal("shared", args.conversations * 3 // 4, 1000, prefixes=8)

    def time(
        self,
        name: str | None,
        contestant: Callable[..., Pass],
        server: Server,
        workload: Workload,
        place: str = "memory",
    ) -> None:
        """Time one pass; without a name it is a warm-up.

        Verifying a dump takes about as long as writing it, so it may run beside hsdump's own next
        passes. It never runs beside a peer's, nor on a disk that is being timed.
        """
        ours = server.name.startswith("hsdump")
        self.settle(*(["memory", "disk"] if not ours else ["disk"] if place == "disk" else []))
        out = self.places[place] / os.urandom(4).hex()
        gc.freeze()  # a full collection of this process's heap would land on whoever runs
        try:
            tokens, seconds, size = contestant(server, workload, out)
        except Exception as error:  # the other cases are still worth having
            self.results["faults"].append(f"{name or 'warm-up'} on {server.name}: {error!r}")
            shutil.rmtree(out, ignore_errors=True)
            return self.say(self.results["faults"][-1])
        if out.exists():
            self.check(place, out, counted=bool(name) and ours)
        if name:
            entry = {"tokens": tokens, "seconds": seconds, "bytes": size}
            self.results["passes"].setdefault(name, []).append(entry)
        self.say(f"{name or 'warm-up'}: {tokens / seconds:,.0f} tokens/s in {seconds:.2f} s")

    def check(self, place: str, out: Path, counted: bool) -> None:
        self.checks[place].append((self.verifier.submit(verify_and_remove, out), counted))

    def settle(self, *places: str) -> None:
        for place in places:
            while self.checks[place]:
                check, counted = self.checks[place].pop()
                self.results["faults"] += check.result()
                self.results["verified"] += counted
        if "disk" in places:
            os.sync()

    def say(self, message: str) -> None:
        print(f"[{time.monotonic() - self.started:4.0f} s] {message}", flush=True)
        (self.args.out / "results.json").write_text(json.dumps(self.results))

    def server(self, kind: str, shape: str, cache_gib: int | None) -> Server:
        return Server(self.work, self.places["memory"], kind, shape, cache_gib)

    def section_dump(self) -> None:
        """Plain prefill and hsdump, interleaved."""
        sizes = [("plain", "8B", 7), ("hsdump", "8B", 7)]
        plain, shared, time_ = self.plain, self.shared, self.time
        short = log_normal("short", self.args.conversations * 3, 150)
        longest, few = uniform("longest", 1, 32768), plain.head(24)
        eight = uniform("eight-longest", 8, 32768)
        as_pt, as_int4 = partial(dump, format="modelopt"), partial(dump, dtype="int4")
        with running(*(self.server(*size) for size in sizes)) as (stock, ours):
            for warm_up in plain.head(40), short.head(500):
                time_(None, prefill, stock, warm_up)
                time_(None, dump, ours, warm_up)
            time_(None, as_int4, ours, few)  # compiles its kernel
            for _ in range(self.args.repeats):
                time_("8B short: prefill", prefill, stock, short)
                time_("8B longest: prefill", prefill, stock, longest)
                time_("8B eight longest: prefill", prefill, stock, eight)
                time_("8B shared: prefill", prefill, stock, shared.head(48))
                time_("8B plain: one at a time to disk", one_at_a_time, stock, few, "disk")
                time_("8B plain: disk alone", disk, stock, plain.head(120), "disk")
                time_("8B plain: prefill", prefill, stock, plain)
                time_("8B plain: shards to disk", dump, ours, plain, "disk")
                time_("8B plain: shards to memory", dump, ours, plain)
                time_("8B plain: .pt to disk", as_pt, ours, plain, "disk")
                time_("8B plain: .pt to memory", as_pt, ours, plain)
                time_("8B shared: shards to disk", dump, ours, shared, "disk")
                time_("8B shared: shards to memory", dump, ours, shared)
                time_("8B short: shards to memory", dump, ours, short)
                time_("8B longest: shards to memory", dump, ours, longest)
                time_("8B plain: int4 to disk", as_int4, ours, plain, "disk")
                time_("8B shared: int4 to disk", as_int4, ours, shared, "disk")
                time_("8B short: shards to disk", dump, ours, short, "disk")
                time_("8B eight longest: shards to memory", dump, ours, eight)
            if self.args.long_dump_gb:
                self.watch_memory(ours)

    def section_documents(self) -> None:
        """Long prompts, of which only a window is stored. The connector's bytes are in `peers`."""
        sizes = [("plain", "8B", 12), ("hsdump", "8B", 12)]  # room for two, so steps are full
        workload = documents(self.args.conversations // 40)
        windows = partial(dump, window=2048, dtype="int4")
        with running(*(self.server(*size) for size in sizes)) as (stock, ours):
            self.time(None, prefill, stock, workload.head(1))
            self.time(None, windows, ours, workload.head(1))
            for _ in range(self.args.repeats):
                self.time("8B documents: prefill", prefill, stock, workload)
                self.time("8B documents: int4 windows to disk", windows, ours, workload, "disk")

    def section_peers(self) -> None:
        sizes = [("connector", "8B", 18), ("hsdump-aux", "8B", 7)]
        some_shared = self.shared.head(self.args.conversations * 2 // 5)  # the disk bounds this one
        aux, synced = partial(dump, no_final_state=True), partial(connector, synced=True)
        with running(*(self.server(*size) for size in sizes)) as (peer, ours):
            self.time(None, connector, peer, self.shared.head(80))
            self.time(None, aux, ours, self.plain.head(40))
            for _ in range(self.args.repeats):
                self.time("8B plain: connector to memory", connector, peer, self.plain)
                self.time("8B shared: connector to memory", connector, peer, self.shared)
                self.time("8B shared: connector to disk", synced, peer, some_shared, "disk")
            self.time("8B documents: connector to memory", connector, peer, documents(2))
            for _ in range(self.args.repeats):
                self.time("8B plain: no final state to memory", aux, ours, self.plain)

    def section_small(self) -> None:
        """fp8 and int4 beside both of their ceilings: plain prefill, and the disk."""
        sizes = [("plain", "1.7B", 6), ("hsdump", "1.7B", 6), ("connector", "1.7B", 8)]
        # Four times the speed, so four times the tokens make a pass as long as the 8B ones.
        plain, time_ = log_normal("plain-small", self.args.conversations * 4, 1480), self.time
        as_fp8, as_int4 = (partial(dump, dtype=dtype) for dtype in ("fp8", "int4"))
        synced = partial(connector, synced=True)
        with running(*(self.server(*size) for size in sizes)) as (stock, ours, peer):
            for contestant, server in (
                (prefill, stock),
                (connector, peer),
                (as_fp8, ours),
                (as_int4, ours),
            ):
                time_(None, contestant, server, plain.head(80))
            for _ in range(self.args.repeats):
                time_("1.7B plain: connector to disk", synced, peer, plain, "disk")
                time_("1.7B plain: disk alone", disk, stock, plain.head(240), "disk")
                time_("1.7B plain: prefill", prefill, stock, plain)
                time_("1.7B plain: fp8 to disk", as_fp8, ours, plain, "disk")
                time_("1.7B plain: fp8 to memory", as_fp8, ours, plain)
                time_("1.7B plain: int4 to disk", as_int4, ours, plain, "disk")

    def section_feed(self) -> None:
        """Every pass has new tokens, or the caches of the feed and the connector would answer."""
        sizes = [("plain", "8B", 7), ("hsdump", "8B", 18), ("connector", "8B", 18)]
        stock, ours, peer = servers = [self.server(*size) for size in sizes]
        count, seeds = self.args.conversations, range(1, self.args.repeats + 1)
        plains = [log_normal(f"plain{seed}", count, 1480, seed=seed) for seed in seeds]
        shareds = [log_normal(f"shared{s}", count * 3 // 4, 1000, 8, seed=100 + s) for s in seeds]
        warm_up, slow = (log_normal(f"feed{n}", count // 8, 1480, seed=200 + n) for n in range(2))
        has_room = card_mib() > 1.4 * H100_MIB  # else the connector gets the card afterwards

        def time_connector(plain: Workload, shared: Workload) -> None:
            self.time("8B plain: connector to a loader", from_connector, peer, plain)
            self.time("8B shared: connector to a loader", from_connector, peer, shared)

        with ThreadPoolExecutor(1) as planner:
            plans = planner.map(partial(plan, ours), [warm_up, slow, *plains, *shareds])
            with (
                running(*(servers if has_room else servers[:2])),
                feeding(ours, self.places["memory"], FEED_MEMORY) as feed,
            ):
                fed, _ = partial(from_feed, feed.url), list(plans)
                self.time(None, prefill, stock, warm_up)
                if has_room:
                    self.time(None, from_connector, peer, warm_up)
                feed.wait(lambda: feed.process.poll() is None)
                self.time(None, fed, ours, warm_up)
                for repeat, (plain, shared) in enumerate(zip(plains, shareds, strict=True)):
                    self.time("8B plain: feed to a loader", fed, ours, plain)
                    self.time("8B plain: prefill", prefill, stock, plain)
                    self.time("8B shared: feed to a loader", fed, ours, shared)
                    self.time("8B shared: prefill", prefill, stock, shared.head(48))
                    if has_room:
                        time_connector(plain, shared)
                    if not repeat:
                        self.watch_feed(feed, ours, slow)
        if not has_room:
            with running(peer):
                self.time(None, from_connector, peer, warm_up)
                for pair in zip(plains, shareds, strict=True):
                    time_connector(*pair)

    def watch_feed(self, feed: Any, server: Server, workload: Workload) -> None:
        """Sample the feed's process and its files, under a consumer at a tenth of its rate."""
        fast = self.results["passes"]["8B plain: feed to a loader"][0]
        process = psutil.Process(feed.process.pid)

        def held(_: float) -> list:
            files = self.places["memory"].glob("*.hsdump-feed/**/*")
            return [process.memory_info().rss + sum(map(_size, files))]

        with sampling(held) as samples:
            rate = fast["tokens"] / fast["seconds"] / 10
            tokens, _, _ = from_feed(feed.url, server, workload, self.work, rate)
        self.results["feed_memory"] = {"tokens": tokens, "samples": samples}
        self.say(f"slow consumer: {tokens:,} tokens")

    def section_start(self) -> None:
        """Each has the card to itself, so its KV cache shows what capturing takes."""
        stock, ours = (self.server(kind, "8B", None) for kind in ("plain", "hsdump"))
        stock.log.parent.mkdir(exist_ok=True)
        for start, server in [(first_answer, stock), (first_shard, ours)] * self.args.repeats:
            seconds = start(server, self.plain.head(40))
            self.results.setdefault("starts", {}).setdefault(start.__name__, []).append(seconds)
            self.results.setdefault("cache_tokens", {})[server.kind] = cache = server.cache_tokens()
            self.say(f"{start.__name__}: {seconds:.1f} s, with a KV cache of {cache:,} tokens")
            time.sleep(2)  # for the driver to free the memory

    def watch_memory(self, server: Server) -> None:
        """Sample the server's, the client's and unwritten memory; slow the disk for a while."""
        self.settle("memory", "disk")
        workload = log_normal("long", round(self.args.long_dump_gb * 1e9 / 32768 / 1440), 1480)
        workload.file(self.work)
        root = psutil.Process(server.live.process.pid)
        processes = [psutil.Process(), root, *root.children(recursive=True)]
        probe = self.results["passes"]["8B plain: disk alone"][0]

        def measure(now: float) -> list:
            if SLOW_FROM <= now < SLOW_UNTIL:
                server.slow_flag.write_text(str(probe["bytes"] / probe["seconds"] / 10))
            else:
                server.slow_flag.unlink(missing_ok=True)
            lines = Path("/proc/meminfo").read_text().splitlines()
            dirty = sum(int(x.split()[1]) for x in lines if x.startswith(("Dirty:", "Writeback:")))
            resident = sum(process.memory_info().rss for process in processes)
            return [resident + dirty * 1024, server.slow_flag.exists()]

        try:
            with sampling(measure) as samples:
                _, _, size = dump(server, workload, self.work / "out")
        finally:
            server.slow_flag.unlink(missing_ok=True)
        self.results["memory"] = {"bytes": size, "samples": samples}
        self.check("disk", self.work / "out", counted=False)
        self.say(f"long dump: {size / 1e9:.1f} GB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    parser.add_argument("--disk", type=Path, help="a folder on the disk to time (default: --out)")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--conversations", type=int, default=320)
    parser.add_argument("--long-dump-gb", type=float, default=41)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=(args.disk or args.out).absolute()) as work,
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
    ):
        bench = Bench(args, Path(work), Path(memory))
        try:
            for section in args.sections:
                getattr(bench, f"section_{section}")()
            bench.settle("memory", "disk")
        finally:
            shutil.copytree(Path(work, "logs"), args.out / "logs", dirs_exist_ok=True)
    bench.say("done")
    print(table(bench.results))
    chart(bench.results, args.out / "throughput.svg")
    return bool(bench.results["faults"])


if __name__ == "__main__":
    raise SystemExit(main())
