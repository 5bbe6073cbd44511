"""Finding an interface's implementations: each is a file in the interface's package."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic_core import core_schema

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Implementations by name, in alphabetical order.

    The first look-up imports every module of the package, and those call `add`. They must be quick
    to import, since `--help` lists the names. `Annotated[str, registry]` is a setting that takes
    one of them.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._items: dict[str, T] = {}
        self._is_loaded = False

    def add(self, name: str, item: T) -> None:
        if self._items.setdefault(name, item) is not item:
            raise ValueError(f"{self._package} has two implementations named {name!r}")

    def __getitem__(self, name: str) -> T:
        return self._loaded()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._loaded()))

    def __len__(self) -> int:
        return len(self._loaded())

    def __hash__(self) -> int:  # typing caches Annotated types by their arguments
        return id(self)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def _check(self, name: str) -> str:
        if name not in self:
            raise ValueError(f"expected one of {', '.join(self)}")
        return name

    def _loaded(self) -> dict[str, T]:
        if not self._is_loaded:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._is_loaded = True
        return self._items
