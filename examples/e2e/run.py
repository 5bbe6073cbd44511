"""From prompts to a drafter that vLLM serves, on a CPU. The same line again resumes.

The target answers the prompts, vLLM dumps the replies, speculators trains an EAGLE-3 drafter, and
`hsdump score` serves it on prompts of other topics. A copy that is served with the wrong layers is
scored too, and must fail the proof of the round.
"""

import argparse
import contextlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import prompts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HSDUMP = [sys.executable, "-m", "hsdump"]
FLOAT32 = ["--dtype", "float32"]  # vLLM's flag; most CPUs are far slower in bf16


def call(*command: object, log: Path | None = None) -> None:
    words = _announce(command)
    with log.open("a") if log else contextlib.nullcontext() as sink:
        status = subprocess.call(words, stdout=sink or sys.stderr, stderr=sink)
    if status:
        sys.exit(f"That command failed with status {status}" + (f": see {log}" if log else ""))


def score(result: Path, *arguments: object) -> dict:
    """Run `hsdump score`, unless `result` has its outcome. A proof that fails is an outcome too."""
    if not result.exists():
        words = _announce([*HSDUMP, "score", "--json", *arguments])
        done = subprocess.run(words, stdout=subprocess.PIPE)
        if not done.stdout:
            sys.exit(f"That command failed with status {done.returncode}")
        result.write_bytes(done.stdout)
    return json.loads(result.read_bytes())


def _announce(command) -> list[str]:
    words = list(map(str, command))
    print("$", shlex.join(words), file=sys.stderr, flush=True)
    return words


def write_prompts(path: Path, topics: tuple[str, ...]) -> Path:
    if not path.exists():
        path.write_text("".join(json.dumps(row) + "\n" for row in prompts.rows(topics)))
    return path


def regenerate_and_dump(model: str, asked: Path, dump: Path, *flags: object) -> None:
    own = ["--model", model, "--input-file", asked, "--output-dir", dump, "--max-seq-len", 256]
    own += ["--regenerate", "--temperature", 0, "--max-inflight", 128, "--dismiss", "loop"]
    call(*HSDUMP, "run", *own, *flags)


def train(dump: Path, output: Path, *flags: object) -> None:
    own = ["--save-path", output, "--log-dir", output.parent, "--train-data-ratio", 0.98]
    own += ["--total-seq-len", 256]  # the default is for a GPU
    if not (output / "servable").exists():
        log = output.with_suffix(".log")
        call(*HSDUMP, "train", "speculators", dump, "--", *own, *flags, log=log)


def with_wrong_layers(servable: Path, folder: Path) -> Path:
    """Copy a drafter, and give it the ids that SpecForge and ModelOpt have for its layers."""
    shutil.copytree(servable, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_bytes())
    name = "eagle_aux_hidden_state_layer_ids"
    config[name] = [layer - 1 for layer in config[name]]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def report(scores: dict[str, dict]) -> None:
    print("| Drafter | Accepted length | 95% interval | Rounds that differ | Proof |")
    print("| --- | --- | --- | --- | --- |")
    for name, each in scores.items():
        proof, interval = each["proof"], "{:.2f} to {:.2f}".format(*each["interval"])
        differing = f"{proof['rounds_that_differ']} of {proof['rounds']}" if proof["rounds"] else ""
        outcome = ": ".join(filter(None, [proof["status"], proof["reason"]]))
        print(f"| {name} | {each['served_length']:.2f} | {interval} | {differing} | {outcome} |")


def proofs_are_right(right: dict, wrong_layers: dict) -> bool:
    return (right["proof"]["status"], wrong_layers["proof"]["setting"]) == ("passed", "layers")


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

    asked = write_prompts(work / "prompts.jsonl", prompts.TRAINING_TOPICS[: args.topics])
    held_out = write_prompts(work / "held-out.jsonl", prompts.HELD_OUT_TOPICS[: args.topics])
    dump, length = work / "dump", ["--max-tokens", args.max_tokens]
    regenerate_and_dump(MODEL, asked, dump, *length, "--", *FLOAT32)
    flags = ["--draft-vocab-size", args.draft_vocab_size, "--epochs", args.epochs, "--ttt-steps", 1]
    train(dump, work / "right", *flags)
    with_wrong_layers(work / "right" / "servable", work / "wrong-layers")

    flags = ["--input-file", held_out, *length, "--num-speculative-tokens", 3]
    flags += ["--engine", "transformers", "--", *FLOAT32]
    names = "right", "wrong-layers"
    scores = {name: score(work / f"{name}.json", work / name, *flags) for name in names}
    report(scores)
    return 0 if proofs_are_right(*scores.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
