"""How the memory and time of planning and reading grow with one conversation's length. Linux only.

    python benchmarks/long_rows.py

Each case runs in a forked process, and reports how far its resident memory rose. The chats are
synthetic, and the states are random numbers of width 256.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, LlamaConfig

import hsdump
from hsdump.common.options import split
from hsdump.prepare.plan.planner import PlanSettings, make_plan
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.states.norm import FinalNorm
from hsdump.store.writer.order import Order
from hsdump.store.writer.writer import UnitWriter

WIDTH, REPLY_TOKENS, AGENT_TURN_TOKENS, WINDOW = 256, 1000, 250, 2048
WORDS = [" the", " of", " water", " and", " house", " in", " light", " to"]  # a token each


def write_chat(path: Path, kind: str, num_tokens: int) -> None:
    sizes = [num_tokens - REPLY_TOKENS, REPLY_TOKENS]
    if kind == "agent":
        sizes = [AGENT_TURN_TOKENS] * (num_tokens // AGENT_TURN_TOKENS // 2 * 2)
    random, roles = np.random.default_rng(0), ["user", "assistant"] * len(sizes)
    texts = ("".join(random.choice(WORDS, size)).strip() for size in sizes)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    path.write_text(json.dumps({"messages": turns}) + "\n")


def plan(model: Path, chat: Path, root: Path) -> None:
    places = {"model": model, "input_file": chat, "output_dir": root}
    assert make_plan(split(PlanSettings, places | {"window": WINDOW})).num_conversations == 1


def fill(root: Path) -> None:
    norm = FinalNorm(kind="rms", eps=1e-5, weight=np.ones(WIDTH))
    EngineRecord(engine="random numbers", norm=norm).claim(root)
    dump = Dump(root)
    order = Order.for_pass(dump.format, 0, 0, dump.plan().read_unit(0), norm, share_prefixes=True)
    writer, states = UnitWriter(order), torch.randn(order.num_tokens, WIDTH, dtype=torch.bfloat16)
    writer.add(0, dict.fromkeys(order.layout.slots, states))
    writer.close()
    assert not writer.receipt.result().error


def read(root: Path) -> None:
    hsdump.open(root)[0]


def kibibytes(name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(action: Callable[..., None], *args: Path) -> str:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = kibibytes("VmRSS"), time.process_time()
    action(*args)
    return f"{(kibibytes('VmHWM') - before) / 1024:.0f} MiB, {time.process_time() - started:.2f} s"


def in_child(action: Callable[..., None], *args: Path) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measured, action, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[32_000, 128_000, 512_000])
    args = parser.parse_args()
    print("| Conversation | Tokens | Planning | Reading |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as name:
        model, tokenizer = Path(name, "model"), AutoTokenizer.from_pretrained(args.tokenizer)
        tokenizer.save_pretrained(model)
        shape = {"hidden_size": WIDTH, "vocab_size": len(tokenizer), "dtype": "bfloat16"}
        LlamaConfig(max_position_embeddings=2 * max(args.tokens), **shape).save_pretrained(model)
        for kind in "document", "agent":
            for count in args.tokens:
                chat, root = Path(name, "chat.jsonl"), Path(name, f"{kind}-{count}")
                write_chat(chat, kind, count)
                planning = in_child(plan, model, chat, root)
                in_child(fill, root)
                print(f"| {kind} | {count:,} | {planning} | {in_child(read, root)} |", flush=True)


if __name__ == "__main__":
    main()
