"""Alpaca's rows, and Dolly's: a blank line joins `input` or `context` to the instruction."""

from hsdump.prepare.rows.conversation import IMAGE_MARK
from hsdump.prepare.rows.forms.base import Columns, Turns
from hsdump.prepare.rows.forms.prompt import PromptForm
from hsdump.prepare.rows.options import InputOptions


class AlpacaForm(PromptForm):
    name, rank = "alpaca", 30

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
