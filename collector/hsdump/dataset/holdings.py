"""Which states can be read from a dump, known before any is."""

from collections.abc import Sequence
from pathlib import Path

from hsdump.common.errors import UsageError
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.states.layout import POST, PRE


def readable_slots(dump: Dump) -> set[str]:
    """Those that are stored, and POST where it can be derived, as it nearly always can."""
    record = EngineRecord.load(dump.root)
    has_norm = record is None or record.norm is not None
    slots = set(dump.format.layout(dump.settings.spec, has_norm).slots)
    return slots | {POST} if has_norm and PRE in slots else slots


def require_layers(root: Path, held: Sequence[int], wanted: Sequence[int], remedy: str) -> None:
    if lacking := [layer for layer in wanted if layer not in held]:
        raise UsageError(
            f"{root} has no layer {lacking[0]}: {_listed(wanted)} are needed, and it has "
            f"{_listed(held)} (layer k is the state after k blocks). {remedy}, or dump again with "
            f"--layers {_listed(sorted({*held, *wanted}))}"
        )


def _listed(layers: Sequence[int]) -> str:
    return ",".join(map(str, layers)) or "none"
