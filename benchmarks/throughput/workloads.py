"""Model shapes and seeded, synthetic conversations."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np

VOCAB_SIZE = 151936
SIGMA = 0.8
_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "max_position_embeddings": 40960,
}
SHAPES = {  # blocks, width, heads, feed-forward width
    "8B": (36, 4096, 32, 12288),
    "1.7B": (28, 2048, 16, 6144),
}


def sizes_of(shape: str) -> dict[str, int]:
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
    shared = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": VOCAB_SIZE}
    return shared | dict(zip(names, SHAPES[shape], strict=True))


def write_model(folder: Path, shape: str) -> Path:
    config = _QWEN3 | sizes_of(shape)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": shape != "8B"}))
    return folder


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    reply_tokens: int | None = None  # how many at each end are trained; None: all

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.prompts))

    def head(self, count: int) -> "Workload":
        return Workload(f"{self.name}-{count}", self.prompts[:count], self.reply_tokens)

    def file(self, folder: Path) -> Path:
        path = folder / f"{self.name}.jsonl"
        if not path.exists():
            rows = ({"input_ids": ids, "loss_mask": self._mask(len(ids))} for ids in self.prompts)
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def _mask(self, length: int) -> list[int]:
        trained = self.reply_tokens or length
        return [0] * (length - trained) + [1] * trained


def log_normal(name: str, count: int, mean: int, prefixes: int = 0, seed: int = 0) -> Workload:
    """With `prefixes`, each conversation starts with one of that many 2,000-token prefixes."""
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, VOCAB_SIZE, (prefixes, 2000)).tolist() or [[]]
    # Evenly spaced quantiles, shuffled, so that a few hundred lengths have the stated mean.
    normal = NormalDist(np.log(mean) - SIGMA**2 / 2, SIGMA)
    lengths = np.exp([normal.inv_cdf((rank + 0.5) / count) for rank in rng.permutation(count)])
    lengths = lengths.clip(16, 8192 - len(starts[0])).astype(int)
    owners = rng.permutation(count) % len(starts)
    pairs = zip(owners, lengths, strict=True)
    return Workload(name, [starts[o] + rng.integers(0, VOCAB_SIZE, n).tolist() for o, n in pairs])


def documents(count: int, prompt_tokens: int = 32_000, reply_tokens: int = 1000) -> Workload:
    prompts = uniform("", count, prompt_tokens + reply_tokens).prompts
    return Workload(f"documents{count}", prompts, reply_tokens)


def uniform(name: str, count: int, length: int) -> Workload:
    return Workload(
        name, np.random.default_rng(0).integers(0, VOCAB_SIZE, (count, length)).tolist()
    )
