"""Telling one set of weights from another.

A model's revision is a hub commit or, for a folder, `files:SAMPLE+FULL`. FULL is a hash of every
byte. SAMPLE is a hash of a few of them, and is all that release 0.1 recorded.

Hashing a terabyte takes minutes, so each FULL is remembered under its files' names, sizes and
times: in this process, in the user's cache folder, and in the dump, where other nodes find it.
"""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, NamedTuple

import xxhash
from pydantic import Field, TypeAdapter

from hsdump.common.commit import commit_bytes
from hsdump.common.errors import HsdumpError, UsageError
from hsdump.common.globs import matching_in
from hsdump.common.outages import is_file, is_folder, is_present, raise_if_outage
from hsdump.common.terminal import format_bytes, log

HASHES_FILE = ".weights.json"
_WEIGHTS = "*.safetensors", "*model*.bin", "*.pt", "*.gguf"  # a loader takes the first kind found
_SETTINGS = "config.json", "adapter_config.json", "hf_quant_config.json", "params.json"
_SAMPLES, _SAMPLE_BYTES = 1024, 512
_HASH_THREADS, _READ_BYTES, _ANNOUNCED_BYTES = 8, 8 << 20, 4 << 30
_MAX_REMEMBERED = 256
_COMMIT = re.compile(r"[0-9a-f]{40}")
_HASHES = TypeAdapter(dict[str, Annotated[str, Field(pattern="^[0-9a-f]+$")]])

_known: dict[str, str] = {}  # full hashes by their files' signature


class _Hashed(NamedTuple):
    sample: str
    full: str
    signature: str


def absolute_model(model: str) -> str:
    """Make a model's folder absolute. Any other name is on the hub, and stays."""
    return os.path.abspath(model) if is_folder(model) else model


def weights_revision(model: str, revision: str | None = None) -> str | None:
    """Identify a model's or an adapter's weights. Compare the results with `same_weights`."""
    if not is_folder(model):
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(model, "config.json", revision=revision)
        return Path(config).parent.name if isinstance(config, str) else None
    folder = Path(model).resolve()
    if _is_snapshot(folder):
        return folder.name
    hashed = _hash_folder(folder)
    return f"files:{hashed.sample}+{hashed.full}" if hashed else None


def same_weights(first: str | None, second: str | None) -> bool:
    """Whether two revisions are known and agree, as far as the less exact one can tell."""
    if not (first and second):
        return False
    return first in (second, sampled_part(second)) or second == sampled_part(first)


def sampled_part(revision: str | None) -> str | None:
    """Return the revision as every release writes it, for use in hashes that are stored."""
    return revision.partition("+")[0] if revision and revision.startswith("files:") else revision


def code_hash(folder: str) -> str:
    """Hash the Python files of a model's folder, and the configs that say which code is run."""
    paths = sorted([*matching_in(Path(folder), "*.py"), *matching_in(Path(folder), "*config.json")])
    return _hash_files(Path(folder), filter(is_file, paths))


def hashes_of(*models: str | None) -> dict[str, str]:
    """Return the full hashes of those models that are folders, for `learn_hashes` elsewhere."""
    folders = [Path(model).resolve() for model in models if model and is_folder(model)]
    found = [_hash_folder(folder) for folder in folders if not _is_snapshot(folder)]
    return {hashed.signature: hashed.full for hashed in found if hashed}


def learn_hashes(hashes: Mapping[str, str]) -> None:
    _known.update(hashes)


def recall_hashes(root: Path) -> None:
    """Learn the full hashes that a dump keeps."""
    learn_hashes(_read_hashes(root))


def keep_hashes(root: Path, hashes: Mapping[str, str]) -> None:
    """Add full hashes to those that a folder keeps. A failure only costs time later."""
    kept = _read_hashes(root)
    is_foreign = not kept and (root / HASHES_FILE).exists()
    if hashes.items() - kept.items() and not is_foreign:
        latest = dict([*kept.items(), *hashes.items()][-_MAX_REMEMBERED:])
        with contextlib.suppress(HsdumpError, OSError):
            commit_bytes(root, root / HASHES_FILE, json.dumps(latest).encode(), replace=True)


