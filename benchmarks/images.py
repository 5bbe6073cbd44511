"""Tokens/s of dumping conversations with images, against plain vLLM on the same requests.

    python benchmarks/images.py --shape 8B --out images.json

The model is a Qwen3-VL with random weights. Two servers start side by side with the same settings,
and are timed in turn on images that neither has seen. The peer has its requests ready in memory;
hsdump reads the images from the disk, and syncs its shards. Planning is timed against decoding the
images and running the processor on them, in one process.
"""

import argparse
import asyncio
import io
import json
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import hsdump
from hsdump.engines.selection import image_flags, visible_gpus
from hsdump.engines.vllm.client import Client
from hsdump.engines.vllm.command import cpu_build
from hsdump.store.dump.plan import Plan
from throughput.workloads import sizes_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.data import write_jsonl
from support.images import chat, data_url, image_model
from support.servers import launch

SIZES = (640, 480), (480, 640), (1024, 768), (800, 600)
PIXELS = {"max_pixels": 1024 * 768}
PEER_REQUESTS = 128  # at once


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=["8B", "tiny"], default="8B")
    parser.add_argument("--out", type=Path, default=Path("out/images.json"))
    parser.add_argument("--conversations", type=int, default=400, help="In one timing.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="On the disk to dump to. Default: $TMPDIR.")
    return parser.parse_args()


def write_model(folder, shape):
    shutil.copytree(image_model("qwen3_vl"), folder)
    if shape == "8B":
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= sizes_of(shape)
        config["text_config"]["rope_parameters"]["mrope_section"] = [24, 20, 20]
        config["vision_config"] = {"out_hidden_size": 4096}  # the class's defaults are the 8B's
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_rows(folder, count, seed):
    """One JPEG each, of smooth noise, with about 60 tokens of question and 400 of answer."""
    folder.mkdir()
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (60, 80, 3), np.uint8))
        coarse.resize(SIZES[number % len(SIZES)]).save(folder / f"{number}.jpg", quality=90)
        words = ["".join(map(chr, rng.integers(97, 123, length))) for length in (60, 400)]
        rows.append(chat(str(number), Path(f"{number}.jpg"), words[0], answer=words[1]))
    return write_jsonl(folder / "rows.jsonl", rows)


def timed(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def bare_processor(processor, folder):
    for file in folder.glob("*.jpg"):
        processor.image_processor(Image.open(io.BytesIO(file.read_bytes())).convert("RGB"))


def requests_of(root):
    plan = Plan(root)
    for each in (c for unit in range(len(plan.units)) for c in plan.read_unit(unit)):
        url = data_url((root.parent / f"{each.id}.jpg").read_bytes())
        yield {
            "token_ids": each.image_prompt.token_ids.tolist(),
            "content_parts": [{"type": "image_url", "url": url}],
            "sampling_params": {"max_tokens": 1, "temperature": 0},
        }


async def send_all(url, bodies):
    async def send(client):
        for body in bodies:
            await client.post("/inference/v1/generate", body)

    async with Client(url) as client:
        await asyncio.gather(*(send(client) for _ in range(PEER_REQUESTS)))


def one_round(ours, peer, processor, folder, count, seed):
    places = {"input_file": write_rows(folder, count, seed), "output_dir": folder / "dump"}
    config = hsdump.RunConfig(**places, **ours.options, mm_processor_kwargs=PIXELS)
    planning = timed(hsdump.plan, config)
    bare = timed(bare_processor, processor, folder)
    bodies = list(requests_of(folder / "dump"))
    peer_seconds = timed(asyncio.run, send_all(peer.url, iter(bodies)))
    result = hsdump.run(config)
    if result.conversations != count or hsdump.verify(folder / "dump").faults:
        raise SystemExit(f"The dump is not whole: {result.status}")
    shutil.rmtree(folder)
    return {
        "tokens": result.tokens,
        "hsdump_tokens_per_s": result.tokens / result.seconds,
        "vllm_tokens_per_s": result.tokens / peer_seconds,
        "ratio": peer_seconds / result.seconds,
        "planning_images_per_s": count / planning,
        "planning_ratio": bare / planning,
        "client_peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def main():
    from transformers import AutoProcessor

    args = parse_arguments()
    flags = [*image_flags(0 if cpu_build() else min(len(visible_gpus()), 1)), "--load-format=dummy"]
    flags += ["--max-model-len", 2048, "--mm-processor-kwargs", json.dumps(PIXELS)]
    flags += ["--max-num-batched-tokens", 2048 if cpu_build() else 16384]
    if not cpu_build():  # two share the card
        flags += ["--kv-cache-memory-bytes", 7 * 2**30, "--gpu-memory-utilization", 0.05]
    os.makedirs(args.out.parent, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        model = write_model(Path(name, "model"), args.shape)
        processor = AutoProcessor.from_pretrained(model, **PIXELS)
        with (
            launch(model, "--images", *flags) as ours,
            launch(model, "--enable-scale-out", *flags, plugin=False) as peer,
        ):
            counts = [len(SIZES) * 4, *[args.conversations] * args.repeats]  # a warm-up first
            _, *rounds = (
                one_round(ours.wait(), peer.wait(), processor, Path(name, str(seed)), count, seed)
                for seed, count in enumerate(counts)
            )
    medians = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    args.out.write_text(json.dumps({"shape": args.shape, "rounds": rounds} | medians, indent=2))
    print("\n".join(f"{key:24} {value:12,.2f}" for key, value in medians.items()))


if __name__ == "__main__":
    main()
