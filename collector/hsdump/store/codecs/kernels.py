"""Loads the optional kernels: Numba's on a CPU, and Triton's on a GPU. Torch is the fallback."""

import functools
import importlib
from types import ModuleType

from hsdump.common.errors import first_line
from hsdump.common.lazy import torch
from hsdump.common.terminal import log

COMPILED_VALUES = 1 << 18  # a smaller tensor is not worth the second that compiling takes


def compiled_kernels(states: "torch.Tensor") -> ModuleType | None:
    """Return `cpu_kernels` if these states are large enough to gain by it, and Numba works."""
    if states.is_cpu and states.numel() >= COMPILED_VALUES:
        return _load("cpu_kernels", "numba")
    return None


def gpu_kernels(states: "torch.Tensor") -> ModuleType | None:
    """Return `gpu_kernels` if these states are on a GPU with bf16, and Triton works."""
    if states.is_cuda and torch.cuda.get_device_capability(states.device) >= (8, 0):
        return _load("gpu_kernels", "triton")
    return None


@functools.cache
def _load(module: str, library: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"hsdump.store.codecs.{module}")
    except Exception as error:  # also with an unsuitable NumPy, or without a C compiler
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == library
        if not is_absent:
            log(
                f"warning: {library} is installed but does not work ({first_line(error)}), so "
                f"torch does its work: the same results, several times slower. Reinstall {library}."
            )
        return None
