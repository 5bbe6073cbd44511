"""What a dump needs on disk, beside what is free."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsdump.core.errors import StorageError
from hsdump.core.terminal import format_bytes
from hsdump.dump.folder import Dump
from hsdump.dump.plan import Plan
from hsdump.dump.settings import DumpSettings
from hsdump.formats.base import FORMATS


def bytes_needed(
    settings: DumpSettings, plan: Plan, units: Iterable[int], dtype: str | None = None
) -> int:
    """The states of these units, with each token's id and mask."""
    format, numbers = FORMATS[settings.format], np.fromiter(units, np.int64)
    spec = replace(settings.spec, dtype=dtype or settings.dtype)
    tokens = int(plan.units.num_tokens[numbers].sum())
    rows = int(plan.units.num_stored_rows[numbers].sum()) if format.file_per_unit else tokens
    return rows * spec.row_bytes + tokens * format.token_bytes


def bytes_free(root: Path) -> int | None:
    """None on a mount that reports no size, as some object stores do."""
    usage = shutil.disk_usage(root)
    return usage.free if usage.total else None


def check_space(dump: Dump, plan: Plan, units: Iterable[int]) -> None:
    needed, free = bytes_needed(dump.settings, plan, units), bytes_free(dump.root)
    if free is not None and needed > free:
        raise StorageError(
            f"the dump needs {format_bytes(needed)} more, and {dump.root} has "
            f"{format_bytes(free)} free. Free some space, start a smaller dump (another --dtype, "
            "fewer --layers) in another folder, or pass --ignore-free-space to start anyway"
        )
