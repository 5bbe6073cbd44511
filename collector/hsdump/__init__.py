"""Hidden states for training speculative-decoding drafters.

The names below are the whole public interface. They load on first use, so importing is quick.
"""

import importlib
from typing import Any

_EXPORTS = {
    "HsdumpError": "hsdump.errors",
    "UsageError": "hsdump.errors",
    "RunConfig": "hsdump.config",
    "run": "hsdump.job",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'hsdump' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
