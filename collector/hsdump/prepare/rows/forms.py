"""Row forms: the ways in which datasets lay out a conversation in a row's columns."""

import re
import reprlib
from abc import ABC, abstractmethod
from itertools import zip_longest
from typing import Any, ClassVar, TypeGuard

from hsdump.prepare.rows.conversation import (
    IMAGE_MARK,
    Message,
    RowError,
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
    """A row's columns. A form takes those that it uses, and the rest may be reported as unused."""

    def __init__(self, data: dict[str, Any], reader: TurnReader, wants_answer: bool) -> None:
        super().__init__(data)
        self.wants_answer = wants_answer
        self.reader = reader

    def as_turns(self, role: str, value: Any) -> Turns:
        """Read a prompt or a response, which is a text or, as TRL writes them, a list of turns."""
        if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
            parsed = unpacked(value)
            if are_turns(parsed):
                return self.reader.turns(parsed)
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, dict) and Fields(first).name_of(None, "role", "from"):
            return self.reader.turns(value if isinstance(value, list) else [value])
        return self.reader.turn_of(role, value)

    def with_answer(self, prompt: Turns, answer: Any) -> Turns:
        """Append an answer to a prompt. If the answer repeats the prompt, that counts once."""
        if _are_texts(answer) and len(answer) > 1:
            raise _count_mismatch(1, len(answer))
        turns = self.as_turns("assistant", answer)
        if len(turns) == 1:
            return prompt + turns
        if turns[0]["role"] == "system" and prompt[0]["role"] != "system":
            prompt = turns[:1] + prompt
        in_prompt = [(m["role"], m["content"].strip()) for m in prompt]
        in_answer = [(m["role"], m["content"].strip()) for m in turns]
        sizes = range(min(len(in_prompt), len(in_answer) - 1), 0, -1)
        num_repeated = next((n for n in sizes if in_prompt[-n:] == in_answer[:n]), 0)
        return prompt + turns[num_repeated:]


class RowForm(ABC):
    """One layout of a row. `parse_row` tries each form, and the first that reads the row wins."""

    columns: ClassVar[tuple[str, ...]]  # the usual names of the columns that identify this form
    is_tokenized = False

    @abstractmethod
    def read(self, columns: Columns, options: InputOptions) -> Tokens | Text | Turns | None:
        """Read the row, or return None and take no column if it has another form."""


class MessagesForm(RowForm):
    """Rows with a list of turns, like OpenAI's or ShareGPT's. The last answer may be a column."""

    columns = ("messages", "conversations", "conversation")

    def read(self, columns: Columns, options: InputOptions) -> Turns | None:
        has_prompt = options.response_column and columns.get(None, "prompt", "instruction")
        if not options.messages_column and (options.prompt_column or has_prompt):
            return None
        name = columns.name_of(options.messages_column, *self.columns)
        given = unpacked(columns.get(options.messages_column, *self.columns))
        if given in EMPTY:
            return None
        columns.take(name)
        turns = columns.reader.turns(given)
        if not turns or (is_answer(turns[-1]) and not options.response_column):
            return turns
        answer = columns.take(options.response_column, *ANSWER_COLUMNS)
        if answer in EMPTY and options.response_column and columns.wants_answer:
            raise RowError(
                "no_assistant",
                f"its {options.response_column!r} is empty; fill in or remove the row",
            )
        if answer in EMPTY or not columns.wants_answer:
            return turns
        if turns[-1]["role"] == "assistant" and len(turns) > 1:
            columns.left[f"{name}.last_answer"] = turns.pop()
        return columns.with_answer(turns, answer)


class QuestionsForm(RowForm):
    """Rows that list a user's texts, as MT-bench's do, and perhaps as many answers."""

    columns = ("turns",)

    def read(self, columns: Columns, options: InputOptions) -> Turns | None:
        if options.messages_column and not options.prompt_column:
            return None
        name = columns.name_of(options.prompt_column, "prompt", "instruction", *self.columns)
        questions = name and columns.get(name)
        if name in self.columns:  # in a prompt, a text that looks like a list is just that
            questions = unpacked(questions)
        if not _are_texts(questions) or (len(questions) == 1 and name not in self.columns):
            return None
        columns.take(name)
        given = columns.take(options.response_column, *ANSWER_COLUMNS)
        answers = [] if given in EMPTY or not columns.wants_answer else unpacked(given)
        if answers and not _are_texts(answers):
            answers = [given]
        if answers and len(answers) != len(questions):
            raise _count_mismatch(len(questions), len(answers))
        turns = _history(columns)
        for question, answer in zip_longest(questions, answers, fillvalue=""):
            turns += columns.as_turns("user", question) + columns.as_turns("assistant", answer)
        return turns


def _are_texts(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and bool(value) and all(isinstance(it, str) for it in value)


def _count_mismatch(questions: int, answers: int) -> RowError:
    return unsupported(f"{answers} answer(s) for {questions} question(s); give one for each")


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
        return turns if answer is None or not turns else columns.with_answer(turns, answer)

    def prompt(self, columns: Columns, options: InputOptions) -> Turns:
        return columns.as_turns("user", columns.take(options.prompt_column, *self.columns))


def _history(columns: Columns) -> Turns:
    """Read the `history` column, which holds earlier turns or [prompt, answer] pairs."""
    history = unpacked(columns.take("history")) or []
    if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        history = [{"user": prompt, "assistant": answer} for prompt, answer in history]
    return columns.reader.turns(history)


class AlpacaForm(PromptForm):
    """Alpaca's rows, and Dolly's: a blank line joins `input` or `context` to the instruction."""

    def read(self, columns: Columns, options: InputOptions) -> Turns | None:
        has_instruction = columns.name_of(options.prompt_column, *self.columns) == "instruction"
        return super().read(columns, options) if has_instruction else None

    def prompt(self, columns: Columns, options: InputOptions) -> Turns:
        turns = super().prompt(columns, options)
        extra = columns.take(None, "input", "context")
        if not turns or extra in (None, []):
            return turns
        for turn in columns.reader.turn_of("user", extra):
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
