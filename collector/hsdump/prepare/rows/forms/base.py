"""A row form is one way to write a conversation in a row's columns."""

import functools
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from hsdump.common.registry import Registry
from hsdump.prepare.rows.conversation import Message, Text, Tokens
from hsdump.prepare.rows.fields import Fields, unpacked
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.turns import TurnReader, are_turns

Turns = list[Message]

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


class Columns(Fields):
    """A row. A form takes the columns that it uses, and what is left may be reported."""

    def __init__(self, data: dict[str, Any], reader: TurnReader, wants_answer: bool) -> None:
        super().__init__(data)
        self.wants_answer = wants_answer
        self.reader = reader

    def side(self, role: str, value: Any) -> Turns:
        """A prompt or a response is a text or, as TRL writes them, a list of turns."""
        if (
            isinstance(value, str)
            and _LIST_OF_OBJECTS.match(value)
            and are_turns(turns := unpacked(value))
        ):
            return self.reader.turns(turns)
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, dict) and Fields(first).name_of(None, "role", "from"):
            return self.reader.turns(value if isinstance(value, list) else [value])
        return self.reader.said(role, value)

    def answered(self, prompt: Turns, answer: Any) -> Turns:
        """Preference data often repeat the prompt in the answer's turns. It counts once."""
        turns = self.side("assistant", answer)
        if len(turns) == 1:
            return prompt + turns
        if turns[0]["role"] == "system" and prompt[0]["role"] != "system":
            prompt = turns[:1] + prompt
        ours, theirs = (
            [(m["role"], m["content"].strip()) for m in each] for each in (prompt, turns)
        )
        sizes = range(min(len(ours), len(theirs) - 1), 0, -1)
        return prompt + turns[next((n for n in sizes if ours[-n:] == theirs[:n]), 0) :]


class RowForm(ABC):
    """A subclass that sets `name` is tried on every row, in the order of `rank`."""

    name: ClassVar[str]
    rank: ClassVar[int]
    columns: ClassVar[tuple[str, ...]]  # the usual names of those that mark a row as its own
    is_tokenized = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ROW_FORMS.add(cls.name, cls())

    @abstractmethod
    def read(self, columns: Columns, options: InputOptions) -> Tokens | Text | Turns | None:
        """None, with no column taken, if the row is not in this form. Raises RowError."""


ROW_FORMS: Registry[RowForm] = Registry("hsdump.prepare.rows.forms")
ANSWER_COLUMNS = ("response", "completion", "output")


@functools.cache
def ranked_forms() -> list[RowForm]:
    return sorted(ROW_FORMS.values(), key=lambda form: form.rank)
