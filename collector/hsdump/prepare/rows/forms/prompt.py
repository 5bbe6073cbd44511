"""Rows with a prompt and its response, each a text or turns, and perhaps a history."""

from hsdump.prepare.rows.fields import unpacked
from hsdump.prepare.rows.forms.base import ANSWER_COLUMNS, Columns, RowForm, Turns
from hsdump.prepare.rows.options import InputOptions

_PAIR = ("user", "assistant")


class PromptForm(RowForm):
    name, rank = "prompt", 40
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
