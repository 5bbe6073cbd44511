"""e4m3 values, with a float32 scale for each token and slot. They read back as bf16."""

from __future__ import annotations

from collections.abc import Sequence

from hsdump.common.lazy import torch
from hsdump.store.codecs.base import Codec, CodecPart, peak
from hsdump.store.codecs.kernels import compiled_kernels
from hsdump.store.containers.mapping import block_rows, fresh_tensor

FP8_MAX = 448.0
_SMALLEST_SCALE = 1e-30  # a state of zeros must not divide by zero


class Fp8(Codec):
    name = "fp8"
    cosine_loss = 0.0005

    def parts(self, num_slots: int, hidden_size: int, num_last: int) -> Sequence[CodecPart]:
        return [
            CodecPart("", "fp8", (num_slots, hidden_size)),
            CodecPart("_scales", "fp32", (num_slots, 1)),
        ]

    def encode(
        self, states: Sequence[torch.Tensor], parts: Sequence[torch.Tensor], peaks: torch.Tensor
    ) -> None:
        values, scales = parts
        for slot, source in enumerate(states):
            peaks[:, slot] = peak(source)
        torch.div(peaks[..., None], FP8_MAX, out=scales).clamp_(min=_SMALLEST_SCALE)
        for slot, source in enumerate(states):
            torch.div(source, scales[:, slot], out=values[:, slot])

    def decode(self, parts: Sequence[torch.Tensor], hidden_size: int) -> torch.Tensor:
        values, scales = parts
        # speculators' own files have one scale for all the slots of a token.
        if values.ndim != 3 or scales.shape not in ((*values.shape[:2], 1), (len(values), 1, 1)):
            raise ValueError(f"scales {list(scales.shape)} for {list(values.shape)}")
        states = fresh_tensor(values.shape, torch.bfloat16, values.device)
        if kernels := compiled_kernels(states):
            kernels.dequantize(values, scales, states)
            return states
        step = block_rows(states)
        for source, scale, target in zip(
            values.split(step), scales.split(step), states.split(step), strict=True
        ):
            target.copy_(source.float().mul_(scale))
        return states
