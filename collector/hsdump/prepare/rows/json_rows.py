"""Cutting JSON text into rows: one a line, the items of an array, or indented objects."""

import json
import re
from collections.abc import Iterator

from hsdump.prepare.rows.conversation import RowError
from hsdump.prepare.rows.records import DECODER, MAX_ROW_CHARS, Payload, too_large
from hsdump.prepare.rows.text_stream import StreamDamage

# Also the BOMs inside joined files, and the Ctrl-Z or NULs that DOS tools and crashes leave.
_BLANK = " \t\r\n\f\v\xa0\ufeff\x1a\x00"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_NOT_SEPARATOR = re.compile(f"[^{_BLANK},]")
_TWO_LINES = re.compile(f"([^\r\n]*+)[\r\n][{_BLANK}]*+(.)")
_REMARK = re.compile(r"(```|//|#)[^\r\n]{0,1000}[\r\n]")
_STRUCTURE = re.compile(r'\\.?|"|[\[{]+|[\]}]+|,', re.DOTALL)
_LOOKAHEAD = 1 << 20


class _TextBuffer:
    """The unread text is `text[at:]` and whatever `grow` can still add."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self.text = ""
        self.at = 0
        self.damage: StreamDamage | None = None

    def grow(self) -> bool:
        """Forget what was read and at least double the rest. False at the end of the file."""
        parts = [self.text[self.at :]]
        added = 0
        try:
            for chunk in self._chunks:
                parts.append(chunk)
                added += len(chunk)
                if added > len(parts[0]):
                    break
        except StreamDamage as damage:
            self.damage = damage
        self.text, self.at = "".join(parts), 0
        return added > 0

    @property
    def overfull(self) -> bool:
        return len(self.text) - self.at > MAX_ROW_CHARS

    def seek(self, pattern: re.Pattern[str], keep: int = 0) -> bool:
        """Move to the next match. `keep` is how far one may reach back over a chunk's edge."""
        while not (match := pattern.search(self.text, self.at)):
            self.at = max(self.at, len(self.text) - keep)
            if not self.grow():
                self.at = len(self.text)
                return False
        self.at = match.start()
        return True


def split_rows(chunks: Iterator[str]) -> Iterator[Payload]:
    window = _TextBuffer(chunks)
    # A remark above an array is a bad row, but must not make the rest read as lines.
    while window.seek(_NOT_BLANK) and (remark := _REMARK.match(window.text, window.at)):
        window.at = remark.end()
        yield remark[0]
    unfinished = False
    for row in _reader(window):
        if row is None:
            unfinished = True
        else:
            yield row
    if window.damage or unfinished:
        cause = window.damage or "it ends inside a JSON value"
        yield RowError(
            "bad_json",
            f"the file is cut or corrupt ({cause}), and any rows from here on are lost; "
            "copy or download it again",
        )


def _reader(window: _TextBuffer) -> Iterator[Payload | None]:
    """Tell the layout from the first line and the start of the second."""
    while not (head := _TWO_LINES.match(window.text, window.at)):
        if len(window.text) > _LOOKAHEAD or not window.grow():
            break
    first, second = (head[1].rstrip(), head[2]) if head else (window.text[window.at :], "")
    is_unclosed = first.endswith(("[", "{", ",", ":"))
    goes_on = is_unclosed or (second in ("]", "}", ",") and not _is_json(first))
    if first.startswith("[") and (goes_on or second in ("", "`")):
        window.at += 1
        return _values(window, in_array=True)
    if first.startswith("{") and is_unclosed and second == '"':
        return _values(window, in_array=False)
    return _lines(window, "\r" if head and "\n" not in window.text else "\n")


def _lines(window: _TextBuffer, newline: str) -> Iterator[Payload | None]:
    while window.seek(_NOT_BLANK):
        while (end := window.text.find(newline, window.at)) < 0:
            if window.overfull or not window.grow():
                end = len(window.text)
                break
        if end - window.at > MAX_ROW_CHARS:
            yield too_large()
            window.seek(re.compile(newline))
            continue
        line = window.text[window.at : end].rstrip(_BLANK)
        window.at = end
        if end < len(window.text) or not window.damage or _is_json(line):
            yield line  # a cut last line is reported once, as the file's damage


def _is_json(text: str) -> bool:
    try:
        DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _values(window: _TextBuffer, *, in_array: bool) -> Iterator[Payload | None]:
    """Yield each value's text, and None if the file ends before the last one does."""
    margin = re.compile(r"[ \t\r\n]*\n([ \t]*)\{").match(window.text, window.at)
    indent = margin[1] if margin else None if in_array else ""
    is_open = in_array
    while window.seek(_NOT_SEPARATOR):
        char = window.text[window.at]
        if in_array and (char == "]" or (char == "[" and not is_open)):
            window.at += 1
            is_open = char == "["
            continue
        row = _next_value(window)
        if isinstance(row, RowError):
            found = _skip_brackets(window) if indent is None else _skip_lines(window, indent)
            if not found and row.reason == "bad_json" and (is_open or not in_array):
                yield None
                return
        yield row
    if is_open:
        yield None


def _next_value(window: _TextBuffer) -> Payload:
    """Read one value, or stay at its start and say why not."""
    while True:
        try:
            end = DECODER.raw_decode(window.text, window.at)[1]
        except json.JSONDecodeError as error:
            # Near the window's edge, the fault may be only that the rest is not read yet.
            if error.msg.startswith("Unterminated") or error.pos > len(window.text) - 16:
                if window.overfull:
                    return too_large()
                if window.grow():
                    continue
            return RowError("bad_json", f"not JSON ({error.msg}); mend or remove the row")
        except (RecursionError, ValueError):
            return RowError("too_large", "nested too deep, or a huge number; remove the row")
        if end - window.at > MAX_ROW_CHARS:
            return too_large()
        row = window.text[window.at : end]
        if end < len(window.text) or not window.grow():  # a number may go on in the next chunk
            window.at += len(row)
            return row


def _skip_lines(window: _TextBuffer, indent: str) -> bool:
    """Pass a broken value by its layout, which holds even if a quote or bracket is missing."""
    return window.seek(re.compile(rf"\n(?:{indent}\{{|\])"), keep=len(indent) + 1)


def _skip_brackets(window: _TextBuffer) -> bool:
    """Pass a broken item of a one-line array, up to the comma or bracket after it."""
    depth, quoted = 0, False
    while window.seek(_STRUCTURE):
        if window.at == len(window.text) - 1:
            window.grow()  # a backslash needs the character after it
        match = _STRUCTURE.match(window.text, window.at)
        assert match
        mark = match[0]
        if mark == '"':
            quoted = not quoted
        elif not quoted:
            if mark[0] in "]}" and len(mark) > depth:
                window.at += max(depth, mark[0] == "}")
                return True
            if mark == "," and depth == 0:
                return True
            depth += len(mark) * ((mark[0] in "[{") - (mark[0] in "]}"))
        window.at = match.end()
    return False
