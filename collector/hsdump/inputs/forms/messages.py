"""Rows with a list of turns, as OpenAI and ShareGPT write them."""

from hsdump.inputs.forms.base import Columns, RowForm, Turns
from hsdump.inputs.options import InputOptions
from hsdump.inputs.turns import read_turns


class MessagesForm(RowForm):
    name, rank = "messages", 20

    def read(self, columns: Columns, options: InputOptions) -> Turns | None:
        if not options.messages_column and (options.prompt_column or options.response_column):
            return None
        turns = columns.get(options.messages_column, "messages", "conversations", "conversation")
        return None if turns in (None, "", []) else read_turns(turns)
