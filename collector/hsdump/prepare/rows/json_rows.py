"""Splitting JSON text into rows: JSON Lines, the items of an array, or indented objects.

A broken line of JSON Lines costs only its own row. In the other two layouts nothing shows where a
broken value ends, so it raises BrokenFileError.

Values are found with `json` itself, so that a row reads the same in every layout. Streaming parsers
such as ijson refuse the NaN that pandas writes, and silently replace a lone surrogate.
"""

import json
import re
from collections.abc import Iterator

from hsdump.prepare.rows.records import DECODER, MAX_ROW_CHARS, Payload, too_large
from hsdump.prepare.rows.text_stream import BrokenFileError

# Also the BOMs inside joined files, and the Ctrl-Z or NULs that DOS tools and crashes leave.
_BLANK = " \t\r\n\f\v\xa0\ufeff\x1a\x00"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_NOT_SEPARATOR = re.compile(f"[^{_BLANK},]")
_FIRST_LINE_AND_NEXT_CHAR = re.compile(f"([^\r\n]*+)[\r\n][{_BLANK}]*+(.)")
_COMMENT = re.compile(r"(```|//|#)[^\r\n]{0,1000}([\r\n]|$)")  # or a Markdown fence
_LOOKAHEAD_CHARS = 1 << 20
_MAX_TOKEN_CHARS = 16  # a JSON error this close to the buffer's end may be a token that is cut


class _TextBuffer:
    """A window on a file's text. The unread text is `text[at:]`, and then what `grow` adds."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self.text = ""
        self.at = 0
        self._line, self._column = 1, 1  # of text[0] in the file

    def grow(self) -> bool:
        """Drop the text that was read and at least double the rest. False at the file's end."""
        parts = [self.text[self.at :]]
        added = 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > len(parts[0]):
                break
        self._line, self._column = self._line_and_column(self.at)
        self.text, self.at = "".join(parts), 0
        return added > 0

    @property
    def is_over_row_limit(self) -> bool:
        return len(self.text) - self.at > MAX_ROW_CHARS

    def skip_to(self, pattern: re.Pattern[str]) -> bool:
        """Move to the next character that matches. False if the file has none."""
        while not (match := pattern.search(self.text, self.at)):
            self.at = len(self.text)
            if not self.grow():
                return False
        self.at = match.start()
        return True

    def error(self, cause: str, offset: int = 0) -> BrokenFileError:
        """Return an error about the character `offset` places into the unread text."""
        line, column = self._line_and_column(self.at + offset)
        return BrokenFileError(
            f"line {line}, column {column}: {cause}; mend the file, or copy or download it again"
        )

    def _line_and_column(self, position: int) -> tuple[int, int]:
        last_newline = self.text.rfind("\n", 0, position)
        if last_newline < 0:
            return self._line, self._column + position
        return self._line + self.text.count("\n", 0, position), position - last_newline


def split_rows(chunks: Iterator[str]) -> Iterator[Payload]:
    """Yield each row's text. The first line and the start of the second tell the layout."""
    buffer = _TextBuffer(chunks)
    while buffer.skip_to(_NOT_BLANK) and (comment := _take_comment(buffer)):
        yield comment  # an invalid row, which must not make an array below it read as lines

    while not (head := _FIRST_LINE_AND_NEXT_CHAR.match(buffer.text, buffer.at)):
        if len(buffer.text) > _LOOKAHEAD_CHARS or not buffer.grow():
            break
    first_line, next_char = (head[1].rstrip(), head[2]) if head else (buffer.text[buffer.at :], "")
    is_unclosed = first_line.endswith(("[", "{", ",", ":"))
    continues = is_unclosed or (next_char in ("]", "}", ",") and not _is_json(first_line))
    is_array = first_line.startswith("[") and (continues or next_char in ("", "`"))
    is_indented_object = first_line.startswith("{") and is_unclosed and next_char == '"'
    if is_array or is_indented_object:
        yield from _values(buffer)
    else:
        yield from _lines(buffer, newline="\r" if head and "\n" not in buffer.text else "\n")


def _take_comment(buffer: _TextBuffer) -> str | None:
    match = _COMMENT.match(buffer.text, buffer.at)
    if not match:
        return None
    buffer.at = match.end()
    return match[0]


def _is_json(text: str) -> bool:
    try:
        DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _lines(buffer: _TextBuffer, newline: str) -> Iterator[Payload]:
    while buffer.skip_to(_NOT_BLANK):
        while (end := buffer.text.find(newline, buffer.at)) < 0:
            if buffer.is_over_row_limit or not buffer.grow():
                end = len(buffer.text)
                break
        if end - buffer.at > MAX_ROW_CHARS:
            yield too_large()
            buffer.skip_to(re.compile(newline))
        else:
            yield buffer.text[buffer.at : end].rstrip(_BLANK)
            buffer.at = end


def _values(buffer: _TextBuffer) -> Iterator[Payload]:
    """Yield each top-level value, or each of its items if it is an array."""
    in_array = False
    while buffer.skip_to(_NOT_SEPARATOR):
        if buffer.text[buffer.at] == ("]" if in_array else "["):
            in_array = not in_array
            buffer.at += 1
        elif not in_array and (comment := _take_comment(buffer)):
            yield comment
        else:
            yield _take_value(buffer)
    if in_array:
        raise buffer.error("the file ends inside a JSON array")


def _take_value(buffer: _TextBuffer) -> str:
    while True:
        try:
            length = DECODER.raw_decode(buffer.text, buffer.at)[1] - buffer.at
        except json.JSONDecodeError as error:
            offset = error.pos - buffer.at
            is_near_end = error.pos > len(buffer.text) - _MAX_TOKEN_CHARS
            may_be_cut = is_near_end or error.msg.startswith("Unterminated")
            if may_be_cut and buffer.is_over_row_limit:
                break
            if may_be_cut and buffer.grow():
                continue
            raise buffer.error(f"not JSON ({error.msg.removesuffix(' at')})", offset) from None
        except (RecursionError, ValueError):
            raise buffer.error("a row is nested too deep, or has a huge number") from None
        if length > MAX_ROW_CHARS:
            break
        # A number at the buffer's end may go on in the next chunk.
        if buffer.at + length < len(buffer.text) or not buffer.grow():
            buffer.at += length
            return buffer.text[buffer.at - length : buffer.at]
    raise buffer.error(f"a row has over {MAX_ROW_CHARS:,} characters")
