"""Output tokens/s of `hsdump generate`, beside the best of a sweep of in-process `LLM.generate`.

    python benchmarks/generation.py [--small-model FOLDER] [--scale 1 --seconds 290]

The large model has random weights, and the small one's tokenizer. All engines start side by side on
one GPU, so each is told its share of the memory. hsdump gets no other flag: it chooses its servers
and its concurrency itself. The engines are then timed one at a time, on the same prompts, with the
same sampling. hsdump's time has the template, HTTP, its commits and its output file. The peer gets
its prompts tokenized, and writes nothing. Neither time has start-up or planning. Each pass
also prints the load of the GPU, of the processes and of the servers, which shows what limits it.
"""

import argparse
import asyncio
import contextlib
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import generation_peer
import hsdump
from generation_meter import cpu_load, gpu_load, server_load
from hsdump.engines.vllm.command import cpu_build, serve_environment
from hsdump.engines.vllm.owned import open_servers
from hsdump.jobs.generate.generate import GenerateStage, input_sources
from hsdump.jobs.stopping import Stop

sys.path.insert(0, str(Path(__file__).parent / "throughput"))

from workloads import SHAPES, write_model

WORDS = "explain why the river of a small city changes when people write about light in winter"
LONGEST = 4000


@dataclass(frozen=True)
class Case:
    model: str
    rows: int  # at --scale 1
    words: int  # in a prompt, which the template adds about 30 tokens to
    reply: int | None  # None: log-normal lengths with a median of 600, up to LONGEST
    sweep: tuple[int, ...]  # the likeliest first, since --seconds may cut it short


CASES = {
    "small": Case("small", 4096, 20, 128, (512, 1024, 256)),
    "600": Case("large", 256, 170, 600, (192, 128, 256, 80)),
    "mixed": Case("large", 192, 170, None, (192, 128, 80, 256)),
}
# For each model: the GiB of KV cache, the context, and the most requests that its cache can use.
MEMORY = {"small": (4.25, 1024, 1024), "large": (9, LONGEST + 512, 256)}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--large", default="8B", help=f"{' or '.join(SHAPES)}, or a config.json.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=4, help="Multiplies the rows.")
    parser.add_argument(
        "--seconds", type=float, default=3000, help="Cut the sweeps to end by then."
    )
    parser.add_argument("--cache-scale", type=float, default=1, help="Multiplies the KV caches.")
    parser.add_argument("--out", type=Path, default=Path("out/generation.json"))
    return parser.parse_args()


class Contest:
    """One model's two contenders."""

    def __init__(self, name, model, tokenizer, args, folder):
        self.name, self.model, self.tokenizer, self.folder = name, str(model), tokenizer, folder
        self.device = None
        gib, context, self.most_running = MEMORY[name]
        cache = int(gib * args.cache_scale * 2**30)
        self.settings = {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.02}
        self.settings["max_model_len"] = context
        if name == "large":  # a smaller --max-num-seqs only leaves memory to the other engines
            self.settings |= {"load_format": "dummy", "max_num_seqs": self.most_running}
        self.logs = args.out.with_suffix(".logs").absolute()
        self.logs.mkdir(parents=True, exist_ok=True)

    async def start(self, stack):
        settings = {"max_num_seqs": self.most_running, "enforce_eager": cpu_build()} | self.settings
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = theirs, self.model, settings, self.logs / f"peer-{self.name}.log"
        peer = context.Process(target=generation_peer.serve, args=arguments)
        peer.start()
        theirs.close()
        stack.callback(kill_group, peer)
        stage = self.stage("start", [("Hello", 1)])
        opening = open_servers(stage.servers, lambda: stage.own_servers(None))
        self.servers = await stack.enter_async_context(opening)
        starts = (server.start() for server in self.servers)
        self.device, *_ = await asyncio.gather(asyncio.to_thread(self.pipe.recv), *starts)

    def stage(self, name, prompts):
        source, output = (self.folder / f"{self.name}-{name}{end}.jsonl" for end in ("", "-out"))
        rows = (
            {"id": n, "prompt": text, "max_tokens": most} for n, (text, most) in enumerate(prompts)
        )
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in self.settings.items()]
        config = hsdump.GenerateConfig(
            model=self.model, input_file=source, output_file=output, vllm_args=flags
        )
        stage = GenerateStage.open(config, input_sources(config), self.logs / self.name)
        self.sampling = stage.answerer.sampling
        return stage

    async def time_hsdump(self, name, prompts):
        stage = self.stage(name, prompts)
        drive = await stage.open_driver(self.servers, Stop(grace=0))
        load = {}
        async with server_load(load, stage.endpoints):
            with gpu_load(load), cpu_load(load):
                started = time.perf_counter()
                await drive(stage.units)
                summary = stage.finish()
                seconds = time.perf_counter() - started
        stage.progress.close()
        if summary.finished != len(prompts):
            raise RuntimeError(f"not every row was answered: {summary}")
        return summary.gen_tokens, seconds, load

    async def time_peer(self, prompts, concurrency):
        chats = [[{"role": "user", "content": text}] for text, _ in prompts]
        texts = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=False
        )
        ids = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        given = [(tokens, most) for tokens, (_, most) in zip(ids, prompts, strict=True)]
        load = {}
        with gpu_load(load), cpu_load(load):
            self.pipe.send((given, self.sampling, concurrency))
            tokens, seconds = await asyncio.to_thread(self.pipe.recv)
        return tokens, seconds, load

    async def warm_up(self, count):
        prompts = make_prompts(Case(self.name, count, 20, 8, ()), 1, seed=1)
        await asyncio.gather(self.time_hsdump("warm-up", prompts), self.time_peer(prompts, 256))


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def make_prompts(case, scale, seed=0):
    """Return each prompt's text, and the most tokens of its reply."""
    rng, count = random.Random(f"{case} {seed}"), max(round(case.rows * scale), 1)
    spread = (NormalDist(0, 0.9).inv_cdf((n + 0.5) / count) for n in range(count))
    lengths = [case.reply or min(max(round(600 * math.exp(z)), 16), LONGEST) for z in spread]
    rng.shuffle(lengths)
    return [(" ".join(rng.choices(WORDS.split(), k=case.words)), most) for most in lengths]


