"""A model's LM head and final norm, read from its checkpoint with nothing else."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from hsdump.common.errors import UsageError, first_line
from hsdump.common.model_facts import load_config, read_model_facts
from hsdump.common.options import ModelOptions
from hsdump.store.states.norm import FinalNorm

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_ELSEWHERE = re.compile(r"\.\d+\.|vis(ion|ual)|audio|mtp|projector|merger")  # blocks and towers
_HEAD = r"lm_head|embed_out|output|head"
_EMBEDDINGS = r"embed_tokens|wte|word_embeddings|tok_embeddings|embeddings?|embed"
_NORM = r"norm|ln_f|norm_f|final_layer_?norm|final_norm|embedding_norm"
_EPS_NAMES = "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps"
_BLOCK_ROWS = 8192  # of the head, whose float32 copy would take gigabytes


@dataclass(frozen=True)
class Teacher:
    head: torch.Tensor  # [V, H]
    bias: torch.Tensor | None
    norms: list[FinalNorm]  # the candidates: a checkpoint gives weights, but no formula
    scale: float
    cap: float | None

    def has_norm(self, norm: FinalNorm) -> bool:
        """Whether the checkpoint has this norm. Configs give eps many names, so it is left out."""
        return any(set(norm.differences(own)) <= {"eps"} for own in self.norms)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        blocks = [states.float() @ block.float().T for block in self.head.split(_BLOCK_ROWS)]
        logits = torch.cat(blocks, 1).add_(0 if self.bias is None else self.bias.float())
        logits *= self.scale
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


def load_teacher(model: ModelOptions) -> Teacher:
    read_model_facts(model)  # raises a clear error for a model that cannot be loaded
    text = load_config(model).get_text_config()
    try:
        checkpoint = _Checkpoint(model)
        head = checkpoint.find(_HEAD) or checkpoint.find(_EMBEDDINGS)  # the two may be tied
        norm = checkpoint.find(_NORM)
        if not head or not norm:
            raise ValueError("its checkpoint has no tensors by the usual names")
        (matrix, head_bias), (weight, bias) = checkpoint.read(head), checkpoint.read(norm)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UsageError(
            f"cannot read the LM head and final norm of {model.model}: {first_line(error)}. "
            "--teacher needs safetensors weights; else use --reference"
        ) from None
    if not matrix.is_floating_point() or matrix.itemsize < 2:
        raise UsageError(f"the LM head of {model.model} is quantized: name another with --model")
    eps = next((getattr(text, name) for name in _EPS_NAMES if hasattr(text, name)), 1e-5)
    shift = None if bias is None else bias.float().numpy()
    norms = [
        FinalNorm(kind=kind, eps=eps, weight=(weight.float() + one).numpy(), bias=shift)
        for kind in (("rms", "layer") if bias is None else ("layer", "rms"))
        for one in (0, 1)
    ]
    scale = (getattr(text, "logit_scale", 1) or 1) / (getattr(text, "logits_scaling", 1) or 1)
    return Teacher(matrix, head_bias, norms, scale, getattr(text, "final_logit_softcapping", None))


class _Checkpoint:
    def __init__(self, model: ModelOptions) -> None:
        self._model = model
        try:
            self._files = json.loads(self._path(_INDEX).read_bytes())["weight_map"]
        except OSError:
            with safe_open(self._path(_SINGLE), "pt") as file:
                self._files = dict.fromkeys(file.keys(), _SINGLE)

    def find(self, pattern: str) -> str | None:
        """Find the module outside the blocks whose name ends with this pattern."""
        matches = (re.fullmatch(rf"((?:.+\.)?(?:{pattern}))\.weight", name) for name in self._files)
        return min(
            (m[1] for m in matches if m and not _ELSEWHERE.search(m[0])), key=len, default=None
        )

    def read(self, module: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        bias = f"{module}.bias"
        return self._tensor(f"{module}.weight"), self._tensor(bias) if bias in self._files else None

    def _tensor(self, name: str) -> torch.Tensor:
        with safe_open(self._path(self._files[name]), "pt") as file:
            return file.get_tensor(name)

    def _path(self, name: str) -> Path:
        """Locate one file of the checkpoint, and fetch only that file from the hub."""
        from transformers.utils import cached_file

        return Path(cached_file(self._model.model, name, revision=self._model.revision) or "")
