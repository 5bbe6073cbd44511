"""Kill workers at random moments, then look for conversations lost, duplicated or wrong.

    python benchmarks/chaos.py --kills 200

Each round starts one to three `hsdump.run` workers (Transformers engine, a tiny random model) and
ends each with SIGKILL. They split the dump into shares, or all go for the same units. Now and then
the input grows. Half of the kills go to a dump of shards and half to one in ModelOpt's format. A
last run completes each, and every tensor is compared with an undisturbed run's. The seed fixes the
choices and the delays, but not what a worker has reached by then. Prints one JSON object, and exits
with 1 on any fault.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from transformers import LlamaConfig, LlamaForCausalLM

import hsdump
from hsdump.common.commit import TEMP_FOLDER
from hsdump.engines.transformers_engine import TransformersEngine
from hsdump.jobs.api import run

FORK = multiprocessing.get_context("fork")  # workers inherit the imports, which take seconds
VOCABULARY, UNIT_BYTES = 512, 200_000
EARLY_SHARE = 0.15  # of kills: timed from the worker's start, and not from its first write
EARLY_SECONDS, WRITING_SECONDS = 0.4, 0.15  # of the worker's CPU time, whatever the machine's load
MIN_PENDING, NEW_ROWS = 120, 200
WAIT_SECONDS = 600
FAULTS = "lost", "duplicated", "wrong", "rewritten", "redone", "worker_errors", "verify_faults"


def save_model(folder: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=4, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def fork(target: Callable[..., None], *args: Any) -> BaseProcess:
    process = FORK.Process(target=target, args=args)
    process.start()
    return process


def work(config: hsdump.RunConfig, folder: Path) -> None:
    """`hsdump.run`, noting each file that it sets out to compute."""
    errors = os.open(folder / "workers.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(errors, 2)
    sys.stderr = os.fdopen(errors, "w", buffering=1)
    orders, dump = (folder / "orders").open("ab", buffering=0), TransformersEngine.dump

    def noting(engine: TransformersEngine, order: Any, *rest: Any) -> Any:
        orders.write("".join(f"{order.root / name}\n" for name in order.files).encode())
        return dump(engine, order, *rest)

    TransformersEngine.dump = noting
    sys.exit(not run(config).complete)


class Trial:
    """One dump, and what has happened to it."""

    def __init__(self, folder: Path, model: Path, format: str, rng: random.Random) -> None:
        folder.mkdir()
        self.folder, self.root, self.rng = folder, folder / "dump", rng
        self.settings = {
            "model": model,
            "input_file": folder / "rows.jsonl",
            "output_dir": self.root,
            "format": format,
            "engine": "transformers",
            "layers": "1,2,3",
            "shard_size": UNIT_BYTES,
        }
        self.ids: list[str] = []
        self.committed: dict[Path, tuple[int, int]] = {}
        self.rewritten: set[Path] = set()
        self.counts: Counter[str] = Counter()

    def grow(self) -> None:
        def tokens(count: int) -> list[int]:
            return [self.rng.randrange(VOCABULARY) for _ in range(count)]

        prefix = tokens(20)
        with (self.folder / "rows.jsonl").open("a") as file:
            for _ in range(NEW_ROWS):
                ids = prefix * self.rng.randint(0, 1) + tokens(self.rng.randint(12, 50))
                self.ids.append(f"c{len(self.ids)}")
                row = {"id": self.ids[-1], "input_ids": ids, "loss_mask": [i % 2 for i in ids]}
                file.write(json.dumps(row) + "\n")
        self.counts["input_growths"] += 1

    def start(self, **settings: Any) -> BaseProcess:
        return fork(work, hsdump.RunConfig(**self.settings | settings), self.folder)

    def play_round(self, most_kills: int) -> None:
        if len(self.ids) - sum(self.copies().values()) < MIN_PENDING:
            self.grow()
        count, split = min(self.rng.randint(1, 3), most_kills), self.rng.random() < 0.6
        fuses: dict[BaseProcess, float] = {}
        due: dict[BaseProcess, float] = {}
        for number in range(count):
            share = {"num_shards": count, "shard_id_begin": number, "shard_id_step": count}
            worker = self.start(**share if split else {})
            fuses[worker] = self.rng.uniform(0, WRITING_SECONDS)
            if self.rng.random() < EARLY_SHARE:
                due[worker] = self.rng.uniform(0, EARLY_SECONDS)
        give_up_at = time.monotonic() + WAIT_SECONDS
        while fuses:
            time.sleep(0.005)
            writing, hung = self.writers(), time.monotonic() > give_up_at
            for worker in list(fuses):
                if not worker.is_alive():
                    del fuses[worker]
                    self.counts["worker_errors"] += worker.exitcode != 0
                    continue
                age = sum(psutil.Process(worker.pid).cpu_times()[:2])
                if worker.pid in writing:
                    due.setdefault(worker, age + fuses[worker])
                if age >= due.get(worker, math.inf) or hung:
                    del fuses[worker]
                    self.kill(worker, hung)
        self.counts["rounds"] += 1
        self.take_stock()

    def kill(self, worker: BaseProcess, hung: bool) -> None:
        worker.kill()
        worker.join()
        if worker.exitcode == -signal.SIGKILL and not hung:
            self.counts["kills"] += 1
            self.counts["kills_while_writing"] += worker.pid in self.writers()
        else:
            self.counts["worker_errors"] += worker.exitcode != 0

    def writers(self) -> set[int]:
        """The processes that have an unfinished file of states. A plan's part is a folder."""
        if not (self.root / "engine.json").exists():
            return set()
        with os.scandir(self.root / TEMP_FOLDER) as entries:
            return {int(entry.name.split("-")[1]) for entry in entries if entry.is_file()}

    def take_stock(self) -> None:
        """Set what was committed before this round against what the round did."""
        if (orders := self.folder / "orders").exists():
            names = orders.read_text().splitlines()
            self.counts["redone"] += sum(Path(name) in self.committed for name in names)
            orders.unlink()
        folders = [self.root / name for name in ("plan", "shards", "data", "units")]
        stats = {p: p.stat() for folder in folders for p in folder.rglob("*") if p.is_file()}
        now = {path: (stat.st_ino, stat.st_mtime_ns) for path, stat in stats.items()}
        self.rewritten |= {path for path, was in self.committed.items() if now.get(path) != was}
        self.committed = now

    def copies(self) -> Counter[Any]:
        """How often each conversation is stored, going by the files and not by hsdump's reader."""
        copies: Counter[Any] = Counter(path.stem for path in self.root.glob("data/*/*.pt"))
        for path in self.root.glob("shards/*"):
            with safe_open(path, "np") as shard:
                copies.update(shard.get_tensor("conversation_index").tolist())
        return copies

    def finish(self) -> None:
        self.counts["dumped_before_the_last_run"] = len(self.copies())
        for root in (self.root, self.folder / "clean"):
            worker = self.start(output_dir=root)
            worker.join(WAIT_SECONDS)
            self.counts["worker_errors"] += worker.exitcode != 0
            worker.kill()
        self.take_stock()

    def judge(self) -> dict[str, int]:
        dumped, clean = hsdump.open(self.root), hsdump.open(self.folder / "clean")
        found = set(dumped.ids) & set(self.ids)
        return {
            "conversations": len(self.ids),
            "lost": len(self.ids) - len(found),
            "duplicated": sum(self.copies().values()) - len(found),
            "wrong": sum(not same(dumped.by_id(name), clean.by_id(name)) for name in found),
            "rewritten": len(self.rewritten),
            "verify_faults": len(hsdump.verify(self.root).faults),
            "temporary_files_left": len(os.listdir(self.root / TEMP_FOLDER)),
            **{name: self.counts[name] for name in ("redone", "worker_errors", *self.counts)},
        }


