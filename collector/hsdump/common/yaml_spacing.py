"""YAML wants plain spaces, where editors put tabs and web pages no-break spaces."""

import re
from collections.abc import Iterator

_BLANKS = " \t\xa0"
_SPACING = re.compile(r"^[ \t\xa0]*(?:[\w-]+:|-)?[ \t\xa0]*|(?<![ \t])[ \t]+(?=\r?$|#)")
_OPENS_BLOCK = re.compile(r"[^#]*(?::|^ *-) +[|>][+\-\d]{0,2} *(?:#.*)?\r?")


def with_plain_spaces(text: str) -> str:
    """Inside a block value only the indentation changes, and the value stays as it was typed."""
    return "\n".join(_lines(text))


def _lines(text: str) -> Iterator[str]:
    depth: int | None = None  # of the line that opened the block that we are in
    indent: str | None = None  # of that block's lines, as typed
    for line in text.split("\n"):
        lead = line[: len(line) - len(line.lstrip(_BLANKS))]
        is_blank = not line.strip()
        if depth is not None and (is_blank or len(_as_spaces(lead)) > depth):
            if indent is None and not is_blank:
                spaces = lead[: len(lead) - len(lead.lstrip(" "))]
                indent = spaces if len(spaces) > depth else lead
            if indent is not None and line.startswith(indent):
                yield _as_spaces(indent) + line.removeprefix(indent)
            else:
                yield _as_spaces(lead) + line.removeprefix(lead)
            continue
        line = _SPACING.sub(lambda match: _as_spaces(match[0]), line)
        depth, indent = len(_as_spaces(lead)) if _OPENS_BLOCK.fullmatch(line) else None, None
        yield line


def _as_spaces(blanks: str) -> str:
    return blanks.replace("\t", "    ").replace("\xa0", " ")
