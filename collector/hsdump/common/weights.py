"""Telling one set of weights from another, without reading them whole."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import xxhash

# Enough to notice a merged adapter, which changes only a few per cent of the bytes.
_SAMPLES, _SAMPLE_BYTES = 1024, 512
_COMMIT = re.compile(r"[0-9a-f]{40}")


def weights_revision(model: str, revision: str | None = None) -> str | None:
    """Identify a model's or an adapter's weights: a hub commit, or a hash of samples of them."""
    if not os.path.isdir(model):
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(model, "config.json", revision=revision)
        return Path(config).parent.name if isinstance(config, str) else None
    folder = Path(model).resolve()
    if folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name):  # the hub's cache
        return folder.name
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin"))
    if not files:
        return None
    digest = _hash_samples(files)
    for path in [*folder.glob("adapter_config.json"), *folder.glob("config.json")]:
        digest.update(path.read_bytes())
    return f"files:{digest.hexdigest()}"


def _hash_samples(files: Sequence[Path]) -> xxhash.xxh3_128:
    digest, count = xxhash.xxh3_128(), math.ceil(_SAMPLES / len(files))
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for sample in range(count):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // count))
    return digest
