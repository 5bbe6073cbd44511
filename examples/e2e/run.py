"""From prompts to a drafter that is accepted, on a CPU. The same line again resumes.

The target writes the conversations, vLLM dumps them, and speculators' trainer fits EAGLE-3
drafters: on the right states, on layers that are off by one, and on the wrong norm. All are then
scored on the right states of held-out conversations, beside an untrained drafter.
"""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import prompts

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.servers import serve as start_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RIGHT = "2,15,27"
WRONG = "1,14,26"  # what taking ModelOpt's ids for speculators' gives
CAPTURE = ["--layers", f"{RIGHT},{WRONG}"]
DRAFTERS = ("untrained", "trained", "trained-on-wrong-layers", "trained-on-wrong-norm")
HERE = Path(__file__).parent
HSDUMP = [sys.executable, "-m", "hsdump"]


def call(*command: object, log: Path | None = None) -> None:
    words = list(map(str, command))
    print("$", shlex.join(words), file=sys.stderr, flush=True)
    with log.open("a") if log else contextlib.nullcontext() as sink:
        status = subprocess.call(words, stdout=sink or sys.stderr, stderr=sink)
    if status:
        sys.exit(f"That command failed with status {status}" + (f": see {log}" if log else ""))


def generate_and_dump(work: Path, args: argparse.Namespace) -> None:
    splits = {"train": prompts.TRAINING_TOPICS, "held-out": prompts.HELD_OUT_TOPICS}
    flags = *CAPTURE, "--dtype", "float32", "--max-model-len", 256
    print(f"Starting vLLM; its log is {work / 'vllm.log'}", file=sys.stderr)
    with start_server(MODEL, *flags, log_file=work / "vllm.log") as vllm:
        server = ["--model", MODEL, "--base-url", vllm.url]
        for name, topics in splits.items():
            asked, answered = work / f"{name}-prompts.jsonl", work / f"{name}.jsonl"
            if not asked.exists():
                rows = prompts.rows(topics[: args.topics])
                asked.write_text("".join(json.dumps(row) + "\n" for row in rows))
            greedy = ["--temperature", 0, "--max-tokens", args.max_tokens, "--max-inflight", 128]
            call(*HSDUMP, "generate", *server, "-i", asked, "-o", answered, *greedy, "--keep-order")
            files = ["--input-file", answered, "--output-dir", work / f"{name}-shards"]
            files += ["--channel-dir", vllm.channel_dir]
            layers = CAPTURE if name == "train" else ["--layers", RIGHT]
            call(*HSDUMP, "run", *server, *files, *layers, "--max-seq-len", 256)


def train(work: Path, name: str, args: argparse.Namespace) -> None:
    layers = WRONG if name == "trained-on-wrong-layers" else RIGHT
    flags = ["--target-layer-ids", *layers.split(","), "--save-path", work / name]
    flags += ["--draft-vocab-size", args.draft_vocab_size, "--epochs", args.epochs]
    flags += ["--ttt-steps", 1, "--train-data-ratio", 0.98, "--log-freq", 20, "--log-dir", work]
    flags += ["--dry-run"] if name == "untrained" else []
    mistaken = [sys.executable, HERE / "wrong_norm.py"]
    program = mistaken if name == "trained-on-wrong-norm" else HSDUMP
    dump, log = work / "train-shards", work / f"{name}.log"
    call(*program, "train", "speculators", dump, "--", *flags, log=log)


def checkpoint(work: Path, name: str, args: argparse.Namespace) -> Path:
    return work / name if name == "untrained" else work / name / str(args.epochs - 1)


def serve(work: Path, args: argparse.Namespace) -> str:
    result, log = work / "served.json", work / "served.log"
    if not result.exists():
        given = MODEL, checkpoint(work, "trained", args), work / "held-out.jsonl", result
        try:
            call(sys.executable, HERE / "serve_drafter.py", *given, log=log)
        except SystemExit:
            return f"This build of vLLM could not serve the drafter: see {log}"
    served = json.loads(result.read_text())
    return (
        f"Served in vLLM, it had {served['acceptance']:.1%} of {served['drafted']:,} draft tokens "
        f"accepted. {served['same_replies']} of {served['replies']} replies were unchanged."
    )


def report(work: Path, args: argparse.Namespace) -> bool:
    os.environ.setdefault("LOGURU_LEVEL", "ERROR")  # speculators logs every file that it opens
    from acceptance import first_token_acceptance

    held_out = work / "held-out-shards"
    scores = {n: first_token_acceptance(checkpoint(work, n, args), held_out) for n in DRAFTERS}
    (work / "acceptance.json").write_text(json.dumps(scores, indent=2))
    print("| Drafter | First-token acceptance | 95% interval |\n| --- | --- | --- |")
    for name, score in scores.items():
        low, high = score["interval"]
        print(f"| {name} | {score['acceptance']:.1%} | {low:.1%} to {high:.1%} |")
    trained = scores["trained"]
    print(
        f"{trained['drafted']:,} held-out tokens, {trained['in_vocabulary']:.1%} of them in the "
        "draft vocabulary.",
        flush=True,
    )
    return trained["interval"][0] > scores["untrained"]["interval"][1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, default=Path("out/e2e"))
    parser.add_argument("--topics", type=int, help="Use only this many, as a trial.")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--draft-vocab-size", type=int, default=2048)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    work = vars(args).pop("work_dir").absolute()
    work.mkdir(parents=True, exist_ok=True)
    settings = work / "settings.json"
    if settings.exists() and json.loads(settings.read_text()) != vars(args):
        sys.exit(f"{work} was begun with other settings ({settings}): use another --work-dir")
    settings.write_text(json.dumps(vars(args)))
    stages = {
        "dump": lambda: generate_and_dump(work, args),
        "verify": lambda: call(*HSDUMP, "verify", work / "train-shards", "--reference"),
        **{name: lambda name=name: train(work, name, args) for name in DRAFTERS},
    }
    for name, stage in stages.items():
        if not (done := work / f"{name}.done").exists():
            stage()
            done.touch()
    learned = report(work, args)
    print(serve(work, args))
    if not learned:
        print("The trained drafter is no better than the untrained one.", file=sys.stderr)
    return 0 if learned else 1


if __name__ == "__main__":
    sys.exit(main())
