"""A whole job on a real model, with public commands alone: from prompts to a scored drafter.

    python benchmarks/whole_job.py HuggingFaceTB/SmolLM2-1.7B-Instruct --input-file prompts.jsonl

The model answers the prompts, speculators trains an EAGLE-3 drafter on the dump, and `hsdump score
--speed` serves it on the conversations that it validated on. A copy with the wrong layers is scored
too, and must fail the proof of the round. Each step's output is shown as it comes, and its time
includes start-up. The same line resumes, and repeats no step that has ended.
"""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "e2e"))

import prompts
from run import HSDUMP, call, proofs_are_right, report, score, with_wrong_layers, write_prompts


def steps(work: Path, args: argparse.Namespace) -> dict[str, Callable[[], object]]:
    dump, right, wrong = work / "dump", work / "right", work / "wrong-layers"
    length, vllm = ["--max-tokens", args.max_tokens], ["--", *args.vllm_args]
    files = args.input_file or [write_prompts(work / "prompts.jsonl", prompts.TRAINING_TOPICS)]
    running = ["--model", args.model, "--output-dir", dump, "--regenerate", "--temperature", 0.6]
    running += [word for file in files for word in ("--input-file", file)]
    running += ["--dismiss", "loop", *length, *args.run_flags, *vllm]
    training = ["--save-path", right, "--log-dir", work, "--epochs", 3, *args.train_flags]
    speed = ["--speed", "--concurrency", args.concurrency]
    scoring = [*length, *args.score_flags, *vllm]
    return {
        "Regenerate and dump": lambda: call(*HSDUMP, "run", *running),
        "Train": lambda: call(*HSDUMP, "train", "speculators", dump, "--", *training),
        "Score, with --speed": lambda: score(work / "right.json", right, *speed, *scoring),
        "Score with the wrong layers": lambda: score(
            work / "wrong-layers.json", with_wrong_layers(right / "servable", wrong), *scoring
        ),
    }


def timed(work: Path, args: argparse.Namespace) -> dict[str, float]:
    """Run the steps that have not ended yet, and return the seconds of all."""
    path = work / "seconds.json"
    seconds = json.loads(path.read_text()) if path.exists() else {}
    for name, step in steps(work, args).items():
        if name not in seconds:
            began_at = time.monotonic()
            step()
            seconds[name] = time.monotonic() - began_at
            path.write_text(json.dumps(seconds))
    return seconds


def report_speed(result: dict) -> None:
    print("\n| Requests at a time | Tokens/s with the drafter | Without it | Speedup |")
    print("| --- | --- | --- | --- |")
    for count, each in result["tokens_per_second"].items():
        speeds = f"{each['with_drafter']:,.0f} | {each['without_drafter']:,.0f}"
        print(f"| {count} | {speeds} | {result['speedup'][count]:.2f} |")
    print("\nTokens in the KV cache:", result["kv_cache_tokens"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("vllm_args", nargs="*", help="After --, for every server.")
    parser.add_argument("--input-file", action="append", help="By default, those of examples/e2e.")
    parser.add_argument("--work-dir", type=Path, default=Path("out/whole-job"))
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--concurrency", default="1,16,256")
    for name in "run", "train", "score":
        about = f"Further flags, quoted: --{name}-flags='...'."
        parser.add_argument(f"--{name}-flags", type=shlex.split, default=[], help=about)
    args = parser.parse_intermixed_args()
    work = args.work_dir.absolute() / Path(args.model).name
    work.mkdir(parents=True, exist_ok=True)

    seconds = timed(work, args)
    print("| Step | Seconds |\n| --- | --- |")
    print(*(f"| {name} | {value:.0f} |" for name, value in seconds.items()), "", sep="\n")
    names = "right", "wrong-layers"
    scores = {name: json.loads((work / f"{name}.json").read_bytes()) for name in names}
    report(scores)
    report_speed(scores["right"])
    return 0 if proofs_are_right(*scores.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
