"""The formats: which tensors a file holds, and which states go into each.

A slot names one state of a token: "15" is layer 15, and PRE and POST are the last state before
and after the final norm. A plane is one tensor of states, with a row per token.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import xxhash

from hsdump.config import Dtype, Format
from hsdump.core.errors import UsageError
from hsdump.dump.settings import ITEM_BYTES

PRE, POST = "pre", "post"
SUFFIXES: dict[Format, str] = {
    "shards": ".safetensors",
    "modelopt": ".pt",
    "speculators": ".hs",  # until it gets its row number
    "specforge": ".ckpt",
    "specforge-dflash": ".ckpt",
    "eagle": ".ckpt",
}
_PORTABLE_ID = re.compile(r"[a-z0-9][a-z0-9_.-]{0,99}")


@dataclass(frozen=True)
class Plane:
    name: str
    slots: tuple[str, ...]
    arrangement: Literal["stacked", "flat", "batched"]  # [T, S, H], [T, S*H] or [1, T, S*H]

    def shape(self, num_rows: int, hidden_size: int) -> tuple[int, ...]:
        if self.arrangement == "stacked":
            return num_rows, len(self.slots), hidden_size
        flat = num_rows, len(self.slots) * hidden_size
        return flat if self.arrangement == "flat" else (1, *flat)


@dataclass(frozen=True)
class Layout:
    planes: tuple[Plane, ...]
    dtype: Dtype
    hidden_size: int

    @cached_property
    def slots(self) -> tuple[str, ...]:
        return tuple(slot for plane in self.planes for slot in plane.slots)

    @property
    def slot_bytes(self) -> int:
        return self.hidden_size * ITEM_BYTES[self.dtype]

    @property
    def scales_name(self) -> str | None:
        """The float32 tensor [T, S, 1] that fp8 states are multiplied by."""
        return f"{self.planes[0].name}_scales" if self.dtype == "fp8" else None


def make_layout(
    format: Format,
    layers: tuple[int, ...],
    final_state: bool,
    dtype: Dtype,
    hidden_size: int,
    *,
    norm_is_derivable: bool = True,
) -> Layout:
    aux = tuple(map(str, layers))
    planes: list[Plane]
    match format:
        case "shards":
            final = (PRE,) if norm_is_derivable else (PRE, POST)
            planes = [Plane("states", aux + (final if final_state else ()), "stacked")]
        case "modelopt":
            planes = [
                Plane("aux_hidden_states", aux, "flat"),
                Plane("hidden_states", (POST,), "flat"),
            ]
        case "speculators":
            planes = [Plane("hidden_states", (*aux, PRE), "stacked")]
        case "specforge":
            planes = [
                Plane("aux_hidden_state", aux, "batched"),
                Plane("hidden_state", (POST,), "batched"),
            ]
        case "specforge-dflash":
            planes = [Plane("hidden_states", aux, "batched")]
            if final_state:
                planes.append(Plane("target_last_hidden_states", (POST,), "batched"))
        case "eagle":
            planes = [Plane("hidden_state", (POST,), "flat")]
    return Layout(tuple(planes), dtype, hidden_size)


def resolve_format(
    name: Format, layers: tuple[int, ...], final_state: bool, dtype: Dtype
) -> Format:
    """Pick SpecForge's keys from the layers, and refuse what the trainer could not read."""
    if name == "specforge" and (len(layers) != 3 or not final_state):
        name = "specforge-dflash"
    if dtype == "fp8" and name not in ("shards", "speculators"):
        raise UsageError(f"{name} reads no fp8: use another --dtype, or dump shards and export")
    if not final_state and name not in ("shards", "specforge-dflash"):
        raise UsageError(f"{name} needs the final state, which --no-final-state leaves out")
    if not layers and name in ("speculators", "specforge-dflash"):
        raise UsageError(f"{name} needs aux layers: name some with --layers")
    if layers and name == "eagle":
        raise UsageError("eagle holds only the final state: pass --layers final")
    return name


def file_stem(conversation_id: str) -> str:
    """A name that stays in its folder and differs from every other id's, even ignoring case."""
    if _PORTABLE_ID.fullmatch(conversation_id):
        return conversation_id
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", conversation_id[:60])
    return f"{readable}~{xxhash.xxh3_128_hexdigest(conversation_id.encode(errors='surrogatepass'))}"


def slot_label(slot: str) -> str:
    final = {PRE: "the last state before the norm", POST: "the last state after the norm"}
    return final.get(slot, f"layer {slot}")
