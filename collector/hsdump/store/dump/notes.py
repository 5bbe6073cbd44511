"""Notes on rows: codes that say which part of a row did not reach its tokens.

A note is a kind, such as `dropped_tools`, or a kind and a field, such as `unused:solution`. A kind
in LEAVES_OUT is also a reason: the row is left out unless --dismiss matches the note.
"""

import fnmatch
import shlex
from collections.abc import Collection, Iterable

UNUSED = "unused"
UNUSED_CONTEXT = "unused_context"
MARKED_UNTRAINED = "marked_untrained"
UNCLEAR_MARK = "unclear_mark"
SHIFTED_LABELS = "shifted_labels"
PACKED_SEQUENCES = "packed_sequences"
EMPTY_PROMPT = "empty_prompt"
NOT_AS_SERVED = "not_as_served"
DROPPED_REASONING = "dropped_reasoning"
TRUNCATED = "truncated"

# Each kind with its meaning, in which {} stands for the field. The first that a row has counts.
LEAVES_OUT = {
    MARKED_UNTRAINED: "the field {} says not to train this",
    UNCLEAR_MARK: "the field {} may say what to train, and is not understood",
    SHIFTED_LABELS: "the {} are not the input_ids, so they are shifted or ignore more than -100",
    PACKED_SEQUENCES: "the field {} shows that the row is not one sequence",
    UNUSED_CONTEXT: "the answer may rest on the field {}, which is not used",
    EMPTY_PROMPT: "the user says nothing that the answer could rest on",
    "dropped_tool_call": "the chat template left out a tool call",
    "dropped_argument": "the chat template left out a call's name or an argument",
    "dropped_tools": "the chat template left out the tools",
    "dropped_turn": "the chat template left out a turn's text",
    NOT_AS_SERVED: "the model cannot write this answer after the prompt that its template gives",
}
NOTES = LEAVES_OUT | {
    UNUSED: "the field {} could change the text or the mask, and is not used",
    DROPPED_REASONING: "the chat template left out reasoning",
    "tagged_result": "a tool's result had the tags that the template adds, and they were taken off",
    TRUNCATED: "cut to --max-seq-len",
}
LEFT_OUT = "left_out"  # given to --dismiss, it accepts the loss of the rows, and takes none back

_MOST_PATH_CHARS = 80
OTHER_FIELDS = f"{UNUSED}:*"  # stands for the remaining fields, if an input has very many
# The flag to suggest for an unused column whose name ends in one of these words.
_COLUMN_FLAGS = {
    "--messages-column": ("messages", "conversation", "conversations", "dialog", "dialogue"),
    "--system-column": ("system", "system_prompt", "context", "input", "persona"),
    "--prompt-column": ("prompt", "instruction", "question", "query", "problem"),
    "--response-column": ("response", "completion", "output", "answer", "solution", "chosen"),
    "--tools-column": ("tools", "functions", "tool_defs"),
    "--text-column": ("text",),
    "--loss-mask-column": ("_mask", "_masks"),
}
_ADVICE = {
    MARKED_UNTRAINED: "Remove the rows",
    SHIFTED_LABELS: "Give unshifted labels or a loss_mask",
    PACKED_SEQUENCES: "Give each sequence its own row",
    DROPPED_REASONING: "Keep it with another --chat-template or --chat-template-kwargs",
    NOT_AS_SERVED: "Write the answers with `hsdump generate`",
}


def field_note(kind: str, path: str) -> str:
    """Return a note about a field, without commas: the ledger joins notes with them."""
    name = path[:_MOST_PATH_CHARS].replace(",", "?")
    return f"{kind}:{name.encode(errors='backslashreplace').decode()}"


def kind_of(note: str) -> str:
    return note.partition(":")[0]


def subject(note: str) -> str:
    """Return a note's field, or its kind if it has none."""
    return note.partition(":")[2] or note


def is_dismissed(note: str, patterns: Iterable[str]) -> bool:
    """Whether a --dismiss pattern matches the note's kind or field, or names a parent field."""
    kind, name = kind_of(note), subject(note).lower()
    return any(
        pattern in (name, kind)
        or fnmatch.fnmatchcase(name, pattern)
        or name.startswith(pattern + ".")
        for pattern in map(str.lower, patterns)
    )


def objection(notes: Iterable[str], dismissed: Collection[str]) -> tuple[str, str] | None:
    """Return the reason and the detail of a row that these notes leave out, or None."""
    standing = [n for n in notes if kind_of(n) in LEAVES_OUT and not is_dismissed(n, dismissed)]
    if not standing:
        return None
    first = min(standing, key=lambda note: list(LEAVES_OUT).index(kind_of(note)))
    flags = " ".join(f"--dismiss {shlex.quote(subject(n))}" for n in dict.fromkeys(standing))
    return kind_of(first), f"{meaning(first)}. {_advice(first)}, or train them with {flags}"


def is_accepted(reason: str, dismissed: Collection[str]) -> bool:
    """Whether the data or the user asked that rows be left out for this reason."""
    if reason == MARKED_UNTRAINED or (reason in LEAVES_OUT and LEFT_OUT in dismissed):
        return True
    return is_dismissed(reason, dismissed)


def loss_remedy(reason: str) -> str:
    """Return how to go on although many rows are left out for this reason."""
    if reason in LEAVES_OUT:
        return f"--dismiss {LEFT_OUT} goes on without them, and --dismiss {reason} trains them"
    return f"--dismiss {reason} goes on without them"


def meaning(note: str) -> str:
    if note == OTHER_FIELDS:
        return "further fields could change the text or the mask, and are not used"
    return NOTES.get(kind_of(note), "{}").format(repr(subject(note)))


def remedy(note: str) -> str | None:
    """Return what the user can do about a note, or None for truncation, which they asked for."""
    if note == TRUNCATED:
        return None
    return f"{_advice(note)}, or accept this with --dismiss {shlex.quote(subject(note))}"


def _advice(note: str) -> str:
    name = subject(note)
    if kind_of(note) in _ADVICE:
        return _ADVICE[kind_of(note)]
    if note.startswith("dropped_") or name.startswith("chat_template_kwargs."):
        return "Keep it with another --chat-template"
    flags = [flag for flag, endings in _COLUMN_FLAGS.items() if name.endswith(endings)]
    if flags and "." not in name:
        return f"Use it with {flags[0]} {shlex.quote(name)}"
    return "Mend the rows"
