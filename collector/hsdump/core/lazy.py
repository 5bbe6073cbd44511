"""Heavy libraries, imported when first used, so that `--help` and `status` answer quickly."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["compiled_kernels", "mock", "pyarrow", "torch"]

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
    """`hsdump.core.kernels`, if these states gain by it and Numba is installed."""
    return _kernels() if states.is_cpu and states.numel() >= COMPILED_VALUES else None


@functools.cache
def _kernels() -> ModuleType | None:
    try:
        return importlib.import_module("hsdump.core.kernels")
    except Exception:  # built for another NumPy, Numba raises more than ImportError
        return None
