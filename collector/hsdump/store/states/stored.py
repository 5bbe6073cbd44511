"""One conversation as a file holds it, whatever the format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from hsdump.common.errors import DamagedError, UsageError
from hsdump.common.lazy import torch
from hsdump.store.codecs import CODECS
from hsdump.store.states.conversation import Conversation, Image, token_hash
from hsdump.store.states.layout import POST, PRE, StateSpec, count_last
from hsdump.store.states.norm import FinalNorm

Found = TypeVar("Found", bound="Stored | Encoded")


class MismatchError(DamagedError):
    """A file is intact but contradicts the dump's records. Either side may be wrong."""


@dataclass(frozen=True)
class Stored:
    """One conversation with its states decoded. Inconsistent shapes raise DamagedError.

    The ids and the mask are whole, even if only some tokens have their states here.
    """

    path: Path
    id: str | None  # None, like the mask, where the file does not hold it
    input_ids: torch.Tensor
    loss_mask: torch.Tensor | None
    dtype: str  # the codec in the file; the states below are decoded
    aux: torch.Tensor  # [T, A, H]
    pre: torch.Tensor | None  # [T, H]
    post: torch.Tensor | None
    norm: FinalNorm | None = None
    position_ids: np.ndarray | None = None  # the token of each row of states; None: all tokens

    def __post_init__(self) -> None:
        ids, mask = self.input_ids, self.loss_mask
        if ids.ndim != 1 or not len(ids) or ids.is_floating_point():
            raise DamagedError(f"{self.path} has token ids of {ids.dtype} {list(ids.shape)}")
        if mask is not None and mask.shape != ids.shape:
            raise DamagedError(f"{self.path} has a mask {list(mask.shape)} for {len(ids)} tokens")
        count = len(ids if self.position_ids is None else self.position_ids)
        for states in (self.aux, self.pre, self.post):
            if states is not None and len(states) != count:
                raise DamagedError(
                    f"{self.path} has {len(states)} rows of states for {count} tokens"
                )
        if self.norm and self.norm.weight.shape != self.aux.shape[2:]:
            raise DamagedError(f"{self.path} has states of another width than the final norm")

    def after_norm(self) -> torch.Tensor | None:
        """Return the last state after the norm, stored or derived, or None."""
        if self.post is not None or self.pre is None or self.norm is None:
            return self.post
        return self.norm.apply(self.pre)

    def check_tokens(self, planned: Conversation) -> None:
        check_tokens(self.path, self.input_ids, self.loss_mask, planned)

    def with_states(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        pre, post = (None if last is None else change(last) for last in (self.pre, self.post))
        return replace(self, aux=change(self.aux), pre=pre, post=post)

    def with_layers(self, columns: Sequence[int]) -> Self:
        return replace(self, aux=self.aux[:, list(columns)])

    def decoded(self) -> Self:
        """Return itself, so that callers can treat a Stored like an Encoded."""
        return self

    def check_token_values(self) -> None:
        """Check the ids and the mask as far as is possible without a plan."""
        if self.input_ids.min() < 0:
            raise DamagedError(f"{self.path} has a negative token id")
        mask = self.loss_mask
        if mask is not None and not ((mask == 0) | (mask == 1)).all():
            raise DamagedError(f"{self.path} has mask values other than 0 and 1")

    def check_spec(self, spec: StateSpec) -> None:
        """Raise MismatchError unless these are the states that dump.json describes."""
        has_final = self.pre is not None or self.post is not None
        found = self.aux.shape[1], self.aux.shape[2], self.dtype, has_final
        check_spec(self.path, found, spec)

    def slots(self, layers: Sequence[int]) -> dict[str, torch.Tensor]:
        """Map each slot's name to its states [T, H]. `layers` are those that `aux` holds."""
        found = dict(zip(map(str, layers), self.aux.unbind(1), strict=True))
        last = {PRE: self.pre, POST: self.after_norm()}
        return found | {slot: states for slot, states in last.items() if states is not None}


@dataclass(frozen=True)
class Encoded:
    """One conversation whose states are not decoded yet, so that a GPU can do it."""

    path: Path
    id: str | None
    input_ids: torch.Tensor
    loss_mask: torch.Tensor | None
    dtype: str
    parts: Sequence[torch.Tensor]  # as in `Codec.parts`
    hidden_size: int
    slots: tuple[str, ...]
    norm: FinalNorm | None
    position_ids: np.ndarray | None = None
    # What `decoded` does after decoding:
    layer_columns: Sequence[int] | None = None  # keep only these layers
    convert_to: torch.dtype | None = None

    def with_layers(self, columns: Sequence[int]) -> Self:
        return replace(self, layer_columns=columns)

    def with_states(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, parts=list(map(change, self.parts)))

    def decoded(self) -> Stored:
        states = decode(self.path, self.dtype, self.parts, self.hidden_size)
        states = states.to(self.convert_to or states.dtype)
        by_slot = dict(zip(self.slots, states.unbind(1), strict=True))
        aux = states[:, : len(self.slots) - count_last(self.slots)]
        pre, post = by_slot.get(PRE), by_slot.get(POST)
        stored = Stored(
            self.path,
            self.id,
            self.input_ids,
            self.loss_mask,
            self.dtype,
            aux,
            pre,
            post,
            self.norm,
            self.position_ids,
        )
        return stored if self.layer_columns is None else stored.with_layers(self.layer_columns)


def storage_of(found: Stored | Encoded) -> object:
    """Return a value that is equal for conversations whose states can be decoded as one."""
    if isinstance(found, Encoded):
        shapes = [part.shape[1:] for part in found.parts]
        return found.dtype, shapes, found.slots, found.layer_columns, found.convert_to
    return found.aux.dtype, found.aux.shape[1:], found.pre is None, found.post is None


def join(run: Sequence[Found]) -> Found:
    """Put states of one `storage_of` end to end, only for decoding: they lose their tokens."""
    parts = [torch.cat(each) for each in zip(*map(_parts_of, run), strict=True)]
    first, positions = run[0], np.concatenate(list(map(held_positions, run)))
    changes: dict[str, Any] = {"position_ids": positions, "loss_mask": None}
    changes["input_ids"] = first.input_ids[:1].clone()
    if isinstance(first, Encoded):
        changes["parts"] = parts
    else:
        names = [name for name in ("aux", "pre", "post") if getattr(first, name) is not None]
        changes.update(zip(names, parts, strict=True))
    return replace(first, **changes)


def _parts_of(found: Stored | Encoded) -> Sequence[torch.Tensor]:
    if isinstance(found, Encoded):
        return found.parts
    return [states for states in (found.aux, found.pre, found.post) if states is not None]


def held_positions(found: Stored | Encoded) -> np.ndarray:
    """Return the position in the conversation of each row of states."""
    return np.arange(len(found.input_ids)) if found.position_ids is None else found.position_ids


def find_rows(path: Path, held: np.ndarray, position_ids: np.ndarray) -> np.ndarray:
    """Return where each of `position_ids` is in `held`. Raise UsageError if one is not there."""
    if not len(position_ids) or (np.diff(position_ids) <= 0).any():
        raise UsageError("position_ids must ascend, and cannot be empty")
    rows = held.searchsorted(position_ids)
    lacking = position_ids[held[np.minimum(rows, len(held) - 1)] != position_ids]
    if len(lacking):
        raise UsageError(f"{path} has no states of token {lacking[0]} of this conversation")
    return rows


def at_positions(found: Found, position_ids: np.ndarray | None) -> Found:
    """Keep the states of these tokens. None keeps all that there are."""
    if position_ids is None:
        return found
    held = held_positions(found)
    rows = torch.from_numpy(find_rows(found.path, held, position_ids))
    if len(rows) == len(held):
        return found
    if isinstance(found, Encoded):
        return replace(found, parts=[part[rows] for part in found.parts], position_ids=position_ids)
    pre, post = (None if last is None else last[rows] for last in (found.pre, found.post))
    return replace(found, aux=found.aux[rows], pre=pre, post=post, position_ids=position_ids)


def has_tokens(
    input_ids: torch.Tensor, loss_mask: torch.Tensor | None, images: Sequence[Image], wanted: bytes
) -> bool:
    """Whether these ids, mask and images have the `wanted` token hash."""
    assert loss_mask is not None
    ids, mask = input_ids.long().numpy(), loss_mask.long().numpy()
    narrow_ids, narrow_mask = ids.astype(">i4"), mask.astype(np.uint8)
    fits = np.array_equal(ids, narrow_ids) and np.array_equal(mask, narrow_mask)
    return fits and token_hash(narrow_ids.tobytes(), narrow_mask.tobytes(), images) == wanted


def check_tokens(
    path: Path, input_ids: torch.Tensor, loss_mask: torch.Tensor | None, planned: Conversation
) -> None:
    pairs = {"token ids": (input_ids, planned.input_ids), "mask": (loss_mask, planned.loss_mask)}
    for what, (found, wanted) in pairs.items():
        if found is not None and not np.array_equal(found.long().numpy(), wanted):
            raise DamagedError(f"{path} differs from the plan in the {what} of {planned.id!r}")


def check_spec(path: Path, found: tuple[int, int, str, bool], spec: StateSpec) -> None:
    """Raise MismatchError unless `found` (layers, width, dtype, has a final state) is `spec`."""
    wanted = len(spec.layers), spec.hidden_size, spec.dtype, spec.final_state
    if found != wanted:
        raise MismatchError(
            f"{path} holds {_describe(*found)}, but dump.json says {_describe(*wanted)}"
        )


def _describe(num_layers: int, width: int, dtype: str, has_final: bool) -> str:
    final = "and a final state" if has_final else "and no final state"
    return f"{num_layers} layers of width {width} in {dtype} {final}"


def decode(path: Path, dtype: str, parts: Sequence[torch.Tensor], hidden_size: int) -> torch.Tensor:
    """Decode a file's parts into states [T, S, H]. Raise DamagedError if they do not fit."""
    try:
        if not parts[0].numel():
            raise ValueError(f"states {list(parts[0].shape)}")
        states = CODECS[dtype].decode(parts, hidden_size)
    except ValueError as error:
        raise DamagedError(f"{path} has {error}") from None
    if states.ndim != 3:
        raise DamagedError(f"{path} has states {list(states.shape)}, not [tokens, layers, width]")
    return states
