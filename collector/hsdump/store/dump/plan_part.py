"""The files of a plan part: their names, their columns, and what part.json holds.

Unit numbers and indexes run on from one part to the next. With n = unit - first_unit, a unit is row
n of UNITS, and row group n % units_per_file of token file n // units_per_file, in the order in
which a shard stores it. Row n of CATALOG is conversation first_index + n.

Only the last part's LEDGER is current. It has the input's rows in order, then the planned
conversations that the input lacks, so every index occurs exactly once. Of a draw it has only the
rows that were drawn, and under --per-turn a line for each of a row's conversations.
"""

from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from hsdump.store.dump.image_setup import ImageSetup

READING = 2  # counts the releases that turn some rows into other tokens or masks than before

PART = "part.json"
UNITS = "units.parquet"
CATALOG = "catalog.parquet"
LEDGER = "ledger.parquet"
IMAGES = "images.sqlite"  # see image_places.py

UNITS_SCHEMA = pa.schema(
    (name, pa.int64())
    for name in ("num_conversations", "num_tokens", "num_trained", "num_stored_rows")
)
# A little-endian int32 per token, and a byte of mask.
TOKENS_SCHEMA = pa.schema(
    {"index": pa.int64(), "id": pa.string(), "input_ids": pa.binary(), "loss_mask": pa.binary()}
)
_IMAGE = {
    "hash": pa.string(),
    "num_bytes": pa.int64(),
    "start": pa.int32(),
    "count": pa.int32(),
    "grid": pa.list_(pa.int32()),
}
# For a model that takes images. Both are null for a conversation without any: see states/images.py.
IMAGE_TOKENS_SCHEMA = pa.schema(
    [*TOKENS_SCHEMA, ("prompt_ids", pa.binary()), ("images", pa.list_(pa.struct(_IMAGE)))]
)
CATALOG_SCHEMA = pa.schema(
    {"id": pa.string(), "unit": pa.int32(), "num_tokens": pa.int32(), "num_trained": pa.int32()}
)
LEDGER_SCHEMA = pa.schema(
    {
        "file": pa.string(),
        "row": pa.int64(),
        "id": pa.string(),  # the row's own, or null
        "status": pa.string(),
        "reason": pa.string(),
        "detail": pa.string(),
        "conversation_id": pa.string(),  # this and the index are null for a row that is not used
        "index": pa.int64(),
        "num_tokens": pa.int32(),
        "num_trained": pa.int32(),
        "notes": pa.string(),  # see notes.py; joined by commas
        "row_hash": pa.binary(),  # XXH3-128 of the id and the parsed row
        "token_hash": pa.binary(),  # XXH3-128 of the big-endian ids, the mask and any image hashes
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


class Share(BaseModel):
    """What a sample or a token budget took of one input, or of all."""

    input: str | None
    unit: str  # "conversations" or "tokens"
    wanted: int
    taken: int = 0
    rows: int = 0  # that it was drawn from
    is_short: bool = False  # they were too few


class PlannedInput(BaseModel):
    """All that decides a ledger. While it stays the same, no input is read."""

    fingerprints: list[str]
    columns: dict[str, Any]
    token_settings: dict[str, Any]
    limit: int | None
    mix: dict[str, Any] = {}
    dismissed: list[str] = []
    images: dict[str, Any] = {}  # where they are looked for


class PlanPart(BaseModel):
    input: PlannedInput
    first_index: int
    num_conversations: int
    first_unit: int
    num_units: int
    units_per_file: int
    shared_prefixes: bool
    tokenizer: str | None = None  # its hash; None without one, and in plans of version 0.1
    reading: int = 1  # the READING that made it
    id_prefixes: dict[str, str] = {}  # under --ids-per-source, by the source's path
    images: ImageSetup | None = None  # None if its input has no usable image
    # The rest is about the ledger, so about the whole plan up to this part.
    counts: dict[str, int]  # by status
    reasons: dict[str, dict[str, Tally]]  # by status, then by reason
    notes: dict[str, Tally]
    unused_columns: list[str] = []  # keys of `input.columns` that name a column of no row
    shares: list[Share] = []

    @property
    def file_names(self) -> list[str]:
        tokens = map(tokens_file, range(-(-self.num_units // self.units_per_file)))
        return [PART, UNITS, CATALOG, LEDGER, *tokens, *([IMAGES] if self.images else [])]
