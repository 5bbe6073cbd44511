"""What a dump needs on disk, beside what is free."""

import shutil
from collections.abc import Iterable

import numpy as np

from hsdump.config import Dtype, RunConfig
from hsdump.core.errors import StorageError
from hsdump.core.terminal import format_bytes
from hsdump.dump.plan import Plan
from hsdump.dump.settings import DumpSettings


def bytes_needed(
    config: RunConfig, plan: Plan, units: Iterable[int], dtype: Dtype | None = None
) -> int:
    """The states of these units, with each token's id and mask."""
    settings = DumpSettings.load(plan.root)
    numbers = np.fromiter(units, np.int64)
    tokens = int(plan.units.num_tokens[numbers].sum())
    shards = settings.format == "shards"
    shared = shards and not config.no_shared_prefixes
    rows = int(plan.units.num_stored_rows[numbers].sum()) if shared else tokens
    return rows * settings.row_bytes(dtype) + tokens * (5 if shards else 16)


def bytes_free(plan: Plan) -> int | None:
    """None on a mount that reports no size, as some object stores do."""
    usage = shutil.disk_usage(plan.root)
    return usage.free if usage.total else None


def check_space(config: RunConfig, plan: Plan, pending_units: Iterable[int]) -> None:
    needed, free = bytes_needed(config, plan, pending_units), bytes_free(plan)
    if free is not None and needed > free and not config.ignore_free_space:
        raise StorageError(
            f"the dump needs {format_bytes(needed)} more, and {plan.root} has "
            f"{format_bytes(free)} free. Free some space, start a smaller dump (--dtype fp8, fewer "
            "--layers) in another folder, or pass --ignore-free-space to start anyway"
        )
