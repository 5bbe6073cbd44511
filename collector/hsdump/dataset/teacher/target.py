"""A target's embeddings, final norm and LM head, read from its checkpoint with nothing else."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from hsdump.dataset.teacher.adapter import Adapter
from hsdump.dataset.teacher.quantized import WEIGHT_NAMES, is_quantized, plain_weight
from hsdump.dataset.teacher.weight_files import (
    UnreadableWeightsError,
    WeightFiles,
    find_file,
    reading,
)
from hsdump.store.states.norm import FinalNorm

_ELSEWHERE = re.compile(r"\.\d+\.|vis(ion|ual)|audio|mtp|projector|merger")  # blocks and towers
HEAD = r"lm_head|embed_out|output|head|unembed"
EMBEDDINGS = r"embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings?|embed"
NORM = r"norm|ln_f|norm_f|final_layer_?norm|final_norm|embedding_norm"
_EPS_NAMES = "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps"
_BLOCK_ROWS = 8192  # of the head, whose float32 copy would take gigabytes


@dataclass(frozen=True)
class Teacher:
    """What turns a target's last state, after the norm, into its logits."""

    head: torch.Tensor  # [V, H]
    bias: torch.Tensor | None
    scale: float
    cap: float | None
    was_quantized: bool

    @property
    def is_head_alone(self) -> bool:
        """Whether the head's product is the logits, as every trainer assumes."""
        return self.bias is None and self.scale == 1 and not self.cap

    def logits(self, states: torch.Tensor, token_ids: torch.Tensor | None = None) -> torch.Tensor:
        """Compute the logits of all tokens, or of those in `token_ids`, in float32."""
        head = self.head if token_ids is None else self.head[token_ids]
        blocks = [states.float() @ block.float().T for block in head.split(_BLOCK_ROWS)]
        return self.finish(torch.cat(blocks, 1), token_ids)

    def finish(self, product: torch.Tensor, token_ids: torch.Tensor | None = None) -> torch.Tensor:
        """Apply the bias, scale and cap to the head's product, on its device and in its type."""
        if self.bias is not None:
            bias = self.bias if token_ids is None else self.bias[token_ids]
            product = product + bias.to(product)
        if self.cap:
            return (product * (self.scale / self.cap)).tanh() * self.cap
        return product * self.scale


