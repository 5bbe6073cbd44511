"""A row form is one way to write a conversation in a row's columns."""

import functools
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from hsdump.core.registry import Registry
from hsdump.inputs.conversation import Tokens
from hsdump.inputs.options import InputOptions
from hsdump.inputs.turns import fields

Turns = list[dict[str, Any]]


class Columns:
    """A row's values by column name, in any letter case."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data
        self.found = fields(data)

    def get(self, chosen: str | None, *usual: str) -> Any:
        """The value in the column that a flag chose, or else in the first usual one in use."""
        if chosen is not None:
            value = self.found.get(chosen.strip().lower())
            return value if value is None else self._data.get(chosen, value)
        for name in usual:
            if self.found.get(name, "") not in ("", []):
                return self.found[name]
        return next((self.found[name] for name in usual if name in self.found), None)


class RowForm(ABC):
    """A subclass that sets `name` is tried on every row, in the order of `rank`."""

    name: ClassVar[str]
    rank: ClassVar[int]
    is_tokenized = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ROW_FORMS.add(cls.name, cls())

    @abstractmethod
    def read(self, columns: Columns, options: InputOptions) -> Tokens | Turns | None:
        """None if the row is not in this form. Raises RowError if it is, but cannot be used."""


ROW_FORMS: Registry[RowForm] = Registry("hsdump.inputs.forms")


@functools.cache
def ranked_forms() -> list[RowForm]:
    return sorted(ROW_FORMS.values(), key=lambda form: form.rank)
