"""Parsing a row of any known form into its id and its content."""

import json
import reprlib
from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from typing import Any

from hsdump.prepare.rows.conversation import (
    Chat,
    ImageSource,
    Parsed,
    RowError,
    Text,
    Tokens,
    is_answer,
    native_keys,
    unsupported,
)
from hsdump.prepare.rows.fields import EMPTY, IMAGE_KEYS, Fields, check_unicode, truth, unpacked
from hsdump.prepare.rows.forms import (
    ANSWER_COLUMNS,
    AlpacaForm,
    Columns,
    MessagesForm,
    PromptForm,
    QuestionsForm,
    TextForm,
    Turns,
)
from hsdump.prepare.rows.image_fields import pair_images, take_images
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.token_form import TokenizedForm
from hsdump.prepare.rows.tools import drop_null_properties, read_tools
from hsdump.prepare.rows.turns import TurnReader
from hsdump.prepare.rows.unused import unused_notes
from hsdump.store.dump.notes import (
    EMPTY_PROMPT,
    UNUSED,
    UNUSED_CONTEXT,
    field_note,
    kind_of,
    subject,
)

# In the order in which they are tried on a row.
ROW_FORMS = TokenizedForm(), MessagesForm(), QuestionsForm(), AlpacaForm(), PromptForm(), TextForm()
_ID_COLUMNS = ("conversation_id", "uuid", "id")
_SYSTEM_COLUMNS, _TOOLS_COLUMNS = ("system", "system_prompt"), ("tools", "functions", "tool_defs")
# The columns that a flag replaces, and that are therefore no context of the answer.
_REPLACED = {
    "messages_column": (*MessagesForm.columns, "prompt"),
    "prompt_column": (*MessagesForm.columns, "prompt"),
    "system_column": _SYSTEM_COLUMNS,
    "tools_column": _TOOLS_COLUMNS,
}
_FORM_FLAGS = {"messages_column", "prompt_column", "input_ids_column"}


def known_columns(options: InputOptions | None = None) -> frozenset[str]:
    """Return the lower-case column names that identify the header of a CSV file."""
    named = options.named_columns.values() if options else ()
    usual = (name for form in ROW_FORMS for name in form.columns)
    return frozenset({*usual, *ANSWER_COLUMNS, *_ID_COLUMNS, *(n.strip().lower() for n in named)})


def row_id(data: dict[str, Any], options: InputOptions) -> str | None:
    """Return the id that a row gives, as a string, or None."""
    columns = Fields(data)
    names = [options.id_column, *_ID_COLUMNS] if options.id_column else _ID_COLUMNS
    value = next((value for value in map(columns.get, names) if value is not None), None)
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a column of integers with gaps comes back from pandas as floats
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()


def parse_row(
    data: dict[str, Any],
    options: InputOptions,
    *,
    native: Container[str] = (),
    need_answer: bool = True,
    use_ids: bool = True,
    takes_images: bool = False,
    dismissed: Collection[str] = (),
    table_columns: Sequence[str] = (),
) -> Parsed:
    """Parse a row in the first form that fits it. Raises RowError.

    Token ids win over messages, unless `use_ids` is off. `native` has the field and role names that
    the chat template reads. `dismissed` has the --dismiss patterns, and `table_columns` the
    record's columns, which may be empty in this row.
    """
    columns = Columns(data, TurnReader(native, takes_images, dismissed), need_answer)
    options = _fitting_flags(options, columns, [*data, *table_columns])
    forms = [TextForm()] if options.text_column else ROW_FORMS
    readings = (form.read(columns, options) for form in forms if use_ids or not form.is_tokenized)
    found = next((each for each in readings if each is not None), None)
    if isinstance(found, Tokens):
        listed = _listed_images(columns) if takes_images else None
        return replace(found, image_sources=tuple(listed)) if listed else found
    if not found or (isinstance(found, Text) and not need_answer):
        filled = [name for name in data if columns.get(name) not in EMPTY]
        flags = "--messages-column, or --prompt-column and --response-column"
        raise RowError(
            "empty",
            f"no turns, prompt or tokens: only the columns {reprlib.repr(filled)} have a value; "
            f"fill in the row, or name the right ones with {flags}"
            + (", or --text-column" if need_answer else ""),
        )
    listed = None if isinstance(found, Text) else _listed_images(columns)
    columns.refuse_media("the row")
    if options.id_column:
        columns.take(options.id_column)
    if isinstance(found, Text):
        notes = unused_notes(columns.left.items(), found.text)
        return replace(found, notes=_sorted_notes(notes, harmless=set(map(subject, notes))))
    chat = _chat(found, listed, columns, options)
    if need_answer and not any(map(is_answer, chat.messages)):
        unused = list(map(subject, chat.notes))
        others = f", or --response-column name one of {unused}" if unused else ""
        raise RowError(
            "no_assistant",
            "no assistant turn has text or a tool call; `hsdump generate` can write the answers"
            + others,
        )
    return chat


