"""speculators' EAGLE-3 under `hsdump train`, against stock speculators on its own files.

    python benchmarks/training/run.py --work-dir /scratch

It needs a GPU of 80 GB and 25 GB of disk. `--scale tiny` tries the script itself on a CPU. The
states are random, and are read from the page cache. The trainers of a round compile side by side,
and are then timed one at a time. Prints a JSON line for each result.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import synthetic
from decoding import check_decoding
from timed import Case, run_case
from workloads import log_normal

# What is compared, a case and its peer, the figure, and the goal for their ratio.
GOALS = [
    ("int4 chats with 2 workers: pace", "stock-chats", "chats", "step_ms", "at least 0.95"),
    ("documents: pace", "documents", "stock-documents", "trained_tokens_per_s", "at least 8"),
    ("fitted documents: pace", "fitted", "stock-documents", "trained_tokens_per_s", "at least 8"),
    ("128,000 tokens: GPU memory", "long", "stock-chats", "peak_gb", "about 1"),
]


def rounds_of(scale: synthetic.Scale) -> list[list[Case]]:
    """The cases of a round fit on the GPU together."""
    tokens = scale.tokens
    lengths = [max(tokens(len(ids)), 4) for ids in log_normal("chats", 48, 1480).prompts] * 9
    chats = [(length // 4, length - length // 4) for length in lengths]
    document, batch = (tokens(32000), tokens(1000)), tokens(8192)
    whole = sum(document) + -sum(document) % 128
    int4 = {"dtype": "int4", "max_seq_len": 131072}
    windows = int4 | {"window": tokens(2048)}
    return [
        [
            Case("stock-chats", chats, batch, 12, 36),
            Case("chats", chats, batch, 2, 36, int4),
            Case("documents", [document] * 60, batch, 2, 20, windows),
        ],
        [
            Case("stock-documents", [document] * 44, whole, 12, 8),
            Case("fitted", [document] * 90, tokens(9216), 2, 20, windows),  # three windows a batch
        ],
        [Case("long", [(0, tokens(128000))], batch, 2, None, int4)],
    ]


class Trainer:
    """The driver's end of a case's process."""

    def __init__(self, case: Case, scale: synthetic.Scale, work: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self._log = case.name, work / f"{case.name}.log"
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=run_case, args=(case, scale, work, theirs))
        self.process.start()
        theirs.close()

    def go(self) -> None:
        with contextlib.suppress(OSError):  # `answer` reports a process that has died
            self._pipe.send("go")

    def answer(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            return {"error": self._log.read_text(errors="replace")[-3000:]}


def take_turns(trainers: list[Trainer]) -> Any:
    """Yield each trainer's name and result."""
    for trainer in trainers:
        trainer.go()
    for trainer in trainers:
        trainer.answer(), trainer.answer()  # it is built, and it has compiled
    for trainer in trainers:
        trainer.go()
        yield trainer.name, trainer.answer()
        trainer.process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work-dir", type=Path)
    parser.add_argument("--scale", choices=synthetic.SCALES, default="8B")
    args = parser.parse_args()
    scale, started, results = synthetic.SCALES[args.scale], time.monotonic(), {}

    def report(**facts: Any) -> None:
        print(json.dumps(facts | {"at_s": round(time.monotonic() - started)}), flush=True)

    os.environ["TQDM_DISABLE"] = "1"
    with contextlib.ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.work_dir))).absolute()
        synthetic.write_model(work / "model", scale)
        rounds = [[Trainer(case, scale, work) for case in cases] for cases in rounds_of(scale)]
        for trainer in (trainer for trainers in rounds for trainer in trainers):
            stack.callback(trainer.process.kill)
        try:
            agrees = check_decoding(work, scale)
            report(device=synthetic.DEVICE, decodes_as_the_cpu=agrees)
        except RuntimeError as error:  # the trainers' results are still worth having
            agrees = {"all": False}
            report(device=synthetic.DEVICE, error=repr(error))
        for trainers in rounds:
            for name, result in take_turns(trainers):
                results[name] = result
                report(case=name, **result)
                for what, one, other, figure, goal in GOALS:
                    pair = [results.get(each, {}).get(figure) for each in (one, other)]
                    if name in (one, other) and all(pair):
                        report(ratio=what, value=round(pair[0] / pair[1], 3), goal=goal)
    return int(not all(agrees.values()) or any("error" in each for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