class TargetFiles:
    """Reads the few tensors of a model that a trainer needs, unquantized and with its adapter.

    It runs none of the model's code. Its methods raise UnreadableWeightsError.
    """

    def __init__(self, model: str, revision: str | None = None, adapter: str | None = None) -> None:
        self.model, self.revision = model, revision
        with reading(model):
            path = find_file(model, "config.json", revision)
            if not path:
                raise FileNotFoundError("found no config.json")
            self.config: dict[str, Any] = json.loads(path.read_bytes())
        self.weights = WeightFiles(model, revision)
        self._adapter = Adapter(adapter) if adapter else None

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, with the defaults of its class if Transformers has it."""
        from transformers import CONFIG_MAPPING, AutoConfig

        if self.config.get("model_type") not in CONFIG_MAPPING:
            return self.config.get("text_config") or self.config.get("llm_config") or self.config
        with reading(self.model):
            whole = AutoConfig.from_pretrained(
                self.model, revision=self.revision, trust_remote_code=False
            )
        text = whole.get_text_config()
        values: dict[str, Any] = text.to_dict()
        return {usual: values.get(own) for usual, own in text.attribute_map.items()} | values

    def teacher(self) -> Teacher:
        name = self.module_name(HEAD) or self._required(EMBEDDINGS)  # the two may be tied
        head, config = self._adapted(name, HEAD), self.text_config
        scale = config.get("logit_scale") or config.get("lm_head_multiplier") or 1
        scale /= config.get("logits_scaling") or 1
        cap = config.get("final_logit_softcapping") or config.get("logits_soft_cap")
        was_quantized = is_quantized(self.weights.module(name))
        return Teacher(head["weight"], head.get("bias"), scale, cap, was_quantized)

    def embeddings(self) -> torch.Tensor:
        """Return them without any scale that the model applies, as vLLM gives them to a drafter."""
        return self._adapted(self._required(EMBEDDINGS), EMBEDDINGS)["weight"]

    def norms(self) -> list[FinalNorm]:
        """List the candidates for the final norm: a checkpoint gives weights, but no formula."""
        config = self.text_config
        eps = next((config[name] for name in _EPS_NAMES if config.get(name)), 1e-5)
        norms = []
        for name in _modules(self.weights.names, NORM):
            norm = self._adapted(name, NORM)
            weight = norm["weight"].float()
            bias = norm["bias"].float().numpy() if "bias" in norm else None
            norms += [
                FinalNorm(kind=kind, eps=eps, weight=(weight + one).numpy(), bias=bias)
                for kind in (("rms", "layer") if bias is None else ("layer", "rms"))
                for one in (0, 1)
            ]
        return norms

    def module_name(self, pattern: str) -> str | None:
        """Find the module outside the blocks whose name ends with this pattern."""
        return next(iter(_modules(self.weights.names, pattern)), None)

    def is_whole(self) -> bool:
        """Whether this is a folder with the blocks too, and not a copy of only a few tensors."""
        has_blocks = any(re.search(r"\.\d+\.", name) for name in self.weights.names)
        return has_blocks and self.weights.is_on_disk()

    def is_adapted(self) -> bool:
        """Whether the adapter changes the embeddings, the final norm or the head."""
        return bool(self._adapter and _modules(self._adapter.names, f"{HEAD}|{EMBEDDINGS}|{NORM}"))

    def plain_module(self, name: str) -> dict[str, torch.Tensor]:
        """Return a module's tensors, with a plain `weight` in place of quantized ones."""
        tensors = self.weights.module(name)
        if not tensors.keys() & WEIGHT_NAMES or not is_quantized(tensors):
            return tensors
        try:
            weight = plain_weight(tensors, self.config.get("quantization_config") or {})
        except (KeyError, IndexError, RuntimeError):
            raise UnreadableWeightsError(
                f"{self.model} has {name} in a quantization that hsdump cannot undo: name the "
                "model from which it was quantized"
            ) from None
        return {"weight": weight} | {key: tensors[key] for key in tensors.keys() & {"bias"}}

    def _required(self, pattern: str) -> str:
        if name := self.module_name(pattern):
            return name
        raise UnreadableWeightsError(f"{self.model} has no embeddings by any of the usual names")

    def _adapted(self, name: str, role: str) -> dict[str, torch.Tensor]:
        """An adapter may name a module otherwise than the checkpoint, so its role finds it."""
        tensors = self.plain_module(name)
        if self._adapter and (adapted := _modules(self._adapter.names, role)):
            with reading(f"the adapter of {self.model}"):
                return self._adapter.merged(adapted[0], tensors)
        return tensors


def has_norm(candidates: Iterable[FinalNorm], norm: FinalNorm) -> bool:
    """Whether `norm` is among a checkpoint's. Configs give eps many names, so it is left out."""
    return any(set(norm.differences(own)) <= {"eps"} for own in candidates)


def _modules(tensor_names: Iterable[str], pattern: str) -> list[str]:
    """List the modules outside the blocks whose names end with this pattern, shortest first."""
    own = "|".join([*WEIGHT_NAMES, r"base_layer\.weight", r"lora_A\.weight", "lora_embedding_A"])
    matches = (re.fullmatch(rf"((?:.+\.)?(?:{pattern}))\.(?:{own})", n) for n in tensor_names)
    found = {match[1] for match in matches if match and not _ELSEWHERE.search(match[0])}
    return sorted(found, key=lambda name: (len(name), name))
