"""The model's final norm as plain numbers, so that a reader needs no model to apply it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import BaseModel

from hsdump.common.errors import HsdumpError
from hsdump.common.lazy import torch
from hsdump.common.wire import Float32Array
from hsdump.store.codecs.kernels import compiled_kernels
from hsdump.store.containers.mapping import block_rows, fresh_tensor

MAX_ERROR = 0.015  # relative, per token; bf16 rounding alone gives about 0.003
_TIE = 0.0003  # two formulas whose errors are this close differ only by rounding
_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")


class FinalNorm(BaseModel):
    kind: Literal["rms", "layer"]  # "layer" subtracts the mean first
    eps: float
    weight: Float32Array  # as applied: Gemma's 1 + w is folded in
    bias: Float32Array | None = None

    def apply(self, pre: torch.Tensor) -> torch.Tensor:
        """Apply the norm to states [..., H]. It is computed in float32, and keeps their type."""
        width = pre.shape[-1]
        rows = pre.reshape(-1, width)
        post = fresh_tensor(rows.shape, pre.dtype, pre.device)
        has_kernel = pre.dtype == torch.bfloat16 and self.kind == "rms" and self.bias is None
        if has_kernel and (kernels := compiled_kernels(rows)):
            kernels.rms_norm(rows, self.weight, self.eps, post)
            return post.view(pre.shape)
        step = block_rows(rows)
        scratch = torch.empty_like(post[:step], dtype=torch.float32)
        weight = torch.from_numpy(self.weight).to(pre.device)
        bias = None if self.bias is None else torch.from_numpy(self.bias).to(pre.device)
        for source, target in zip(rows.split(step), post.split(step), strict=True):
            x = scratch[: len(source)].copy_(source)
            if self.kind == "layer":
                x -= x.mean(-1, keepdim=True)
            mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(width)
            x.mul_(mean_square.add_(self.eps).rsqrt_()).mul_(weight)
            if bias is not None:
                x += bias
            target.copy_(x)
        return post.view(pre.shape)

    def differences(self, other: FinalNorm) -> list[str]:
        """Name the fields that differ by more than the rounding of a 16-bit load."""
        agrees = {
            "kind": self.kind == other.kind,
            "eps": math.isclose(self.eps, other.eps, rel_tol=0.01),
            "weight": _are_close(self.weight, other.weight),
            "bias": _are_close(self._bias_or_zeros(), other._bias_or_zeros()),
        }
        return [name for name, is_same in agrees.items() if not is_same]

    def same_as(self, other: FinalNorm) -> bool:
        return not self.differences(other)

    def _bias_or_zeros(self) -> np.ndarray:
        return np.zeros_like(self.weight) if self.bias is None else self.bias


def _are_close(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and bool(np.allclose(one, other, rtol=0.01, atol=0.01))


def fit_norm(decoder: torch.nn.Module, pre: torch.Tensor, post: torch.Tensor) -> FinalNorm | None:
    """Find the formula that turns the engine's `pre` into its `post`, or None if none does."""
    pre, post = pre.float().cpu(), post.float().cpu()
    usable = pre.isfinite().all(-1) & post.isfinite().all(-1) & post.any(-1)
    if not usable.any():
        raise HsdumpError(
            "the model's last state is NaN, infinite or zero for every token of a test prompt: "
            "check its weights and their dtype"
        )
    pre, post = pre[usable], post[usable]

    def error(norm: FinalNorm) -> float:
        return float(((norm.apply(pre) - post).norm(dim=-1) / post.norm(dim=-1)).max())

    fits = [(error(norm), norm) for norm in _candidates(decoder, pre.shape[-1])]
    fits = [(found, norm) for found, norm in fits if found <= MAX_ERROR]
    if not fits:
        return None
    # Both kinds fit states whose mean is zero. The first one wins, so that all engines agree.
    least = min(found for found, _ in fits)
    return next(norm for found, norm in fits if found <= least + _TIE)


class NormFit(BaseModel):
    """The cosine of the engine's `post` with `pre` under the model's norm, once and twice."""

    once: float
    twice: float


def try_own_norm(decoder: torch.nn.Module, pre: torch.Tensor, post: torch.Tensor) -> NormFit | None:
    """Apply the model's own norm module, to explain why no formula fits.

    Returns None if the model has no norm that takes these states.
    """
    fits = []
    for module in final_norm_modules(decoder):
        with contextlib.suppress(TypeError, RuntimeError), torch.inference_mode():
            once = module(pre.clone())
            cosines = (
                torch.cosine_similarity(x.float(), post.float())
                for x in (once, module(once.clone()))
            )
            first, second = (float(cosine.nan_to_num().median()) for cosine in cosines)
            fits.append(NormFit(once=first, twice=second))
    return max(fits, key=lambda fit: fit.once, default=None)


def final_norm_modules(decoder: torch.nn.Module) -> list[torch.nn.Module]:
    return [child for child in decoder.children() if "norm" in type(child).__name__.lower()]


def _candidates(decoder: torch.nn.Module, width: int) -> Iterator[FinalNorm]:
    """Yield each formula that a norm module may stand for, first the kind in its class's name."""
    for module in final_norm_modules(decoder):
        eps = next((getattr(module, name) for name in _EPS_NAMES if hasattr(module, name)), None)
        weight, bias = (_parameter(module, name, width) for name in ("weight", "bias"))
        weights = [np.ones(width, np.float32)] if weight is None else [weight, weight + 1]
        is_named_rms = "rms" in type(module).__name__.lower()
        for kind in ("rms", "layer") if is_named_rms else ("layer", "rms"):
            for applied in weights:
                yield FinalNorm(kind=kind, eps=eps or 1e-5, weight=applied, bias=bias)


def _parameter(module: torch.nn.Module, name: str, width: int) -> np.ndarray | None:
    value = getattr(module, name, None)
    if getattr(value, "shape", None) != (width,):
        return None
    return np.array(getattr(module, name).detach().float().cpu().numpy())
