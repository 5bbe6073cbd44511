"""Judging the fields that a row's form did not use, by their names and their values.

A leftover text matters if the conversation does not already contain it and it is long enough. The
field's name sets the length: one word is enough under `system_prompt`, while `source` may hold a
long title. Under a name such as `solution` it is another answer, and gets only a note. Under any
other name the answer may rest on it, and its row is left out.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from hsdump.prepare.rows.fields import leaves, name_words, truth, unpacked
from hsdump.prepare.rows.train_flags import forbids_training, is_about_the_mask, leftover_mark
from hsdump.store.dump.notes import UNUSED, UNUSED_CONTEXT, field_note

SpareField = tuple[str, Any]  # a field's path, such as "metadata.reasoning", and its value
_Kind = Literal["never", "metadata", "context", "text", "answer", "remark", "other"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The words in a field's name that show what kind of value it holds.
_CONTEXT = _words(
    "message conversation dialog dialogue history prompt instruction input context question query "
    "problem passage document references choice option hint system persona tool function call def "
    "argument observation"
)
_TEXT = _words(
    "chat turn human user content text value prefix suffix result effort template kwarg"
)  # as often a setting or an id as a text
_ANSWER = _words(
    "assistant response completion output answer reply solution target chosen refusal reasoning "
    "thinking think thought cot rationale analysis explanation"
)
_REMARK = _words(
    "generation reference summary note comment feedback critique judgment judgement justification "
    "reason"
)
_METADATA = _words(
    "id uuid idx index url uri link source dataset origin author title hash path file date time "
    "timestamp at model score rating language lang category topic tag domain subject split agent "
    "name type version country state signature"
)
_NEVER = _words("license licence copyright citation rejected hsdump")
_MIN_WORDS_OF_TEXT, _MIN_WORDS_OF_METADATA = 4, 30
_MAY_BE_A_NUMBER = ("input", "context", "observation")  # under other names, a number is a count
# Chinese and Japanese have no spaces, and about two characters a word.
_WORD = re.compile(r"[\u2e80-\u9fff]{1,2}|[^\s\u2e80-\u9fff]+")


@functools.lru_cache(maxsize=4096)
def _kind(name: str) -> _Kind:
    """Classify a field by its name. The last word counts most: `prompt_id` is an id."""
    words = name_words(name) or [""]
    last = {words[-1], words[-1].removesuffix("s")}
    every = {*words, *(word.removesuffix("s") for word in words)}
    if every & _NEVER:
        return "never"
    if last & _METADATA:
        return "metadata"
    if not last & (_CONTEXT | _TEXT | _ANSWER):
        is_remark = every & (_ANSWER | _REMARK) and not every & _CONTEXT
        return "remark" if is_remark else "other"
    is_answer = last & _ANSWER and not every & {"tool", "function"}
    if is_answer or (every & _ANSWER and not every & _CONTEXT):
        return "answer"
    return "context" if every & _CONTEXT else "text"


def is_metadata(name: str) -> bool:
    return _kind(name) in ("never", "metadata")


def unused_notes(spare: Iterable[SpareField], used: Any, said: Iterable[str] = ()) -> list[str]:
    """Return the notes on leftover fields. `used` holds all the conversation's texts.

    A text that quotes all that was `said` is the row itself in another form, and is no context.
    """
    candidates = [
        each for path, value in spare for each in _candidates(path, path.rpartition(".")[2], value)
    ]
    if not candidates:
        return []
    used_text = "\n".join(map(str, leaves(used)))
    paragraphs = [paragraph.strip() for text in said for paragraph in text.split("\n\n")]
    notes = []
    for kind, path, text in candidates:
        if text is None or text not in used_text:
            is_copy = text and paragraphs and all(paragraph in text for paragraph in paragraphs)
            notes.append(field_note(UNUSED if is_copy else kind, path))
    return notes


def _candidates(path: str, name: str, value: Any) -> Iterator[tuple[str, str, str | None]]:
    """Yield a note's kind and path, with the text that spares it if it is used, or with None."""
    kind = _kind(name)
    # By their names alone, `kto_tag` would be a tag, and `rejected` an answer.
    if forbids_training(name, value) if is_metadata(name) else is_about_the_mask(name):
        mark = leftover_mark(path, name, value)
        if mark:
            yield mark, path, None
        return
    if kind == "never":
        return
    value = unpacked(value)
    if kind in ("context", "text", "answer"):
        for leaf in _texts(value):
            text = str(leaf).strip()
            yield UNUSED_CONTEXT if _is_context(kind, name, text) else UNUSED, path, text
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _candidates(f"{path}.{key}", key, item)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, str | dict | list):
                yield from _candidates(path, name, item)
    elif isinstance(value, str):
        min_words = _MIN_WORDS_OF_METADATA if kind == "metadata" else _MIN_WORDS_OF_TEXT
        if _has_words(value, min_words):
            yield UNUSED if kind == "remark" else UNUSED_CONTEXT, path, value.strip()


def _texts(value: Any) -> list[Any]:
    """Return a value's leaves, without the roles of any turns, which have many spellings."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list):
        return [leaf for item in value for leaf in _texts(item)]
    return leaves(value)


def _is_context(kind: _Kind, name: str, text: str) -> bool:
    if kind == "context":
        return truth(text) is None or name in _MAY_BE_A_NUMBER
    return kind == "text" and _has_words(text, _MIN_WORDS_OF_TEXT)


def _has_words(text: str, count: int) -> bool:
    return next(itertools.islice(_WORD.finditer(text), count - 1, None), None) is not None
