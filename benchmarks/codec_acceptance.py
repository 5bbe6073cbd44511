"""What a lossy --dtype costs a drafter: train on stored states, and score on exact ones.

    python benchmarks/codec_acceptance.py MODEL --work-dir out/codecs

The target answers the prompts of examples/e2e greedily on vLLM. For each seed, speculators trains
an EAGLE-3 drafter on the bf16 dump, and another on its export to each --dtypes. The same line
resumes, and more --seeds add to it.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "e2e"))

import prompts
from run import HSDUMP, call

EXACT = "bf16"


def make_dumps(work: Path, args: argparse.Namespace) -> None:
    rows = prompts.rows(prompts.TRAINING_TOPICS + prompts.HELD_OUT_TOPICS)
    held_out = {row["id"] for row in prompts.rows(prompts.HELD_OUT_TOPICS)}
    asked, dump = work / "prompts.jsonl", work / "dump"
    if not asked.exists():
        asked.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", args.model, "--input-file", asked, "--output-dir", dump, "--dtype", EXACT]
    flags += ["--regenerate", "--temperature", 0, "--max-tokens", 64, "--max-seq-len", 256]
    call(*HSDUMP, "run", *flags, "--max-inflight", 128, "--", "--dtype", "float32", *args.vllm_args)
    for name, others in (EXACT, held_out), ("held-out", {row["id"] for row in rows} - held_out):
        (listed := work / f"not-{name}.txt").write_text("\n".join(sorted(others)))
        call(*HSDUMP, "select", dump, "--exclude-ids", listed, "--output-dir", work / name)
    for dtype in args.dtypes:
        flags = ["--format", "shards", "--dtype", dtype, "--output-dir", work / dtype]
        call(*HSDUMP, "export", work / EXACT, *flags)


def score(work: Path, dtype: str, seed: int, args: argparse.Namespace) -> list[float]:
    folder = work / f"{dtype}-seed{seed}-{args.epochs}x{args.steps}"
    result = folder.with_suffix(".json")
    if not result.exists():
        flags = ["--save-path", folder, "--log-dir", work, "--seed", seed, "--epochs", args.epochs]
        flags += ["--ttt-steps", args.steps, "--draft-vocab-size", 2048, "--train-data-ratio", 0.98]
        log = folder.with_suffix(".log")
        call(*HSDUMP, "train", "speculators", work / dtype, "--", *flags, log=log)
        os.environ.setdefault("LOGURU_LEVEL", "ERROR")  # speculators logs every file that it opens
        from acceptance import acceptance_by_step

        last = folder / str(args.epochs - 1)
        result.write_text(json.dumps(acceptance_by_step(last, work / "held-out", args.steps)))
    return [100 * step["acceptance"] for step in json.loads(result.read_text())]


def report(scores: dict[str, np.ndarray]) -> None:
    """`scores` are [seeds, steps]. Drafters of one seed have the same start and the same order."""
    steps = [f"Step {number + 1}" for number in range(scores[EXACT].shape[1])]
    print(f"| Accepted, in % | {' | '.join(steps)} |\n{'| --- ' * (len(steps) + 1)}|")
    gaps = {
        f"{name} less {EXACT}": s - scores[EXACT] for name, s in scores.items() if name != EXACT
    }
    for name, values in (scores | gaps).items():
        cells = (f"{v.mean():.1f} ({v.min():.1f} to {v.max():.1f})" for v in values.T)
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("vllm_args", nargs="*", help="After --.")
    parser.add_argument("--work-dir", type=Path, default=Path("out/codecs"))
    parser.add_argument("--dtypes", nargs="+", default=["int4"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_intermixed_args()
    work = args.work_dir.absolute() / Path(args.model).name
    work.mkdir(parents=True, exist_ok=True)
    make_dumps(work, args)
    names = [EXACT, *args.dtypes]
    found = [[score(work, name, seed, args) for name in names] for seed in range(args.seeds)]
    report(dict(zip(names, np.array(found).swapaxes(0, 1), strict=True)))


if __name__ == "__main__":
    main()
