"""Rows of plain text, or of a chat that is rendered already."""

import reprlib

from hsdump.prepare.rows.conversation import Text, unsupported
from hsdump.prepare.rows.fields import check_unicode
from hsdump.prepare.rows.forms.base import Columns, RowForm
from hsdump.prepare.rows.options import InputOptions


class TextForm(RowForm):
    name, rank = "text", 50
    columns = ("text",)

    def read(self, columns: Columns, options: InputOptions) -> Text | None:
        if options.names_turns or (text := columns.take(options.text_column, "text")) is None:
            return None
        if not isinstance(text, str):
            raise unsupported(f"the text is {reprlib.repr(text)}; give a string")
        check_unicode(text, "the text")
        return Text(text)
