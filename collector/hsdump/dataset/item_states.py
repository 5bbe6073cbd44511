"""An item's entries of states, which a trainer may have decoded on its own device."""

import dataclasses
from typing import Self

import torch

from hsdump.common.errors import UsageError
from hsdump.store.states.encoded import Encoded
from hsdump.store.states.stored import Stored


@dataclasses.dataclass(frozen=True)
class ItemStates:
    """What `hsdump.open(..., decode=False)` gives as `states`. Its bytes have been checked."""

    _found: Stored | Encoded
    _pre_norm: bool
    _post_norm: bool

    def decode(self, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """Copy the stored bytes to the device, and make the item's entries of states there."""
        stored = self._found.with_states(lambda part: part.to(device, non_blocking=True)).decoded()
        entries = {"aux_hidden_states": stored.aux}
        if self._post_norm and (final := stored.after_norm()) is not None:
            entries["hidden_states"] = final
        if self._pre_norm and stored.pre is None:
            raise UsageError(
                f"{stored.path} lacks the last state before the norm, which cannot be derived: "
                "dump with --format shards, and with the final state"
            )
        norm_is_unknown = self._post_norm and "hidden_states" not in entries
        if stored.pre is not None and (self._pre_norm or norm_is_unknown):
            entries["pre_norm_states"] = stored.pre
        return entries

    def pin_memory(self) -> Self:
        """A DataLoader calls this."""
        return dataclasses.replace(self, _found=self._found.with_states(torch.Tensor.pin_memory))
