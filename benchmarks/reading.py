"""How fast `hsdump.open` reads, against `torch.load` of the same conversations as .pt files.

    python benchmarks/reading.py --work-dir /scratch

The states are random, as wide as an 8B model's, and written by hsdump's own writer. Every
conversation starts with the same 32 tokens, so each is stored as two ranges of rows. Both sides
read in one shuffled order and sum every byte of every tensor; the sums must be equal. Only hsdump's
side also has to check the checksums and compute the final norm. "int4" reads an export, and
"int4_encoded" does so with decode=False: its states are checked, but neither decoded nor summed.
"cold" reads from the disk, by the wall clock.
"warm" reads from the page cache, by the process's CPU time, which other jobs disturb less. Prints
one JSON object.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig

import hsdump
from hsdump.common.options import split
from hsdump.common.tasks import check_all
from hsdump.prepare.plan.planner import PlanSettings, make_plan
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.states.norm import FinalNorm
from hsdump.store.writer.order import Order
from hsdump.store.writer.writer import UnitWriter

SHARED_TOKENS, VOCABULARY = 32, 1000
TENSORS = "input_ids", "loss_mask", "aux_hidden_states", "hidden_states"
OPEN = """
import sys, time, hsdump
open_dump, start = hsdump.open, time.perf_counter()
dataset = open_dump(sys.argv[1])
count, tokens, last = len(dataset), dataset.lengths.sum(), dataset.by_id(dataset.ids[-1])
print(count, time.perf_counter() - start)
"""


def make_dump(folder: Path, lengths: np.ndarray, width: int, shard_size: int) -> Path:
    random = np.random.default_rng(0)
    shape = {"hidden_size": width, "num_attention_heads": 1, "num_hidden_layers": 32}
    LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=8192, **shape).save_pretrained(
        folder / "model"
    )
    with (folder / "rows.jsonl").open("w") as file:
        for number, length in enumerate(lengths.tolist()):
            own = random.integers(VOCABULARY, size=length - SHARED_TOKENS).tolist()
            ids = [*range(SHARED_TOKENS), *own]
            print(
                json.dumps({"id": number, "input_ids": ids, "loss_mask": [1] * length}), file=file
            )
    root = folder / "dump"
    places = {"model": folder / "model", "input_file": folder / "rows.jsonl", "output_dir": root}
    plan = make_plan(split(PlanSettings, places | {"dtype": "bf16", "shard_size": shard_size}))
    norm = FinalNorm(kind="rms", eps=1e-5, weight=random.uniform(0.5, 2, width))
    EngineRecord(engine="random numbers", norm=norm).claim(root)
    dump, states = Dump(root), torch.randn(4, int(lengths.max()), width, dtype=torch.bfloat16)
    for unit in range(len(plan.units)):
        order = Order.for_pass(
            dump.format, unit, 0, plan.read_unit(unit), norm, share_prefixes=True
        )
        writer = UnitWriter(order)
        for slot in range(len(order.conversations)):
            writer.add(slot, dict(zip(order.layout.slots, states, strict=True)))
        writer.close()
        if error := writer.receipt.result().error:
            sys.exit(error.detail)
    return root


def touch(item: dict[str, Any]) -> int:
    """As 64-bit words: the cheapest way to read every byte, so that the loader is what is timed."""
    return sum(int(item[name].view(torch.int64).sum()) for name in TENSORS if name in item) % 2**64


def timed(
    load: Callable[[int], dict[str, Any]], order: list[int], clock: Callable[[], float]
) -> tuple[float, list[int]]:
    start = clock()
    sums = [touch(load(position)) for position in order]
    return clock() - start, sums


def evict(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_plainly(folder: Path) -> None:
    """What the disk or the cache gives to as many readers as `verify` has."""

    def read(path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            block = bytearray(1 << 20)
            while file.readinto(block):
                pass

    list(check_all(read, sorted((folder / "shards").iterdir())))


def verify(folder: Path) -> None:
    if faults := hsdump.verify(folder).faults:
        sys.exit(faults[0])


def compare_verifying(root: Path, repeats: int) -> dict[str, Any]:
    size, report = sum(path.stat().st_size for path in (root / "shards").iterdir()), {}
    for cache in ("cold", "warm"):
        seconds: dict[str, list[float]] = {"read_plainly": [], "verify": []}
        for reader in [read_plainly, verify] * repeats:
            evict(root) if cache == "cold" else read_plainly(root)
            start = time.perf_counter()
            reader(root)
            seconds[reader.__name__].append(time.perf_counter() - start)
        report[cache] = {n: round(size / 1e9 / statistics.median(s), 2) for n, s in seconds.items()}
    return report


def compare_reading(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    random = np.random.default_rng(1)
    lengths = random.integers(args.tokens // 4, args.tokens * 7 // 4, args.conversations)
    root, small = make_dump(folder, lengths, args.hidden_size, 2**28), folder / "int4"
    hsdump.export(hsdump.ExportConfig(dump=root, output_dir=small, format="shards", dtype="int4"))
    dataset, encoded = hsdump.open(root), hsdump.open(small, decode=False)
    files = [folder / f"{position}.pt" for position in range(len(dataset))]
    for item, path in zip(dataset, files, strict=True):  # ModelOpt's layout
        item["aux_hidden_states"] = item["aux_hidden_states"].flatten(1).contiguous()
        torch.save(item, path)
    size = sum(path.stat().st_size for path in files)
    exact = {
        "hsdump": dataset.__getitem__,
        "torch_load": lambda at: torch.load(files[at], weights_only=True),
        "torch_load_mmap": lambda at: torch.load(files[at], weights_only=True, mmap=True),
    }
    loaders = exact | {"int4": hsdump.open(small).__getitem__, "int4_encoded": encoded.__getitem__}
    report: dict[str, Any] = {"conversations": len(dataset), "gigabytes": round(size / 1e9, 2)}
    for cache, clock in (("cold", time.perf_counter), ("warm", time.process_time)):
        seconds: dict[str, list[float]] = {name: [] for name in loaders}
        for _ in range(args.repeats):
            order, sums = random.permutation(len(dataset)).tolist(), {}
            for name in random.permutation(list(loaders)).tolist():  # the first may pay for memory
                evict(folder) if cache == "cold" else timed(loaders[name], order, clock)
                elapsed, sums[name] = timed(loaders[name], order, clock)
                seconds[name].append(elapsed)
            if any(sums[name] != sums["hsdump"] for name in exact):
                sys.exit("the loaders returned different bytes")
        rates = {name: lengths.sum() / statistics.median(times) for name, times in seconds.items()}
        report[cache] = {
            name: {
                "tokens_per_s": round(rate),
                "of_torch_load": round(rate / rates["torch_load"], 2),
            }
            for name, rate in rates.items()
        }
    return report | {"verifying_gb_per_s": compare_verifying(root, args.repeats)}


def time_opening(folder: Path, count: int) -> dict[str, Any]:
    """Narrow states, in as many shards as an 8B model's: 32 conversations each."""
    width, own_tokens = 8, 8
    shard_size = (SHARED_TOKENS + 32 * own_tokens) * 4 * width * 2
    root = make_dump(folder, np.full(count, SHARED_TOKENS + own_tokens), width, shard_size)
    evict(folder)
    found, seconds = subprocess.check_output([sys.executable, "-c", OPEN, root]).split()
    shards = len(os.listdir(root / "shards"))
    return {"conversations": int(found), "shards": shards, "seconds": round(float(seconds), 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work-dir", help="on the disk to measure; needs about 4 GB")
    parser.add_argument("--conversations", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=1450, help="a conversation's mean length")
    parser.add_argument("--hidden-size", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--open-conversations", type=int, default=100_000, help="0 skips that part")
    args = parser.parse_args()
    torch.set_num_threads(1)  # as in a DataLoader's worker
    with tempfile.TemporaryDirectory(dir=args.work_dir) as folder:
        report = {"reading": compare_reading(Path(folder, "reading"), args)}
        if args.open_conversations:
            report["opening"] = time_opening(Path(folder, "opening"), args.open_conversations)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
