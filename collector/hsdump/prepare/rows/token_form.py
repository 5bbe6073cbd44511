"""Rows that give `input_ids`, with a `loss_mask` or `labels`, and perhaps padded."""

from typing import Any

import numpy as np

from hsdump.prepare.rows.conversation import Tokens, unsupported
from hsdump.prepare.rows.fields import EMPTY, unpacked
from hsdump.prepare.rows.forms import Columns, RowForm
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.train_flags import is_about_the_mask
from hsdump.prepare.rows.unused import unused_notes
from hsdump.store.dump.notes import PACKED_SEQUENCES, SHIFTED_LABELS, field_note

_IGNORE_INDEX, _MAX_ID = -100, 2**31 - 1


class TokenizedForm(RowForm):
    columns = ("input_ids",)
    is_tokenized = True

    def read(self, columns: Columns, options: InputOptions) -> Tokens | None:
        if options.names_turns and not options.input_ids_column:
            return None
        given = unpacked(columns.get(options.input_ids_column, *self.columns))
        if given in EMPTY:
            return None
        ids = _integers(given, "input_ids", 0, _MAX_ID).astype(np.int32)
        mask, notes = _mask(columns, options, ids)

        unpadded = slice(None)
        attention = unpacked(columns.take("attention_mask"))
        if attention not in EMPTY:
            attention = _per_token(attention, "attention_mask", ids, 0, _MAX_ID)
            (attended,) = attention.nonzero()
            unpadded = slice(attended[0], attended[-1] + 1) if len(attended) else slice(0)
            if (attention[unpadded] != 1).any():
                notes.append(field_note(PACKED_SEQUENCES, "attention_mask"))
        positions = _array(columns.get("position_ids"))
        if positions is not None and (np.diff(positions[unpadded]) != 1).any():
            notes.append(field_note(PACKED_SEQUENCES, "position_ids"))

        # Only other masks are reported: any text beside the ids is taken to be their source.
        other_masks = [
            (name, value)
            for name, value in columns.left.items()
            if is_about_the_mask(name)
            and not _equals_mask(name, value, mask)
            and not (options.loss_mask_column and _array(value) is not None)
        ]
        notes += unused_notes(other_masks, None)
        return Tokens(ids[unpadded], None if mask is None else mask[unpadded], notes=tuple(notes))


def _mask(
    columns: Columns, options: InputOptions, ids: np.ndarray
) -> tuple[np.ndarray | None, list[str]]:
    """Return the row's mask, if it has one, and any note on it."""
    given = unpacked(columns.take(options.loss_mask_column, "loss_mask"))
    if given is not None:
        return _per_token(given, "loss_mask", ids, 0, 1).astype(np.uint8), []
    if options.loss_mask_column or not isinstance(unpacked(columns.get("labels")), list):
        return None, []
    labels = _per_token(unpacked(columns.take("labels")), "labels", ids, _IGNORE_INDEX, _MAX_ID)
    mask = labels != _IGNORE_INDEX
    differ_from_ids = (labels != ids)[mask].any()
    return mask.astype(np.uint8), [field_note(SHIFTED_LABELS, "labels")] if differ_from_ids else []


def _equals_mask(name: str, value: Any, mask: np.ndarray | None) -> bool:
    array = _array(value)
    if mask is None or array is None:
        return False
    return np.array_equal(array != _IGNORE_INDEX if name == "labels" else array, mask)


def _per_token(value: Any, name: str, ids: np.ndarray, low: int, high: int) -> np.ndarray:
    array = _integers(value, name, low, high, kinds="iufb")
    if len(array) != len(ids):
        raise unsupported(
            f"{name} has {len(array)} entries for {len(ids)} input_ids; give one for each token"
        )
    return array


def _integers(value: Any, name: str, low: int, high: int, kinds: str = "iuf") -> np.ndarray:
    array = _array(value)
    if (
        array is None
        or array.dtype.kind not in kinds
        or not np.all((array >= low) & (array <= high) & (array == np.floor(array)))
    ):
        raise unsupported(
            f"{name} must be a list of whole numbers from {low} to {high}; mend the row"
        )
    return array


def _array(value: Any) -> np.ndarray | None:
    value = unpacked(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # a batch of one, as tokenizers return it
    # Checked first: NumPy would widen every entry to the longest string among them.
    is_numbers = isinstance(value, list) and set(map(type, value)) <= {int, float, bool}
    return np.array(value) if is_numbers else None
