"""The embedded engine against a batch-of-one Transformers loop with `torch.save`, on the CPU.

Both compute in float32 and store the same four states in bf16. Loading the model is not timed.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

import hsdump
from hsdump.common.layers import resolve_layers


def loop(model, prompts, folder):
    layers = resolve_layers("eagle3", model.config.num_hidden_layers)
    started = time.monotonic()
    with torch.inference_mode():
        for number, ids in enumerate(prompts):
            states = model(
                torch.tensor([ids]), output_hidden_states=True, use_cache=False
            ).hidden_states
            aux = torch.cat([states[k][0] for k in layers], -1).bfloat16()
            torch.save({"aux": aux, "final": states[-1][0].bfloat16()}, folder / f"{number}.pt")
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=24)
    parser.add_argument("--mean-tokens", type=int, default=150)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = AutoModel.from_pretrained(args.model, dtype=torch.float32)
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(args.mean_tokens) - 0.32, 0.8, args.conversations).clip(16, 4096)
    prompts = [rng.integers(0, model.config.vocab_size, int(n)).tolist() for n in lengths]
    rates = {"hsdump": [], "loop": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = (json.dumps({"input_ids": ids, "loss_mask": [1] * len(ids)}) for ids in prompts)
        (folder / "rows.jsonl").write_text("\n".join(rows))
        loop(model, prompts[:1], folder)
        for repeat in range(args.repeats):
            places = {"input_file": folder / "rows.jsonl", "output_dir": folder / str(repeat)}
            result = hsdump.run(hsdump.RunConfig(model=args.model, engine="transformers", **places))
            rates["hsdump"].append(result.tokens / result.seconds)
            rates["loop"].append(result.tokens / loop(model, prompts, folder))
    for label, values in rates.items():
        spread = f"{min(values):.0f} to {max(values):.0f}"
        print(f"{label}: {statistics.median(values):.0f} tokens/s ({spread})")
    print(f"ratio: {statistics.median(rates['hsdump']) / statistics.median(rates['loop']):.3f}")


if __name__ == "__main__":
    main()
