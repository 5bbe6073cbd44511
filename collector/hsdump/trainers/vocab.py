"""A draft vocabulary: the tokens that are trained on most often, in each trainer's files."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from hsdump.core.errors import HsdumpError, UsageError
from hsdump.dump import settings
from hsdump.dump.folder import Dump
from hsdump.dump.plan import Plan
from hsdump.files.commit import TEMP_FOLDER, commit_if_changed
from hsdump.trainers.flags import Advice, yaml_text
from hsdump.trainers.options import VocabConfig, VocabFormat


@dataclass(frozen=True)
class Vocabulary:
    token_ids: np.ndarray  # ascending: draft id i is the target's token_ids[i]
    coverage: float  # the share of the trained tokens that it holds
    files: list[Path]
    advice: Advice


def vocab(config: VocabConfig) -> Vocabulary:
    """Write the files of a draft vocabulary. No state is read, so a plan is enough."""
    dump = Dump(config.dump)
    format, folder = _choose_format(config, dump), _choose_folder(config, dump)
    vocab_size = dump.settings.vocab_size
    if config.size > vocab_size:
        raise UsageError(f"--size {config.size} is above the model's {vocab_size} tokens")
    counts = count_trained_tokens(Plan(dump.root), vocab_size)
    if not counts.any():
        raise HsdumpError(f"the plan of {dump.root} has no trained token: see `hsdump status`")
    token_ids = np.sort(np.argsort(-counts, kind="stable")[: config.size])  # ties: the lower id
    contents, advice = _files(format, folder, token_ids, vocab_size)
    if format == dump.settings.format == "speculators" and folder == dump.root:
        # It lets the trainer choose other sizes. Elsewhere ModelOpt might take it for a sample.
        seen = np.flatnonzero(counts)
        frequencies = dict(zip(seen.tolist(), counts[seen].tolist(), strict=True))
        contents[folder / "token_freq.pt"] = _torch_bytes(frequencies)
    for path, data in contents.items():
        commit_if_changed(folder, path, data)
    if not (folder / settings.FILE_NAME).exists():  # in a dump, writers may be using it
        with contextlib.suppress(OSError):
            (folder / TEMP_FOLDER).rmdir()
    return Vocabulary(token_ids, counts[token_ids].sum() / counts.sum(), list(contents), advice)


def count_trained_tokens(plan: Plan, vocab_size: int) -> np.ndarray:
    counts = np.zeros(vocab_size, np.int64)
    for unit in tqdm(range(len(plan.units)), "Counting", unit="unit", disable=None, leave=False):
        trained = np.concatenate([c.input_ids[c.loss_mask != 0] for c in plan.read_unit(unit)])
        counts += np.bincount(trained, minlength=vocab_size)
    return counts


def _choose_format(config: VocabConfig, dump: Dump) -> VocabFormat:
    match config.format or dump.settings.format:
        case "modelopt" | "speculators" | "specforge" as format:
            return format
    raise UsageError("name the trainer: --format modelopt, speculators or specforge")


def _choose_folder(config: VocabConfig, dump: Dump) -> Path:
    if config.output_dir is None:
        return dump.root if dump.settings.format == "speculators" else dump.root / "vocab"
    folder = config.output_dir.resolve()
    if folder.is_relative_to(dump.root.resolve() / "data"):
        raise UsageError(f"{config.output_dir} is among the samples: use another --output-dir")
    return dump.root if folder == dump.root.resolve() else folder


def _files(
    format: VocabFormat, folder: Path, token_ids: np.ndarray, vocab_size: int
) -> tuple[dict[Path, bytes], Advice]:
    size = len(token_ids)
    d2t = token_ids.astype(np.int64) - np.arange(size)  # target id = draft id + d2t[draft id]
    t2d = np.zeros(vocab_size, bool)
    t2d[token_ids] = True
    if format == "speculators":
        d2t_path, t2d_path = folder / f"d2t-{size}.npy", folder / f"t2d-{size}.npy"
        flags = [
            ["--draft-vocab-size", str(size)],
            ["--d2t-path", str(d2t_path)],
            ["--t2d-path", str(t2d_path)],
        ]
        contents = {d2t_path: _numpy_bytes(d2t), t2d_path: _numpy_bytes(t2d)}
        return contents, Advice("Add these to speculators' flags:", flags)

    import torch

    # Not .pt, since ModelOpt takes every such file under its folder for a sample.
    if format == "modelopt":
        path = folder / f"d2t-{size}.pth"
        flags = [
            [f"data.draft_vocab_cache={yaml_text(str(path))}"],
            [f"eagle.eagle_architecture_config.draft_vocab_size={size}"],
        ]
        advice = Advice("Add these to ModelOpt's overrides:", flags)
        return {path: _torch_bytes(torch.from_numpy(d2t))}, advice
    path = folder / f"vocab-mapping-{size}.pth"
    advice = Advice(
        "Add this to SpecForge's overrides:",
        [[f"model.vocab_mapping_path={path}"]],
        [f"Its draft config must have draft_vocab_size = {size}."],
    )
    return {
        path: _torch_bytes({"d2t": torch.from_numpy(d2t), "t2d": torch.from_numpy(t2d)})
    }, advice


def _numpy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def _torch_bytes(value: Any) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
