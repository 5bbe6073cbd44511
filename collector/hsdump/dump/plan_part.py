"""The files of a plan part: their names, their columns, and what part.json holds."""

from typing import Any

import pyarrow as pa
from pydantic import BaseModel

PART = "part.json"
UNITS = "units.parquet"
CATALOG = "catalog.parquet"
LEDGER = "ledger.parquet"

UNITS_SCHEMA = pa.schema(
    (name, pa.int64())
    for name in ("num_conversations", "num_tokens", "num_trained", "num_stored_rows")
)
TOKENS_SCHEMA = pa.schema(
    {"index": pa.int64(), "id": pa.string(), "input_ids": pa.binary(), "loss_mask": pa.binary()}
)
CATALOG_SCHEMA = pa.schema(
    {"id": pa.string(), "unit": pa.int32(), "num_tokens": pa.int32(), "num_trained": pa.int32()}
)
LEDGER_SCHEMA = pa.schema(
    {
        "file": pa.string(),
        "row": pa.int64(),
        "id": pa.string(),
        "status": pa.string(),
        "reason": pa.string(),
        "detail": pa.string(),
        "conversation_id": pa.string(),
        "index": pa.int64(),
        "num_tokens": pa.int32(),
        "num_trained": pa.int32(),
        "notes": pa.string(),
        "row_hash": pa.binary(),
        "token_hash": pa.binary(),
    }
)

# The ledger's statuses, beside RowError's `skipped` and `invalid`.
PLANNED = "planned"
ABSENT = "absent"  # planned from an earlier input, and not in the latest
SUPERSEDED = "superseded"  # the same, but a `changed` row of the latest input has its id


def tokens_file(number: int) -> str:
    return f"tokens-{number:05d}.parquet"


class Tally(BaseModel):
    """How many rows something applies to, and the first of them."""

    count: int
    file: str
    row: int
    detail: str | None = None


class PlannedInput(BaseModel):
    """All that decides a ledger. While it stays the same, no input is read."""

    fingerprints: list[str]
    columns: dict[str, Any]
    token_settings: dict[str, Any]
    limit: int | None


class Part(BaseModel):
    input: PlannedInput
    first_index: int
    num_conversations: int
    first_unit: int
    num_units: int
    units_per_file: int
    shared_prefixes: bool
    # The rest is about the ledger, so about the whole plan up to this part.
    counts: dict[str, int]  # by status
    reasons: dict[str, dict[str, Tally]]  # by status, then by reason
    notes: dict[str, Tally]