def _read_hashes(root: Path) -> dict[str, str]:
    try:
        return _HASHES.validate_json((root / HASHES_FILE).read_bytes())
    except (OSError, ValueError):
        return {}


def _is_snapshot(folder: Path) -> bool:
    """Whether the folder is a commit in the hub's cache."""
    return folder.parent.name == "snapshots" and bool(_COMMIT.fullmatch(folder.name))


def _hash_folder(folder: Path) -> _Hashed | None:
    """Return None for a folder without weights."""
    weights = next(filter(None, (matching_in(folder, kind) for kind in _WEIGHTS)), None)
    if not weights:
        return None
    try:
        sample, files = _hash_samples(folder, weights), _deciding_files(folder, weights)
        signature = _signature(folder, files, sample)
        if signature not in _known:
            cache = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hsdump")
            full = _read_hashes(cache).get(signature) or _hash_in_full(folder, files)
            if _signature(folder, files, sample) != signature:
                raise UsageError(f"{folder} is being written to: wait until its weights are whole")
            _known[signature] = full
            keep_hashes(cache, {signature: full})
    except OSError as error:
        raise_if_outage(error, error.filename or folder)
        raise HsdumpError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    return _Hashed(sample, _known[signature], signature)


def _deciding_files(folder: Path, weights: Sequence[Path]) -> list[Path]:
    """List the files that decide a model's states: weights, their index, settings and own code."""
    files = {*weights, *(folder / name for name in _SETTINGS)}
    for index in matching_in(folder, "*.index.json"):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            names = json.loads(index.read_bytes())["weight_map"].values()
            files |= {index, *(folder / name for name in set(names))}
    config = folder / "config.json"
    if is_file(config) and b'"auto_map"' in config.read_bytes():
        files |= set(matching_in(folder, "*.py"))
    return sorted(filter(is_file, files))


def _hash_in_full(folder: Path, files: Sequence[Path]) -> str:
    _wait_for_next_tick(files)
    size = sum(path.stat().st_size for path in files)
    if size > _ANNOUNCED_BYTES:
        log(f"Hashing the {format_bytes(size)} of weights in {folder}. This is done once.")
    return _hash_files(folder, files)


def _signature(folder: Path, files: Sequence[Path], sample: str) -> str:
    """Hash what every node sees alike, and what any write changes. No tool can restore a ctime."""
    stats = {os.path.relpath(path, folder): path.stat() for path in files}
    facts = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]
    return xxhash.xxh3_128_hexdigest(json.dumps([sample, facts]).encode())


def _wait_for_next_tick(files: Sequence[Path]) -> None:
    """Wait until another write would give the files a later time. Lustre counts whole seconds."""
    changed = max(path.stat().st_ctime for path in files)
    tick = 2 if changed.is_integer() else 0.02
    time.sleep(min(max(changed + tick - time.time(), 0), tick))


def _hash_files(folder: Path, files: Iterable[Path]) -> str:
    def hash_one(path: Path) -> bytes:
        digest = xxhash.xxh3_128(os.fsencode(os.path.relpath(path, folder)) + b"\0")
        with path.open("rb", buffering=0) as file:
            while data := file.read(_READ_BYTES):
                digest.update(data)
        return digest.digest()

    with ThreadPoolExecutor(_HASH_THREADS) as threads:
        return xxhash.xxh3_128_hexdigest(b"".join(threads.map(hash_one, files)))


def _hash_samples(folder: Path, files: Sequence[Path]) -> str:
    digest, count = xxhash.xxh3_128(), math.ceil(_SAMPLES / len(files))
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for sample in range(count):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // count))
    for path in filter(is_present, [folder / "adapter_config.json", folder / "config.json"]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
