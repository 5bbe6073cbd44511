"""Rows that give `input_ids` and `loss_mask`."""

from typing import Any

import numpy as np

from hsdump.inputs.conversation import Tokens, unsupported
from hsdump.inputs.forms.base import Columns, RowForm
from hsdump.inputs.options import InputOptions
from hsdump.inputs.turns import unpacked


class TokenizedForm(RowForm):
    name, rank = "tokenized", 10
    is_tokenized = True

    def read(self, columns: Columns, options: InputOptions) -> Tokens | None:
        names_text = options.messages_column or options.prompt_column or options.response_column
        if names_text and not options.input_ids_column:
            return None
        ids = unpacked(columns.get(options.input_ids_column, "input_ids"))
        if ids in (None, "", []):
            return None
        return _tokens(ids, unpacked(columns.get(options.loss_mask_column, "loss_mask")))


def _tokens(ids: Any, mask: Any) -> Tokens:
    input_ids = _integers(ids, "input_ids", 2**31 - 1, kinds="iuf").astype(np.int32)
    if mask is None:
        return Tokens(input_ids, None)
    loss_mask = _integers(mask, "loss_mask", 1, kinds="iufb").astype(np.uint8)
    if len(loss_mask) != len(input_ids):
        raise unsupported(
            f"loss_mask has {len(loss_mask)} entries for {len(input_ids)} input_ids; "
            "give one for each token"
        )
    return Tokens(input_ids, loss_mask)


def _integers(value: Any, name: str, most: int, *, kinds: str) -> np.ndarray:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]  # a batch of one, as tokenizers return it
    # Checked first: NumPy would widen every entry to the longest string among them.
    if isinstance(value, list) and set(map(type, value)) <= {int, float, bool}:
        array = np.array(value)
        if array.dtype.kind in kinds and np.all(
            (array >= 0) & (array <= most) & (array == np.floor(array))
        ):
            return array
    raise unsupported(f"{name} must be a list of whole numbers from 0 to {most}; mend the row")
