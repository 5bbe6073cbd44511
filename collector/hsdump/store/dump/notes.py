"""The notes that a planned row can have, what each means, and what to do about it."""

import fnmatch
import shlex
from collections.abc import Iterable

DROPPED = {
    "dropped_tool_call": "the chat template left out a tool call",
    "dropped_argument": "the chat template left out a call's name or an argument",
    "dropped_tools": "the chat template left out the tools",
    "dropped_turn": "the chat template left out a turn's text",
    "dropped_reasoning": "the chat template left out reasoning",
}
TRUNCATED = "truncated"
NOTES = DROPPED | {
    "tagged_result": "a tool's result had the tags that the template adds, and they were taken off",
    TRUNCATED: "cut to --max-seq-len",
}

_UNUSED = "unused:"
_MOST_PATH_CHARS = 80
OTHER_FIELDS = _UNUSED + "*"  # stands for all further ones, where an input has very many
# By the end of a column's name.
_COLUMN_FLAGS = {
    "--messages-column": ("messages", "conversation", "conversations", "dialog", "dialogue"),
    "--system-column": ("system", "system_prompt", "context", "input", "persona"),
    "--prompt-column": ("prompt", "instruction", "question", "query", "problem"),
    "--response-column": ("response", "completion", "output", "answer", "solution", "chosen"),
    "--tools-column": ("tools", "functions", "tool_defs"),
    "--text-column": ("text",),
}


def unused_note(path: str) -> str:
    """A ledger joins notes with commas."""
    name = path[:_MOST_PATH_CHARS].replace(",", "?")
    return _UNUSED + name.encode(errors="backslashreplace").decode()


def is_dismissed(note: str, patterns: Iterable[str]) -> bool:
    """A field's name also dismisses what lies inside it."""
    name = note.removeprefix(_UNUSED).lower()
    return any(
        name == pattern or fnmatch.fnmatchcase(name, pattern) or name.startswith(pattern + ".")
        for pattern in map(str.lower, patterns)
    )


def meaning(note: str) -> str:
    if note == OTHER_FIELDS:
        return "further fields could change the text or the mask, and are not used"
    if note.startswith(_UNUSED):
        name = note.removeprefix(_UNUSED)
        return f"the field {name!r} could change the text or the mask, and is not used"
    return NOTES.get(note, note)


def remedy(note: str) -> str | None:
    """None for what the user has asked for."""
    if note == TRUNCATED:
        return None
    name = note.removeprefix(_UNUSED)
    flags = (flag for flag, ends in _COLUMN_FLAGS.items() if name.endswith(ends))
    if note == "dropped_reasoning":
        use = "Keep it with --per-turn or another --chat-template"
    elif note in DROPPED or name.startswith("chat_template_kwargs."):
        use = "Keep it with another --chat-template"
    elif "." not in name and name != note and (flag := next(flags, None)):
        use = f"Use it with {flag} {shlex.quote(name)}"
    else:
        use = "Mend the rows"
    return f"{use}, or accept this with --dismiss {shlex.quote(name)}"