def _fitting_flags(options: InputOptions, columns: Columns, names: list[str]) -> InputOptions:
    """Return the options with only the column flags that apply to this row.

    A row whose named answer or mask is null lacks one. It must not fall back on the one that the
    flag replaces, unless it has another form than the flags describe.
    """
    named = options.named_columns
    if not named:
        return options
    fitting = {flag for flag, name in named.items() if columns.get(name) is not None}
    if fitting >= _FORM_FLAGS & named.keys():
        present = {name.strip().lower() for name in names}
        replacing = named.keys() & {"response_column", "loss_mask_column"}
        fitting |= {flag for flag in replacing if named[flag].strip().lower() in present}
    return options.only(fitting)


def _listed_images(columns: Columns) -> list[ImageSource] | None:
    """Take the row's column of images. Return None, and not [], if it has no such column."""
    is_allowed = columns.reader.takes_images
    listed = take_images(columns, "the row", is_allowed)
    return listed if is_allowed and columns.has_column(*IMAGE_KEYS) else None


def _chat(
    messages: Turns, listed: list[ImageSource] | None, columns: Columns, options: InputOptions
) -> Chat:
    system = options.system_column, *_SYSTEM_COLUMNS
    if messages[0]["role"] != "system" and columns.get(*system):
        messages = columns.reader.turn_of("system", columns.take(*system)) + messages
    images = tuple(pair_images(messages, listed))
    tools = read_tools(_given_tools(columns, options))
    if tools:
        drop_null_properties(tools, messages)
    settings = _template_kwargs(columns)
    leftovers = columns.reader.leftovers
    said = (message["content"] for message in messages if message["role"] != "system")
    notes = unused_notes([*columns.left.items(), *leftovers.spare], [messages, tools], said)
    replaced = [name for flag in options.named_columns for name in _REPLACED.get(flag, ())]
    notes += leftovers.notes
    given = [m for m in messages if m["role"] != "assistant"]
    if given and not images and not any(m["content"].strip() or native_keys(m) for m in given):
        notes.append(EMPTY_PROMPT)
    return Chat(messages, tools, settings, images, notes=_sorted_notes(notes, harmless=replaced))


def _given_tools(columns: Columns, options: InputOptions) -> Any:
    given = unpacked(columns.take(options.tools_column, *_TOOLS_COLUMNS))
    if given or options.tools_column or "metadata" not in columns.left:
        return given
    metadata = Fields(columns.left["metadata"])
    given = unpacked(metadata.get("tools"))
    # Metadata may also just list the names of tools.
    if not isinstance(given, list) or not all(Fields(tool).found for tool in given):
        return None
    metadata.take("tools")
    columns.left["metadata"] = metadata.left
    return given


def _template_kwargs(columns: Columns) -> dict[str, Any]:
    """Take the row's own settings for the chat template."""
    given = unpacked(columns.take("chat_template_kwargs")) or {}
    if not isinstance(given, dict):
        raise unsupported(f"chat_template_kwargs is {reprlib.repr(given)}; give an object")
    settings = {k: v for k, v in (columns.reader.settings | given).items() if v is not None}
    from_columns = {
        "reasoning_effort": columns.get("reasoning_effort") or None,
        "enable_thinking": truth(columns.get("enable_thinking")),
    }
    for name, value in from_columns.items():
        if value is not None and settings.setdefault(name, value) == value:
            columns.take(name)
    check_unicode(settings, "a setting of the template")
    return settings


def _sorted_notes(notes: list[str], harmless: Container[str]) -> tuple[str, ...]:
    """Return one note for each field, the gravest. No answer rests on the `harmless` fields."""
    by_field: dict[str, str] = {}
    for note in notes:
        name, kind = subject(note), kind_of(note)
        if kind == UNUSED or (kind == UNUSED_CONTEXT and name in harmless):
            by_field.setdefault(name, field_note(UNUSED, name))
        else:
            by_field[name] = note
    return tuple(note for _, note in sorted(by_field.items()))
