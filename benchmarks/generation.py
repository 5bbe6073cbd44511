"""Output tokens/s of `hsdump generate` and `hsdump batch`, against in-process `LLM.generate`.

    python benchmarks/generation.py --model Qwen/Qwen3-8B --out generation.json

Only the model's config.json and tokenizer are read; the weights are random. The engine and the
server start side by side with the same settings, and are timed in turn on the same prompts and
sampling. The peer gets its prompts already tokenized and writes no file.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import hsdump
from hsdump.engines.vllm.command import cpu_build, serve_environment
from hsdump.jobs.generate.options import NO_PENALTIES, PLAIN_SAMPLING

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.servers import launch

PEER = "LLM.generate"
SAMPLING = PLAIN_SAMPLING | NO_PENALTIES
WORDS = "explain why the river of a small city changes when people write about light in winter"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--seconds", type=float, default=16, help="About how long one timing takes."
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--budget", type=float, default=230, help="Seconds for all the timings.")
    parser.add_argument("--max-num-seqs", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=320)
    parser.add_argument("--kv-gib", type=float, default=16, help="Each engine's KV cache.")
    return parser.parse_args()


def engine_settings(args):
    return {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "max_model_len": 1024,
        "max_num_seqs": args.max_num_seqs,
        "max_num_batched_tokens": 1024 if cpu_build() else 8192,
        "kv_cache_memory_bytes": int(args.kv_gib * 2**30),
        "gpu_memory_utilization": 0.05,
        "generation_config": "vllm",
    }


def server(args, log_file):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in engine_settings(args).items()]
    return launch(args.model, *flags, "--no-enable-prefix-caching", plugin=False, log_file=log_file)


class Contenders:
    """Each takes the prompts of `load`, and returns its tokens, seconds and whole-call seconds."""

    def __init__(self, args, llm, url, folder):
        self.args, self.llm, self.folder = args, llm, folder
        self.common = {"base_url": url, "output_file": folder / "out.jsonl", "overwrite": True}

    def by_name(self):
        return {
            PEER: self.in_process,
            "generate": self.generate,
            "batch (completions)": lambda: self.batch("completions"),
            "batch (chat)": lambda: self.batch("chat"),
        }

    def load(self, count, max_tokens):
        rng, tokenizer = random.Random(0), self.llm.get_tokenizer()
        texts = [" ".join(rng.choices(WORDS.split(), k=rng.randint(20, 80))) for _ in range(count)]
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        self.ids = [tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
        self.sampling = SAMPLING | {"max_tokens": max_tokens}
        self.write("generate", [{"id": at, "messages": chat} for at, chat in enumerate(chats)])
        for name, url, bodies in (
            ("completions", "/v1/completions", [{"prompt": ids} for ids in self.ids]),
            ("chat", "/v1/chat/completions", [{"messages": chat} for chat in chats]),
        ):
            rows = [
                {"custom_id": str(at), "method": "POST", "url": url, "body": body | self.sampling}
                for at, body in enumerate(bodies)
            ]
            self.write(name, rows)

    def write(self, name, rows):
        (self.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def in_process(self):
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": ids} for ids in self.ids]
        started = time.perf_counter()
        results = self.llm.generate(prompts, SamplingParams(**self.sampling), use_tqdm=False)
        seconds = time.perf_counter() - started
        return sum(len(result.outputs[0].token_ids) for result in results), seconds, seconds

    def generate(self):
        config = hsdump.GenerateConfig(
            input_file=self.folder / "generate.jsonl",
            model=self.args.model,
            max_tokens=self.sampling["max_tokens"],
            **self.common,
        )
        return self.timed(hsdump.generate, config)

    def batch(self, name):
        config = hsdump.BatchConfig(input_file=self.folder / f"{name}.jsonl", **self.common)
        return self.timed(hsdump.batch, config)

    def timed(self, command, config):
        """A summary's seconds run from the first row read to the last row written."""
        started = time.perf_counter()
        summary = command(config)
        whole = time.perf_counter() - started
        if summary.done != len(self.ids) or summary.counts.get("error_rows"):
            raise SystemExit(f"Not every row was answered: {summary}")
        return summary.gen_tokens, summary.seconds, whole


def measure(args, contenders, facts):
    started = time.perf_counter()
    contenders.load(args.max_num_seqs, args.max_tokens)
    waves = max(1, round(args.seconds / contenders.in_process()[1]))
    contenders.load(waves * args.max_num_seqs, args.max_tokens)
    facts |= {"prompts": len(contenders.ids), "prompt_tokens": sum(map(len, contenders.ids))}
    runs = {name: [] for name in contenders.by_name()}
    for _ in range(args.repeats):
        round_started = time.perf_counter()
        for name, run in contenders.by_name().items():
            tokens, seconds, whole = run()
            runs[name].append({"tokens": tokens, "seconds": seconds, "whole_call_seconds": whole})
        rates = {
            name: statistics.median(run["tokens"] / run["seconds"] for run in timings)
            for name, timings in runs.items()
        }
        ratios = {name: rate / rates[PEER] for name, rate in rates.items()}
        report = facts | {"tokens_per_s": rates, "ratio": ratios, "runs": runs}
        args.out.write_text(json.dumps(report, indent=2) + "\n")
        if 2 * time.perf_counter() - round_started - started > args.budget:
            break
    for name, rate in rates.items():
        print(f"{name:20} {rate:9,.0f} tokens/s  {ratios[name]:.3f}  ({len(runs[name])} runs)")


@contextlib.contextmanager
def in_process(args):
    import vllm

    llm = vllm.LLM(
        args.model, enforce_eager=cpu_build(), enable_prefix_caching=False, **engine_settings(args)
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()  # else Python waits for that process at exit


def main():
    args = parse_arguments()
    os.environ.update(serve_environment(["--kv-cache-memory-bytes", "set"]))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        server(args, args.out.with_suffix(".server.log")) as launched,
        in_process(args) as llm,
    ):
        import torch
        import vllm

        contenders = Contenders(args, llm, launched.wait().url, Path(folder))
        contenders.load(args.max_num_seqs, 8)
        for warm_up in contenders.by_name().values():
            warm_up()
        device = "CPU" if cpu_build() else torch.cuda.get_device_name()
        facts = {"device": device, "vllm": vllm.__version__, "model": args.model}
        sampling = SAMPLING | {"max_tokens": args.max_tokens}
        measure(args, contenders, facts | {"engine": engine_settings(args), "sampling": sampling})


if __name__ == "__main__":
    main()