async def measure(args, contests, deadline):
    """Time hsdump in each case, then the sweeps' first points, then their second, and so on."""
    report = {name: {"peer": {}, "load": {}} for name in args.cases}
    prompts = {name: make_prompts(CASES[name], args.scale) for name in args.cases}
    runs = [(0, name, None) for name in args.cases]
    runs += [(n, name, at) for name in args.cases for n, at in enumerate(CASES[name].sweep)]
    took = {}
    for turn, name, concurrency in sorted(
        runs, key=lambda run: (run[0], list(CASES).index(run[1]))
    ):
        contest, result = contests[CASES[name].model], report[name]
        if turn and time.monotonic() + took.get(name, 0) > deadline:
            result.setdefault("left_out", []).append(concurrency)
            continue
        with reporting_errors():
            if concurrency:
                tokens, took[name], load = await contest.time_peer(prompts[name], concurrency)
                result["peer"][concurrency] = round(tokens / took[name])
            else:
                tokens, took[name], load = await contest.time_hsdump(name, prompts[name])
                result |= {"hsdump": round(tokens / took[name]), "servers": len(contest.servers)}
                result |= {"rows": len(prompts[name]), "tokens": tokens, "device": contest.device}
            result["load"][concurrency or "hsdump"] = load
            speed = f"{tokens / took[name]:,.0f} tokens/s for {took[name]:.1f} s"
            print(f"{name}, {concurrency or 'hsdump'}: {speed}; {json.dumps(load)}", flush=True)
        if result["peer"] and "hsdump" in result:
            result["ratio"] = round(result["hsdump"] / max(result["peer"].values()), 3)
        args.out.write_text(json.dumps(report, indent=2) + "\n")
    return report


@contextlib.contextmanager
def reporting_errors():
    """One engine's fault must not cost the other model's figures."""
    try:
        yield
    except Exception:
        traceback.print_exc(limit=-2)


async def main(args):
    started = time.monotonic()
    os.environ.update(serve_environment(["--kv-cache-memory-bytes", "set"]))
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.small_model)
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        large = write_model(folder / "large", args.large if args.large in SHAPES else "8B")
        if args.large not in SHAPES:
            (large / "config.json").write_bytes(Path(args.large).read_bytes())
        tokenizer.save_pretrained(large)
        models = {"large": large, "small": args.small_model}
        needed = [name for name in models if any(CASES[c].model == name for c in args.cases)]
        contests = {name: Contest(name, models[name], tokenizer, args, folder) for name in needed}

        async def start(contest):
            with reporting_errors():
                await contest.start(stack)
                await contest.warm_up(max(round(192 * min(args.scale, 1)), 2))
                print(f"{contest.name}: ready after {time.monotonic() - started:.0f} s", flush=True)

        await asyncio.gather(*map(start, contests.values()))
        report = await measure(args, contests, started + args.seconds)
    print(f"\n{'Case':8}{'hsdump':>9}{'Ratio':>7}  LLM.generate, by concurrency")
    for name, result in report.items():
        print(
            f"{name:8}{result.get('hsdump', 0):9,}{result.get('ratio', 0):7.3f}  {result['peer']}"
        )
    return int(not all("ratio" in result for result in report.values()))


if __name__ == "__main__":
    sys.exit(asyncio.run(main(parse_arguments())))
