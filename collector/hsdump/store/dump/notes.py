"""Notes on planned rows: codes that say which part of a row did not reach its tokens."""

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

_UNUSED = "unused:"  # followed by the path of a field that was not used
_MOST_PATH_CHARS = 80
OTHER_FIELDS = _UNUSED + "*"  # stands for the remaining fields, if an input has very many
# The flag to suggest for an unused column whose name ends in one of these words.
_COLUMN_FLAGS = {
    "--messages-column": ("messages", "conversation", "conversations", "dialog", "dialogue"),
    "--system-column": ("system", "system_prompt", "context", "input", "persona"),
    "--prompt-column": ("prompt", "instruction", "question", "query", "problem"),
    "--response-column": ("response", "completion", "output", "answer", "solution", "chosen"),
    "--tools-column": ("tools", "functions", "tool_defs"),
    "--text-column": ("text",),
}


def unused_note(path: str) -> str:
    """Return the note for an unused field, without commas: the ledger joins notes with them."""
    name = path[:_MOST_PATH_CHARS].replace(",", "?")
    return _UNUSED + name.encode(errors="backslashreplace").decode()


def is_dismissed(note: str, patterns: Iterable[str]) -> bool:
    """Whether a --dismiss pattern matches the note. A field's name also matches its subfields."""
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
    """Return what the user can do about a note, or None for truncation, which they asked for."""
    if note == TRUNCATED:
        return None
    name = note.removeprefix(_UNUSED)
    is_column = note.startswith(_UNUSED) and "." not in name
    flags = [flag for flag, endings in _COLUMN_FLAGS.items() if name.endswith(endings)]
    if note == "dropped_reasoning":
        advice = "Keep it with --per-turn or another --chat-template"
    elif note in DROPPED or name.startswith("chat_template_kwargs."):
        advice = "Keep it with another --chat-template"
    elif is_column and flags:
        advice = f"Use it with {flags[0]} {shlex.quote(name)}"
    else:
        advice = "Mend the rows"
    return f"{advice}, or accept this with --dismiss {shlex.quote(name)}"
