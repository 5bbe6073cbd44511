"""Replacing a trainer's own functions, where it has no setting or file for what hsdump needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hsdump.common.errors import UsageError


def hook_point(owner: Any, name: str) -> Any:
    """Return an attribute of a trainer's module, class or model, or stop if it has none."""
    if not hasattr(owner, name):
        label = getattr(owner, "__name__", type(owner).__name__)
        raise UsageError(
            f"this version of the trainer has no {label}.{name}, which hsdump needs. Install the "
            "tested one, with hsdump's extra of the trainer's name"
        )
    return getattr(owner, name)


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    originals = {name: hook_point(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
