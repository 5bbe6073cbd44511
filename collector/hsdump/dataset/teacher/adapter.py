"""Merges a LoRA adapter, as PEFT saves one, into single modules of its model."""

import json
import re
from pathlib import Path

import torch

from hsdump.dataset.teacher.weight_files import WeightFiles, reading

_PREFIX = "base_model.model."


class Adapter:
    def __init__(self, folder: str) -> None:
        self._files = WeightFiles(folder)
        with reading(folder):
            self._config = json.loads(Path(folder, "adapter_config.json").read_bytes())
        self.names = [name.removeprefix(_PREFIX) for name in self._files.names]

    def merged(self, module: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Apply what the adapter has for its `module` to a `weight`, and a `bias` if any."""
        own = {
            name.removeprefix(f"{module}.").removeprefix("base_layer."): self._files.read(stored)
            for name, stored in zip(self.names, self._files.names, strict=True)
            if name.startswith(f"{module}.")
        }
        tensors = tensors | {name: own[name] for name in ("weight", "bias") if name in own}
        if "lora_A.weight" in own:
            left, right = own["lora_B.weight"], own["lora_A.weight"]
        elif "lora_embedding_A" in own:
            left, right = own["lora_embedding_A"].T, own["lora_embedding_B"].T
        else:
            return tensors
        scale = self._scale(module, rank=len(right))
        weight = torch.addmm(tensors["weight"].float(), left.float(), right.float(), alpha=scale)
        return tensors | {"weight": weight}

    def _scale(self, module: str, rank: int) -> float:
        alpha = self._config.get("lora_alpha", rank)
        for pattern, value in (self._config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = value
                break
        return float(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))
