"""A row form is one way to write a conversation in a row's columns."""

import re
import reprlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from hsdump.prepare.rows.conversation import (
    IMAGE_MARK,
    Message,
    Text,
    Tokens,
    is_answer,
    unsupported,
)
from hsdump.prepare.rows.fields import EMPTY, Fields, check_unicode, unpacked
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.turns import TurnReader, are_turns

Turns = list[Message]

ANSWER_COLUMNS = ("response", "completion", "output")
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
    """`rows.py` tries each form on a row, and the first that reads it wins."""

    columns: ClassVar[tuple[str, ...]]  # the usual names of those that mark a row as its own
    is_tokenized = False

    @abstractmethod
    def read(self, columns: Columns, options: InputOptions) -> Tokens | Text | Turns | None:
        """None, with no column taken, if the row is not in this form. Raises RowError."""


class MessagesForm(RowForm):
    """Rows with a list of turns, like OpenAI's or ShareGPT's. The last answer may be a column."""

    columns = ("messages", "conversations", "conversation")

    def read(self, columns: Columns, options: InputOptions) -> Turns | None:
        has_own_prompt = options.response_column and columns.get(None, "prompt", "instruction")
        if not options.messages_column and (options.prompt_column or has_own_prompt):
            return None
        name = columns.name_of(options.messages_column, *self.columns)
        given = unpacked(columns.get(options.messages_column, *self.columns))
        if given in EMPTY:
            return None
        columns.take(name)
        turns = columns.reader.turns(given)
        if not turns or (is_answer(turns[-1]) and not options.response_column):
            return turns
        if (
            answer := columns.take(options.response_column, *ANSWER_COLUMNS)
        ) in EMPTY or not columns.wants_answer:
            return turns
        if turns[-1]["role"] == "assistant" and len(turns) > 1:
            columns.left[f"{name}.last_answer"] = turns.pop()
        return columns.answered(turns, answer)


_PAIR = ("user", "assistant")


class PromptForm(RowForm):
    """Rows with a prompt and its response, each a text or turns, and perhaps a history."""

    columns = ("prompt", "instruction", "input")

    def read(self, columns: Columns, options: InputOptions) -> Turns | None:
        if options.messages_column and not options.prompt_column:
            return None
        if columns.get(options.prompt_column, *self.columns) in (None, []):
            return None
        turns = self.prompt(columns, options)
        turns = _history(columns) + turns
        answer = columns.take(options.response_column, *ANSWER_COLUMNS)
        return turns if answer is None or not turns else columns.answered(turns, answer)

    def prompt(self, columns: Columns, options: InputOptions) -> Turns:
        return columns.side("user", columns.take(options.prompt_column, *self.columns))


def _history(columns: Columns) -> Turns:
    """Earlier turns, as such or as pairs of a prompt and its answer."""
    history = unpacked(columns.take("history")) or []
    if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        history = [dict(zip(_PAIR, pair, strict=True)) for pair in history]
    return columns.reader.turns(history)


class AlpacaForm(PromptForm):
    """Alpaca's rows, and Dolly's: a blank line joins `input` or `context` to the instruction."""

    def read(self, columns: Columns, options: InputOptions) -> Turns | None:
        is_own = columns.name_of(options.prompt_column, *self.columns) == "instruction"
        return super().read(columns, options) if is_own else None

    def prompt(self, columns: Columns, options: InputOptions) -> Turns:
        turns = super().prompt(columns, options)
        extra = columns.take(None, "input", "context")
        for turn in columns.reader.said("user", extra) if turns and extra not in (None, []) else ():
            texts = (turns[-1]["content"], turn["content"])
            if "images" in turn:
                turns[-1].setdefault("images", []).extend(turn["images"])
            turns[-1]["content"] = "\n\n".join(
                text for text in texts if text.strip() or IMAGE_MARK in text
            )
        return turns


class TextForm(RowForm):
    """Rows of plain text, or of a chat that is rendered already."""

    columns = ("text",)

    def read(self, columns: Columns, options: InputOptions) -> Text | None:
        if options.names_turns or (text := columns.take(options.text_column, "text")) is None:
            return None
        if not isinstance(text, str):
            raise unsupported(f"the text is {reprlib.repr(text)}; give a string")
        check_unicode(text, "the text")
        return Text(text)
