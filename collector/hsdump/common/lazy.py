"""Heavy libraries, imported when first used, so that `--help` and `status` answer quickly."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["compiled_kernels", "gpu_kernels", "mock", "pyarrow", "torch"]

COMPILED_VALUES = 1 << 18  # a smaller tensor is not worth the second that compiling takes


class _LazyModule:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self.__name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    from unittest import mock

    import pyarrow
    import torch
else:
    pyarrow, torch = _LazyModule("pyarrow"), _LazyModule("torch")
    mock = _LazyModule("unittest.mock")


def compiled_kernels(states: "torch.Tensor") -> ModuleType | None:
    """`hsdump.common.kernels`, if these states gain by it and Numba is installed."""
    return _kernels("kernels") if states.is_cpu and states.numel() >= COMPILED_VALUES else None


def gpu_kernels(states: "torch.Tensor") -> ModuleType | None:
    """`hsdump.common.gpu_kernels`, if these states are on a GPU and Triton works."""
    has_bf16 = states.is_cuda and torch.cuda.get_device_capability(states.device) >= (8, 0)
    return _kernels("gpu_kernels") if has_bf16 else None


@functools.cache
def _kernels(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"hsdump.common.{name}")
    except Exception:  # not only ImportError, with another NumPy or without a C compiler
        return None
