"""Estimating the disk space that a dump needs, and comparing it with what is free."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsdump.common.commit import remove_dead_temps, temp_bytes
from hsdump.common.errors import StorageError
from hsdump.common.terminal import format_bytes
from hsdump.store.dump.engine_record import EngineRecord
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.formats import FORMATS


def tokens_by_unit(plan: Plan, chosen: np.ndarray) -> np.ndarray:
    """Count each unit's tokens in the conversations that `chosen` marks, and are not removed."""
    chosen = chosen & ~plan.removed
    units, lengths = (c.to_numpy()[chosen] for c in plan.catalog(["unit", "num_tokens"]).columns)
    return np.bincount(units, lengths, len(plan.units)).astype(np.int64)


def bytes_needed(
    settings: DumpSettings, plan: Plan, chosen: np.ndarray, dtype: str | None = None
) -> int:
    """Estimate the size of the chosen conversations' states, token ids and masks."""
    format, tokens = FORMATS[settings.format], tokens_by_unit(plan, chosen)
    spec = replace(settings.spec, dtype=dtype or settings.dtype)
    engine = EngineRecord.load(plan.root)
    norm_is_derivable = not engine or engine.norm is not None  # else a shard has one slot more
    rows, row_bytes = tokens, spec.row_bytes
    if format.file_per_unit:
        rows = np.minimum(tokens, plan.units.num_stored_rows)
        row_bytes = format.layout(spec, norm_is_derivable).row_bytes
    return int(rows.sum()) * row_bytes + int(tokens.sum()) * format.token_bytes


def bytes_free(root: Path) -> int | None:
    """Return the free space, or None if the mount reports no size, as object stores may."""
    usage = shutil.disk_usage(root)
    return usage.free if usage.total else None


def check_space(dump: Dump, plan: Plan, chosen: np.ndarray) -> None:
    remove_dead_temps(dump.root)
    needed, free = bytes_needed(dump.settings, plan, chosen), bytes_free(dump.root)
    if free is not None and needed > free and needed > free + temp_bytes(dump.root):
        raise StorageError(
            f"the dump needs {format_bytes(needed)} more, and {dump.root} has "
            f"{format_bytes(free)} free. Free some space, start a smaller dump (another --dtype, "
            "fewer --layers), or pass --ignore-free-space to start anyway"
        )
