"""Heavy libraries, imported when first used, so that `--help` and `status` answer quickly."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["mock", "pyarrow", "torch"]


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
