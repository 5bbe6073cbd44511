"""Rows with a list of turns, as OpenAI and ShareGPT write them. The last answer may be a column."""

from hsdump.prepare.rows.conversation import is_answer
from hsdump.prepare.rows.fields import EMPTY, unpacked
from hsdump.prepare.rows.forms.base import ANSWER_COLUMNS, Columns, RowForm, Turns
from hsdump.prepare.rows.options import InputOptions


class MessagesForm(RowForm):
    name, rank = "messages", 20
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
