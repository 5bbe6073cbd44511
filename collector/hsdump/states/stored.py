"""One conversation as a file holds it, whatever the format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from hsdump.core.errors import DamagedError
from hsdump.files.mapping import fresh_bytes
from hsdump.states.layout import POST, PRE
from hsdump.states.norm import FinalNorm

COMPILED_VALUES = 1 << 18  # from this size, a tensor is worth a compiled pass


class MismatchError(DamagedError):
    """A file is whole but contradicts the dump's records. Either side may be the wrong one."""


@dataclass(frozen=True)
class Stored:
    path: Path
    id: str | None  # None, like the mask, where the file does not hold it
    input_ids: torch.Tensor
    loss_mask: torch.Tensor | None
    dtype: torch.dtype  # as stored; fp8 has become bf16 below
    aux: torch.Tensor  # [T, A, H]
    pre: torch.Tensor | None  # [T, H]
    post: torch.Tensor | None
    norm: FinalNorm | None = None

    def __post_init__(self) -> None:
        ids, mask = self.input_ids, self.loss_mask
        if ids.ndim != 1 or not len(ids) or ids.is_floating_point():
            raise DamagedError(f"{self.path} has token ids of {ids.dtype} {list(ids.shape)}")
        if mask is not None and mask.shape != ids.shape:
            raise DamagedError(f"{self.path} has a mask {list(mask.shape)} for {len(ids)} tokens")
        for states in (self.aux, self.pre, self.post):
            if states is not None and len(states) != len(ids):
                raise DamagedError(
                    f"{self.path} has {len(states)} rows of states for {len(ids)} tokens"
                )
        if self.norm and self.norm.weight.shape != self.aux.shape[2:]:
            raise DamagedError(f"{self.path} has states of another width than the final norm")

    def after_norm(self) -> torch.Tensor | None:
        """The last state after the norm, stored or derived."""
        if self.post is not None or self.pre is None or self.norm is None:
            return self.post
        pre, norm = self.pre, self.norm
        usual = pre.dtype == torch.bfloat16 and norm.kind == "rms" and norm.bias is None
        if not usual or pre.numel() < COMPILED_VALUES:
            return norm.apply(pre)
        from hsdump.codecs import kernels

        kernels.rms_norm(pre, norm.weight, norm.eps, post := _empty(pre.shape))
        return post

    def slots(self, layers: Sequence[int]) -> dict[str, torch.Tensor]:
        """Each state [T, H] under its slot's name, given the layers that `aux` holds."""
        found = dict(zip(map(str, layers), self.aux.unbind(1), strict=True))
        last = {PRE: self.pre, POST: self.after_norm()}
        return found | {slot: states for slot, states in last.items() if states is not None}


def dequantize(path: Path, states: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """fp8 [T, S, H] times its scales, as bf16."""
    if scales.shape not in ((*states.shape[:2], 1), (len(states), 1, 1)):
        raise DamagedError(f"{path} has scales {list(scales.shape)} for {list(states.shape)}")
    if states.numel() < COMPILED_VALUES:
        return (states.float() * scales).bfloat16()
    from hsdump.codecs import kernels

    kernels.dequantize(states, scales, result := _empty(states.shape))
    return result


def _empty(shape: torch.Size) -> torch.Tensor:
    return fresh_bytes(2 * shape.numel()).view(torch.bfloat16).view(shape)
