"""Reading the marks with which datasets keep a row, a turn or a part of one out of training."""

import functools
from collections.abc import Collection
from typing import Any

from hsdump.prepare.rows.conversation import unsupported
from hsdump.prepare.rows.fields import Fields, leaves, name_words, truth, unpacked
from hsdump.store.dump.notes import (
    MARKED_UNTRAINED,
    UNCLEAR_MARK,
    UNUSED,
    field_note,
    is_dismissed,
)

# The flags that trainers define, each with the value that keeps its text out of the mask.
_FLAGS = {"masked": True} | dict.fromkeys(
    (
        *("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "step_loss_mask"),
        *("train", "training", "trainable"),
    ),
    False,
)
# Other marks are known by the words in their names, as `exclude_from_training` is.
_TRAINING = {"mask", "masks", "masked", "loss", "train", "training", "trainable", "learn"}
_LABELS = {"label", "labels", "kto"}
_AGAINST = {"masked", "ignore", "ignored", "skip", "skipped", "exclude", "excluded", "rejected"}
_MARK_WORDS = _TRAINING | _LABELS | _AGAINST | {"weight", "weights"}
_NEGATIONS = {"no", "not", "dont"}
_FILLERS = {"is", "do", "should", "use", "include", "in", "for", "from", "tag"}
_FILLERS |= {"row", "sample", "example", "turn", "message"}
_BAD_LABELS = ("bad", "rejected", "undesirable", "wrong", "incorrect")
# These say who or what a turn is for. Each is listed with the values that change nothing.
_SWITCHES = {"mask": ("user", "human"), "channel": ("final",), "recipient": ("all", "user")}


@functools.lru_cache(maxsize=4096)
def is_about_the_mask(name: str) -> bool:
    return name in _SWITCHES or not _MARK_WORDS.isdisjoint(name_words(name))


@functools.lru_cache(maxsize=4096)
def _value_against(name: str) -> bool | None:
    """Return the value with which a field of this name forbids training. None if it is no mark."""
    if name in _FLAGS:
        return _FLAGS[name]
    words = set(name_words(name))
    is_mark = words & _MARK_WORDS and words <= _MARK_WORDS | _NEGATIONS | _FILLERS
    if not is_mark or words & {"mask", "masks"}:  # a true `mask` means either, by the trainer
        return None
    return _is_inverse(words)


def _is_inverse(words: set[str]) -> bool:
    return bool(words & _AGAINST) != bool(words & _NEGATIONS)


def forbids_training(name: str, value: Any) -> bool:
    """Whether a field is beyond doubt a mark against training."""
    if _LABELS.intersection(name_words(name)) and _is_number(value):
        return False  # a label of 0 may just name a class
    return truth(value) is not None and truth(value) == _value_against(name)


def _is_number(value: Any) -> bool:
    return truth(value) is not None and not str(value).strip().isalpha()


def take_flags(found: Fields) -> bool | None:
    """Return whether the flags allow training, or None without flags. Unclear values are left."""
    votes = []
    for name in found.left.keys() & _FLAGS:
        value = truth(found.left[name])
        if value is not None:
            found.take(name)
            votes.append(value != _FLAGS[name])
    return all(votes) if votes else None


def take_turn_marks(turn: Fields, dismissed: Collection[str]) -> bool | None:
    """Like `take_flags`, but also obey any other mark against training that is not dismissed."""
    is_trained = take_flags(turn)
    for name in list(filter(is_about_the_mask, turn.left)):
        note = field_note(MARKED_UNTRAINED, f"turn.{name}")
        if forbids_training(name, turn.left[name]) and not is_dismissed(note, dismissed):
            turn.take(name)
            is_trained = False
    return is_trained


def leftover_mark(path: str, name: str, value: Any) -> str | None:
    """Return the kind of note for an unused field that is named like a mark, or None."""
    value, words = unpacked(value), set(name_words(name))
    on_a_turn = path.startswith("turn.")
    if value in (None, "", [], {}) or str(value).lower() in _SWITCHES.get(name, ()):
        return None
    if forbids_training(name, value):
        is_in_a_part = on_a_turn and path.count(".") > 1
        return UNCLEAR_MARK if is_in_a_part else MARKED_UNTRAINED
    if name in _SWITCHES:
        return UNCLEAR_MARK if on_a_turn or name == "mask" else UNUSED
    if name.startswith("train_on_input"):  # at most, it asks for more than the answers
        return UNUSED
    if truth(value) is not None and truth(value) != _is_inverse(words):
        return None
    if _value_against(name) is None:
        return UNCLEAR_MARK if words & _TRAINING else UNUSED
    may_name_classes = words & _LABELS and not any(map(_is_bad_label, leaves(value)))
    return UNUSED if may_name_classes else UNCLEAR_MARK


def _is_bad_label(label: Any) -> bool:
    return truth(label) is False or str(label).lower() in _BAD_LABELS


def take_ranges(turn: Fields, length: int, where: str) -> list[list[int]]:
    """Return the untrained [start, stop) ranges of axolotl's `train_detail`, which is inclusive."""
    details = unpacked(turn.take(None, "train_detail", "training_detail")) or []
    ranges = []
    for detail in map(Fields, details if isinstance(details, list) else [details]):
        first, last = (_offset(detail.get(name)) for name in ("begin_offset", "end_offset"))
        is_trained = take_flags(detail)
        if is_trained is None or not 0 <= first <= last or first >= length:
            raise unsupported(
                f"{where} has a train_detail that does not fit its {length} characters; give each "
                "range a begin_offset, an end_offset and train"
            )
        if not is_trained:
            ranges.append([first, min(last + 1, length)])
    return ranges


def _offset(value: Any) -> int:
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else -1
