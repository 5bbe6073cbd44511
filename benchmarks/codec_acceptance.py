"""What a lossy --dtype costs a drafter: train on stored states, and score it in vLLM.

    python benchmarks/codec_acceptance.py MODEL --work-dir out/codecs

The target answers the prompts of examples/e2e greedily on vLLM. For each seed, speculators trains
an EAGLE-3 drafter on the bf16 dump, and another on its export to each --dtypes. The same line
resumes, and more --seeds add to it.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "e2e"))

import prompts
from run import FLOAT32, HSDUMP, call, regenerate_and_dump, score, train, write_prompts

EXACT, LENGTH = "bf16", ("--max-tokens", 64)


def make_dumps(work: Path, args: argparse.Namespace) -> None:
    asked = write_prompts(work / "prompts.jsonl", prompts.TRAINING_TOPICS)
    flags = "--dtype", EXACT, *LENGTH, "--", *FLOAT32, *args.vllm_args
    regenerate_and_dump(args.model, asked, work / EXACT, *flags)
    for dtype in args.dtypes:
        flags = "--format", "shards", "--dtype", dtype, "--output-dir", work / dtype
        call(*HSDUMP, "export", work / EXACT, *flags)


def accepted(work: Path, dtype: str, seed: int, args: argparse.Namespace) -> list[float]:
    """Train a drafter, and return the percentage of rounds that accept each of its drafts."""
    folder = work / f"{dtype}-seed{seed}-{args.epochs}x{args.steps}"
    flags = ["--seed", seed, "--epochs", args.epochs, "--ttt-steps", args.steps]
    train(work / dtype, folder, *flags, "--draft-vocab-size", args.draft_vocab_size)
    held_out = write_prompts(work / "held-out.jsonl", prompts.HELD_OUT_TOPICS)
    flags = ["--input-file", held_out, *LENGTH, "--skip-proofs", "--", *FLOAT32, *args.vllm_args]
    result = score(folder.with_suffix(".json"), folder, *flags)
    return [100 * position["accepted"] for position in result["by_position"]]


def report(scores: dict[str, np.ndarray]) -> None:
    """`scores` are [seeds, steps]. Drafters of one seed have the same start and the same order."""
    steps = [f"Draft {number + 1}" for number in range(scores[EXACT].shape[1])]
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
    parser.add_argument("--draft-vocab-size", type=int, default=2048)
    args = parser.parse_intermixed_args()
    work = args.work_dir.absolute() / Path(args.model).name
    work.mkdir(parents=True, exist_ok=True)
    make_dumps(work, args)
    names = [EXACT, *args.dtypes]
    found = [[accepted(work, name, seed, args) for name in names] for seed in range(args.seeds)]
    report(dict(zip(names, np.array(found).swapaxes(0, 1), strict=True)))


if __name__ == "__main__":
    main()
