"""Planning speed beside bare `apply_chat_template`, and how time and memory grow with the rows.

    python benchmarks/planning.py                 # 10,000 and 100,000 rows, with the peers
    python benchmarks/planning.py --rows 1000000 --words 10 --no-peers

Each case runs in a fresh process and is timed after its imports. The chats are synthetic.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from transformers import AutoConfig, AutoTokenizer

from hsdump.common.options import split
from hsdump.common.tasks import num_cores
from hsdump.prepare.plan.planner import PlanSettings, make_plan

PEER_BATCH = 256
PEERS = ("bare, threads", "bare, processes")


def write_chats(path, tokenizer, rows, mean_words, seed=0):
    """One to three exchanges, of log-normal lengths, in the tokenizer's words by Zipf's law."""
    vocabulary = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    words = np.array([word[1:] for word in vocabulary if word[0] == " " and word[1:].isalpha()])
    random = np.random.default_rng(seed)
    odds = 1 / np.arange(1, len(words) + 1)
    stream = random.choice(words, 2**20, p=odds / odds.sum()).tolist()
    with path.open("w") as file:
        for row in range(rows):
            turns = []
            for role in ["user", "assistant"] * random.integers(1, 4):
                count = 1 + int(mean_words * random.lognormal(-0.32, 0.8))
                start = random.integers(len(stream) - count)
                turns.append({"role": role, "content": " ".join(stream[start : start + count])})
            file.write(json.dumps({"id": f"chat-{row}", "messages": turns}) + "\n")


def bare_batch(lines):
    chats = [json.loads(line)["messages"] for line in lines]
    return sum(map(len, TOKENIZER.apply_chat_template(chats, tokenize=True, return_dict=False)))


def run_case(case, model, path, dump, flags):
    """In the child. Both sides read the file and load the tokenizer inside the timing."""
    global TOKENIZER
    if case not in PEERS:
        places = {"model": model, "input_file": path, "output_dir": dump}
        plan = make_plan(split(PlanSettings, places | flags))
        return int(plan.units.num_tokens.sum())
    os.environ["TOKENIZERS_PARALLELISM"] = str(case == "bare, threads").lower()
    TOKENIZER = AutoTokenizer.from_pretrained(model)
    with open(path) as file:
        batches = iter(lambda: list(itertools.islice(file, PEER_BATCH)), [])
        if case == "bare, threads":
            return sum(map(bare_batch, batches))
        with multiprocessing.get_context("fork").Pool(num_cores()) as pool:
            return sum(pool.imap(bare_batch, batches))


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def child(case, model, path, dump, flags):
    AutoConfig.from_pretrained(model)  # Transformers imports most of itself on first use
    AutoTokenizer.from_pretrained(model)
    pa.array([])  # and Arrow imports pandas
    wall, cpu, own = time.perf_counter(), cpu_seconds(), time.process_time()
    tokens = run_case(case, model, path, dump, json.loads(flags))
    wall, cpu, own = time.perf_counter() - wall, cpu_seconds() - cpu, time.process_time() - own
    print(json.dumps([tokens, wall, cpu, own]))


def measure(case, model, path, dump, **flags):
    """Memory is the parent's resident set plus each worker's private pages, at its highest."""
    argv = [sys.executable, __file__, "--child", case, model, path, dump, json.dumps(flags)]
    peak = 0
    with psutil.Popen(argv, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                workers = sum(worker.memory_full_info().uss for worker in process.children())
                peak = max(peak, process.memory_info().rss + workers)
            time.sleep(1)  # reading the page tables is not free
        tokens, wall, cpu, own = json.loads(process.stdout.read())
    times = f"{wall:7.1f} s wall {cpu:7.1f} s CPU ({own:5.1f} in the parent)"
    print(f"{case:16} {tokens:>12,} tokens {times} {peak / 2**20:6.0f} MiB")
    return {"tokens": tokens, "wall": wall, "CPU": cpu, "memory": peak}


def ratios(pairs, keys):
    """The median over the repeats, and the range."""
    values = {key: sorted(a[key] / b[key] for a, b in pairs) for key in keys}
    return ", ".join(
        f"{key} {statistics.median(v):.2f} ({v[0]:.2f} to {v[-1]:.2f})" for key, v in values.items()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--words", type=int, default=75, help="mean words in a turn")
    parser.add_argument("--repeats", type=int, default=3, help="of the comparison with the peers")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--child", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(*args.child)
    sys.stdout.reconfigure(line_buffering=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    smallest = []
    for rows in args.rows:
        print(f"\n{rows:,} rows on {num_cores()} cores, load average {os.getloadavg()[0]:.1f}")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.jsonl")
            write_chats(path, tokenizer, rows, args.words)
            peers = {} if smallest or args.no_peers else {peer: [] for peer in PEERS}
            plans = []
            for repeat in range(args.repeats if peers else 1):
                dump = Path(folder, f"dump-{repeat}")
                plans.append(measure("plan", args.model, path, dump))
                for peer, pairs in peers.items():
                    pairs.append((measure(peer, args.model, path, dump), plans[-1]))
                    assert pairs[-1][0]["tokens"] == plans[-1]["tokens"]
            measure("resume", args.model, path, dump)
            os.utime(path)
            measure("resume, touched", args.model, path, dump)
        for peer, pairs in peers.items():
            print(f"Speed as a share of {peer}: {ratios(pairs, ['wall', 'CPU'])}")
        if smallest:
            growth = ratios([(plans[0], each) for each in smallest], ["wall", "CPU", "memory"])
            print(f"Growth for {rows / args.rows[0]:g} times the rows: {growth}")
        smallest = smallest or plans


if __name__ == "__main__":
    main()
