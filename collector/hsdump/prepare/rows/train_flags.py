"""Reading the flags with which datasets keep a turn, or a part of one, out of the loss mask."""

from typing import Any

from hsdump.prepare.rows.conversation import unsupported
from hsdump.prepare.rows.fields import Fields, truth, unpacked

# Each flag, with the value that keeps its text out of the mask.
_FLAGS = {"masked": True} | dict.fromkeys(
    (
        *("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "step_loss_mask"),
        *("train", "training", "trainable"),
    ),
    False,
)


def take_flags(found: Fields) -> bool | None:
    """Return whether the flags allow training, or None without flags. Unclear values are left."""
    votes = []
    for name in found.left.keys() & _FLAGS:
        value = truth(found.left[name])
        if value is not None:
            found.take(name)
            votes.append(value != _FLAGS[name])
    return all(votes) if votes else None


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