def same(item: dict[str, Any], clean: dict[str, Any]) -> bool:
    """The states are fp32. Their last bits depend on which conversations shared a batch."""
    return all(
        item[key].shape == value.shape and torch.allclose(item[key], value, rtol=1e-4, atol=1e-5)
        for key, value in clean.items()
        if isinstance(value, torch.Tensor)
    )


def chaos(folder: Path, kills: int, seed: int) -> dict[str, dict[str, int]]:
    torch.set_num_threads(1)
    fork(save_model, folder / "model").join()  # threads of our own would not survive a fork
    trials = {}
    for format, share in (("shards", kills - kills // 2), ("modelopt", kills // 2)):
        rng = random.Random(f"{seed}-{format}")
        trial = trials[format] = Trial(folder / format, folder / "model", format, rng)
        trial.grow()
        while trial.counts["kills"] < share and not trial.counts["worker_errors"]:
            trial.play_round(share - trial.counts["kills"])
        trial.finish()
        if trial.counts["worker_errors"]:
            print((trial.folder / "workers.log").read_text()[-5000:], file=sys.stderr)
    return {format: trial.judge() for format, trial in trials.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work-dir", type=Path, help="On the file system to put to the test.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.work_dir) as folder:
        results = chaos(Path(folder).absolute(), args.kills, args.seed)
    print(json.dumps(results, indent=2))
    return int(any(result[name] for result in results.values() for name in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
