"""Rows that give `input_ids`, with a `loss_mask` or `labels`, and perhaps padded."""

from typing import Any

import numpy as np

from hsdump.prepare.rows.conversation import Tokens, unsupported
from hsdump.prepare.rows.fields import EMPTY, unpacked
from hsdump.prepare.rows.forms import Columns, RowForm
from hsdump.prepare.rows.options import InputOptions
from hsdump.prepare.rows.unused import is_about_the_mask, unused_fields

_NO_LABEL, _MOST_ID = -100, 2**31 - 1


class TokenizedForm(RowForm):
    columns = ("input_ids",)
    is_tokenized = True

    def read(self, columns: Columns, options: InputOptions) -> Tokens | None:
        if options.names_turns and not options.input_ids_column:
            return None
        if (given := unpacked(columns.get(options.input_ids_column, *self.columns))) in EMPTY:
            return None
        ids = _integers(given, "input_ids", 0, _MOST_ID).astype(np.int32)
        mask, unused = _mask(columns, options, ids)
        kept = slice(None)
        if (given := unpacked(columns.take("attention_mask"))) not in EMPTY:
            attended = _per_token(given, "attention_mask", ids, 0, _MOST_ID)
            (real,) = attended.nonzero()
            kept = slice(real[0], real[-1] + 1) if len(real) else slice(0)
            unused += ["attention_mask"] * bool((attended[kept] != 1).any())
        if (positions := _array(columns.get("position_ids"))) is not None:
            unused += ["position_ids"] * bool((np.diff(positions[kept]) != 1).any())  # packed
        # Any text beside the ids is what they were made from.
        others = [
            (name, value)
            for name, value in columns.left.items()
            if is_about_the_mask(name) and not _is_same(name, value, mask)
        ]
        unused += unused_fields(others, None)
        return Tokens(ids[kept], None if mask is None else mask[kept], unused=tuple(unused))


def _mask(
    columns: Columns, options: InputOptions, ids: np.ndarray
) -> tuple[np.ndarray | None, list[str]]:
    if (given := unpacked(columns.take(options.loss_mask_column, "loss_mask"))) is not None:
        return _per_token(given, "loss_mask", ids, 0, 1).astype(np.uint8), []
    if options.loss_mask_column or not isinstance(unpacked(columns.get("labels")), list):
        return None, []
    labels = _per_token(unpacked(columns.take("labels")), "labels", ids, _NO_LABEL, _MOST_ID)
    mask = labels != _NO_LABEL
    # Labels that are not the ids were shifted already, or use another mark than -100.
    return mask.astype(np.uint8), ["labels"] * bool((labels != ids)[mask].any())


def _is_same(name: str, value: Any, mask: np.ndarray | None) -> bool:
    if mask is None or (array := _array(value)) is None:
        return False
    return np.array_equal(array != _NO_LABEL if name == "labels" else array, mask)


def _per_token(value: Any, name: str, ids: np.ndarray, least: int, most: int) -> np.ndarray:
    if len(array := _integers(value, name, least, most, kinds="iufb")) != len(ids):
        raise unsupported(
            f"{name} has {len(array)} entries for {len(ids)} input_ids; give one for each token"
        )
    return array


def _integers(value: Any, name: str, least: int, most: int, kinds: str = "iuf") -> np.ndarray:
    array = _array(value)
    if (
        array is None
        or array.dtype.kind not in kinds
        or not np.all((array >= least) & (array <= most) & (array == np.floor(array)))
    ):
        raise unsupported(
            f"{name} must be a list of whole numbers from {least} to {most}; mend the row"
        )
    return array


def _array(value: Any) -> np.ndarray | None:
    value = unpacked(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # a batch of one, as tokenizers return it
    # Checked first: NumPy would widen every entry to the longest string among them.
    is_numbers = isinstance(value, list) and set(map(type, value)) <= {int, float, bool}
    return np.array(value) if is_numbers else None
