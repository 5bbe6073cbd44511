"""Where each planned conversation came from, by the plan's ledger."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hsdump.common.errors import RESTORE, DamagedError
from hsdump.store.dump.names import PLAN
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import LEDGER_SCHEMA


def source_names(plan: Plan) -> pa.DictionaryArray:
    """Entry i names conversation i's input: the last one that had it, if the latest does not."""
    return ledger_lines(plan, ["file"])["file"].combine_chunks().dictionary_encode()


def ledger_lines(plan: Plan, columns: Sequence[str], indexes: np.ndarray | None = None) -> pa.Table:
    """Row i is about conversation i, or with `indexes` about conversation `indexes[i]`."""
    names = list(dict.fromkeys([*columns, "index"]))
    lines = pa.concat_tables([LEDGER_SCHEMA.empty_table().select(names), *plan.ledger(names)])
    planned = np.flatnonzero(pc.is_valid(lines["index"]).to_numpy())
    listed = lines["index"].drop_null().to_numpy()
    order = np.argsort(listed, kind="stable")
    if not np.array_equal(listed[order], np.arange(plan.num_conversations)):
        raise DamagedError(
            f"{plan.root / PLAN} is damaged (its ledger and part.json disagree): {RESTORE}"
        )
    return lines.select(list(columns)).take(planned[order if indexes is None else order[indexes]])
