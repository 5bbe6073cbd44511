"""A model's head and embeddings, and dumps of random states. No engine runs."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from hsdump.common.options import split
from hsdump.prepare.plan.planner import PlanSettings, make_plan
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.states.norm import FinalNorm
from hsdump.store.writer.order import Order
from hsdump.store.writer.writer import UnitWriter

sys.path.insert(0, str(Path(__file__).parents[1] / "throughput"))
from workloads import sizes_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SLOTS = 4  # EAGLE-3's three layers and the last state
Lengths = list[tuple[int, int]]  # each conversation's untrained tokens, and its trained ones


@dataclass(frozen=True)
class Scale:
    sizes: dict[str, int]
    draft_vocab_size: int
    divisor: int  # of every length

    def tokens(self, count: int) -> int:
        return count // self.divisor


_TINY = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "head_dim": 16}
SCALES = {
    "8B": Scale(sizes_of("8B"), 32000, 1),
    "tiny": Scale(sizes_of("8B") | _TINY | {"num_attention_heads": 8}, 128, 64),
}


def write_model(folder: Path, scale: Scale) -> None:
    """Write a Qwen3 with only the tensors that a trainer reads."""
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16"}
    config |= scale.sizes | {"max_position_embeddings": 131072, "tie_word_embeddings": False}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    width, count = scale.sizes["hidden_size"], scale.sizes["vocab_size"]
    rows = (torch.randn(1024, width) * 0.02).bfloat16()
    names = "model.embed_tokens.weight", "lm_head.weight"
    tensors = {name: rows[torch.randint(len(rows), (count,))] for name in names}
    tensors["model.norm.weight"] = torch.ones(width, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_dump(root: Path, model: Path, scale: Scale, lengths: Lengths, **settings: object) -> None:
    """Write shards with hsdump's own planner and writer."""
    random, rows = np.random.default_rng(0), root.with_suffix(".jsonl")
    with rows.open("w") as file:
        for untrained, trained in lengths:
            ids = random.integers(scale.sizes["vocab_size"], size=untrained + trained).tolist()
            mask = [0] * untrained + [1] * trained
            print(json.dumps({"input_ids": ids, "loss_mask": mask}), file=file)
    places = {"model": model, "input_file": rows, "output_dir": root}
    plan = make_plan(split(PlanSettings, places | settings))
    norm = FinalNorm(kind="rms", eps=1e-6, weight=np.ones(scale.sizes["hidden_size"]))
    EngineRecord(engine="random numbers", norm=norm).claim(root)
    dump, states = Dump(root), _states(SLOTS, max(map(sum, lengths)), scale)
    for unit in range(len(plan.units)):
        order = Order.for_pass(dump.format, unit, 0, plan.read_unit(unit), norm, True)
        writer = UnitWriter(order)
        for position in range(len(order.conversations)):
            writer.add(position, dict(zip(order.layout.slots, states, strict=True)))
        writer.close()
        if error := writer.receipt.result().error:
            raise RuntimeError(error.detail)


def write_stock_files(root: Path, scale: Scale, lengths: Lengths) -> None:
    """Write speculators' own files. Those of one length are hard links, so all fit in the cache."""
    from datasets import Dataset

    (root / "hidden_states").mkdir(parents=True)
    vocab_size, longest = scale.sizes["vocab_size"], max(map(sum, lengths))
    ids, states = torch.randint(vocab_size, (longest,)), _states(longest, SLOTS, scale).cpu()
    first: dict[int, Path] = {}
    for row, length in enumerate(map(sum, lengths)):
        path = root / f"hidden_states/hs_{row}.safetensors"
        if first.setdefault(length, path) == path:
            save_file({"hidden_states": states[:length], "token_ids": ids[:length]}, path)
        else:
            os.link(first[length], path)
    columns = {
        "input_ids": [ids[: sum(pair)].numpy() for pair in lengths],
        "loss_mask": [np.repeat([0, 1], pair) for pair in lengths],
        "seq_len": list(map(sum, lengths)),
    }
    Dataset.from_dict(columns).with_format("torch").save_to_disk(root)
    size = scale.draft_vocab_size
    np.save(root / f"d2t-{size}.npy", np.zeros(size, np.int64))
    np.save(root / f"t2d-{size}.npy", np.arange(vocab_size) < size)


def _states(first: int, second: int, scale: Scale) -> torch.Tensor:
    shape = first, second, scale.sizes["hidden_size"]
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
