"""The teacher folder: all that a trainer reads of a target, in the one form that each gets right.

Trainers find a target's embeddings, final norm and head by guessing names, files and conventions.
The folder has them as a plain Llama's: untied, unquantized, with an index, and with the norm's
weight as it is applied. It has no blocks.
"""

import contextlib
import fcntl
import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file

from hsdump.common.commit import (
    TEMP_FOLDER,
    make_file,
    make_folder,
    storage_errors,
    sync,
    temp_path,
)
from hsdump.common.errors import UsageError, first_line
from hsdump.common.terminal import log
from hsdump.dataset.teacher.target import TargetFiles, Teacher
from hsdump.dataset.teacher.weight_files import INDEX_SUFFIX, WEIGHTS_FILE
from hsdump.store.states.norm import FinalNorm

SOURCE_FILE = "hsdump-teacher.json"
EMBEDDINGS_KEY, HEAD_KEY = "model.embed_tokens.weight", "lm_head.weight"
_MTP_PREFIX = "mtp."
_COPIED = "max_position_embeddings", "initializer_range", "bos_token_id", "eos_token_id"
_COMMON_ROPE_TYPES = "linear", "dynamic", "llama3", "yarn"  # which every trainer and vLLM have
# A trainer would ignore these where vLLM does not, or the reverse.
_TARGETS_OWN_ROPE = "partial_rotary_factor", "mrope_section", "mrope_interleaved", "type"


@dataclass(frozen=True)
class TeacherFolder:
    path: Path
    teacher: Teacher
    architectures: list[str]  # the real target's

    @classmethod
    def open(cls, path: Path) -> Self:
        source = json.loads((path / SOURCE_FILE).read_bytes())
        teacher = replace(TargetFiles(str(path)).teacher(), was_quantized=source["was_quantized"])
        return cls(path, teacher, source["architectures"])


def is_teacher_folder(path: str | Path) -> bool:
    return Path(path, SOURCE_FILE).exists()


def is_plain(norm: FinalNorm | None) -> bool:
    """Whether a Llama's norm can stand for this one."""
    return norm is not None and norm.kind == "rms" and norm.bias is None


@contextlib.contextmanager
def one_writer(parent: Path) -> Iterator[None]:
    """Let one rank read the target while the others wait. Without locks, all do the work."""
    locks = parent / TEMP_FOLDER
    with storage_errors(parent):
        make_folder(locks, durable=False)
        make_file(locks / "teacher.lock")
        lock = (locks / "teacher.lock").open("a")
    with lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def write_teacher_folder(
    path: Path,
    files: TargetFiles,
    teacher: Teacher,
    norm: FinalNorm | None,
    *,
    with_mtp: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Commit the folder, unless another process was first. `norm` is the dump's.

    An MTP layer is a block of the target's own kind, so `with_mtp` keeps the target's config.
    """
    size, width = files.text_config["vocab_size"], teacher.head.shape[1]
    weight = torch.from_numpy(norm.weight) if norm and is_plain(norm) else torch.ones(width)
    tensors = {EMBEDDINGS_KEY: files.embeddings()[:size], HEAD_KEY: teacher.head[:size].clone()}
    if teacher.bias is not None:
        tensors["lm_head.bias"] = teacher.bias[:size]
    if with_mtp:
        tensors |= _mtp_tensors(files)
        config = {k: v for k, v in files.config.items() if k != "quantization_config"}
    else:
        tensors["model.norm.weight"] = weight
        config = _plain_config(files, teacher, norm)
    documents = {
        "config.json": config,
        WEIGHTS_FILE + INDEX_SUFFIX: {
            "metadata": {},
            "weight_map": dict.fromkeys(tensors, WEIGHTS_FILE),
        },
        SOURCE_FILE: {
            "model": files.model,
            "architectures": files.config.get("architectures") or [],
            "was_quantized": teacher.was_quantized,
        },
    }
    with storage_errors(path):
        temp = temp_path(path.parent)
        try:
            temp.mkdir()
            save_tensors(tensors, temp / WEIGHTS_FILE)
            for name, document in documents.items():
                (temp / name).write_text(json.dumps(document, indent=2) + "\n", "utf-8")
            _save_tokenizer(files, temp, trust_remote_code)
            for file in temp.iterdir():
                sync(file)
            temp.rename(path)
        except OSError:
            if not is_teacher_folder(path):
                raise
        finally:
            shutil.rmtree(temp, ignore_errors=True)


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Write a safetensors file with the usual permissions. The library would keep it private."""
    path.touch()
    mode = path.stat().st_mode
    save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})
    path.chmod(mode)


def _plain_config(files: TargetFiles, teacher: Teacher, norm: FinalNorm | None) -> dict[str, Any]:
    """Describe a Llama of the target's sizes, from which the trainers shape their drafters."""
    text, width = files.text_config, teacher.head.shape[1]
    heads = text.get("num_attention_heads") or 1
    head_dim = text.get("head_dim") or width // heads
    groups = text.get("num_key_value_heads") or heads
    if width % heads:  # which a Llama's config refuses
        heads = math.gcd(width, heads) if width % head_dim else width // head_dim
        groups = heads if heads % groups else groups
    dense = text.get("intermediate_size")
    return {name: text[name] for name in (*_COPIED, "pad_token_id") if name in text} | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": text.get("dtype") or files.config.get("dtype") or _dtype_name(files),
        "vocab_size": text["vocab_size"],
        "hidden_size": width,
        "intermediate_size": dense if isinstance(dense, int) else 3 * width,
        "num_hidden_layers": text["num_hidden_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": head_dim,
        "rms_norm_eps": norm.eps if norm else text.get("rms_norm_eps", 1e-5),
        "rope_parameters": _plain_rope(text),
        "tie_word_embeddings": False,
        # No trainer reads these two. `TeacherFolder.open` does.
        "logit_scale": teacher.scale,
        "final_logit_softcapping": teacher.cap,
    }


def _dtype_name(files: TargetFiles) -> str:
    return str(files.config.get("torch_dtype") or files.embeddings().dtype).removeprefix("torch.")


def _plain_rope(text: dict[str, Any]) -> dict[str, Any]:
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    rope = rope.get("sliding_attention") or rope.get("full_attention") or rope  # one for each kind
    plain = {"rope_theta": rope.get("rope_theta") or text.get("rope_theta") or 10000.0}
    kind = rope.get("rope_type") or rope.get("type")
    if kind not in _COMMON_ROPE_TYPES:
        return plain | {"rope_type": "default"}
    scaling = {name: value for name, value in rope.items() if name not in _TARGETS_OWN_ROPE}
    return scaling | plain | {"rope_type": kind}


def _mtp_tensors(files: TargetFiles) -> dict[str, torch.Tensor]:
    modules = {n.rpartition(".")[0] for n in files.weights.names if n.startswith(_MTP_PREFIX)}
    if not modules:
        raise UsageError(f"MTP fine-tunes a model's own mtp.* weights, and {files.model} has none")
    return {
        f"{module}.{name}": tensor
        for module in sorted(modules)
        for name, tensor in files.plain_module(module).items()
    }


def _save_tokenizer(files: TargetFiles, folder: Path, trust_remote_code: bool) -> None:
    """Trainers look in it for a mask token. Those that are given one can do without."""
    from transformers import AutoTokenizer

    try:
        AutoTokenizer.from_pretrained(
            files.model, revision=files.revision, trust_remote_code=trust_remote_code
        ).save_pretrained(folder)
    except Exception as error:  # tokenizers raise many kinds
        log(f"The trainer gets no tokenizer, since {files.model} gave none: {first_line(error)}.")
