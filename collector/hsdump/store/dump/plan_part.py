"""The files of a plan part: their names, their columns, and what part.json holds.

Unit numbers and conversation indexes continue from one part to the next. Let n be a unit's number
minus the part's `first_unit`. The unit's sizes are row n of UNITS. Its conversations are row group
`n % units_per_file` of token file `n // units_per_file`, in the order in which a shard stores them.
Row n of CATALOG, ORIGINS and WINDOWS is about conversation `first_index + n`.

The LEDGER says what became of each input row, and only the last part's is current. It lists the
input's rows in order, then the planned conversations that the input no longer has, so every index
occurs exactly once. The `detail` of those conversations is their input's identity. With --sample or
--token-budget it lists only the rows that were drawn. A row that is split by turn has a line for
each conversation.
"""

import math
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from hsdump.store.dump.image_setup import ImageSetup

PART = "part.json"
UNITS = "units.parquet"
CATALOG = "catalog.parquet"
LEDGER = "ledger.parquet"
ORIGINS = "origins.parquet"  # parts of 0.1 have none
WINDOWS = "windows.parquet"  # only under --window
IMAGES = "images.sqlite"  # see image_places.py

UNITS_SCHEMA = pa.schema(
    (name, pa.int64())
    for name in ("num_conversations", "num_tokens", "num_trained", "num_stored_rows")
)
# Per token, `input_ids` has a little-endian int32 and `loss_mask` a byte.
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
# A model that takes images has two more columns: the ImagePrompt, or nulls if there is no image.
IMAGE_TOKENS_SCHEMA = pa.schema(
    [*TOKENS_SCHEMA, ("prompt_ids", pa.binary()), ("images", pa.list_(pa.struct(_IMAGE)))]
)
CATALOG_SCHEMA = pa.schema(
    {"id": pa.string(), "unit": pa.int32(), "num_tokens": pa.int32(), "num_trained": pa.int32()}
)
WINDOWS_SCHEMA = pa.schema({"num_kept": pa.int32()})  # the tokens that have their states stored
ORIGINS_SCHEMA = pa.schema(
    {
        "group": pa.uint64(),  # see origins.py
        "token_group": pa.uint64(),  # its deciding token opening, by which merges match groups
        "source": pa.string(),  # this and the id are those of the row that a generated row answers
        "source_id": pa.string(),
        "turn_openings": pa.binary(),  # see openings.py; empty for a row of tokens or plain text
        "token_openings": pa.binary(),
    }
)
LEDGER_SCHEMA = pa.schema(
    {
        "file": pa.string(),
        "row": pa.int64(),
        "id": pa.string(),  # the id that the row gives, or null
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
SUPERSEDED = "superseded"  # absent, and a `changed` row of the latest input has its id
REMOVED = "removed"  # its input no longer has it in this form, so nothing may use it


def tokens_file(number: int) -> str:
    return f"tokens-{number:05d}.parquet"


class Tally(BaseModel):
    """How many rows have a certain reason or note, and where the first of them is."""

    count: int
    file: str
    row: int
    detail: str | None = None


class Loss(BaseModel):
    """What one --input-file loses for one reason that no flag has asked for."""

    input: str
    reason: str
    rows: Tally
    share_of_rows: float
    share_of_tokens: float  # of those that are known; a row that cannot be parsed has none


class Share(BaseModel):
    """What --sample or --token-budget took from one input, or from all inputs together."""

    input: str | None
    unit: str  # "conversations" or "tokens"
    wanted: int
    taken: int = 0
    rows: int = 0  # how many there were to draw from
    is_short: bool = False  # the rows ran out before `wanted` was reached


class PlannedInput(BaseModel):
    """Everything that determines a ledger. While it stays the same, a rerun reads no input."""

    fingerprints: list[str]
    columns: dict[str, Any]
    token_settings: dict[str, Any]
    limit: int | None
    mix: dict[str, Any] = {}
    dismissed: list[str] = []
    keep_removed: bool = False
    images: dict[str, Any] = {}  # the options that say where images are looked for


class PlanPart(BaseModel):
    """The content of part.json."""

    input: PlannedInput
    first_index: int
    num_conversations: int
    first_unit: int
    num_units: int
    units_per_file: int
    shared_prefixes: bool
    tokenizer: str | None = None  # the tokenizer's hash, if one was recorded
    reading: int = 1  # the ROW_PARSER_VERSION that made the part: see prepare/plan/migration.py
    inputs: dict[str, str] = {}  # each source's identity, by its name in the ledger
    id_prefixes: dict[str, str] = {}  # for ids that clash and --ids-per-source, by source's path
    images: ImageSetup | None = None  # None if its input has no usable image
    has_origins: bool = False
    window: int | None = None
    # The remaining fields summarize the ledger, and so the whole plan up to this part.
    counts: dict[str, int]  # by status
    reasons: dict[str, dict[str, Tally]]  # by status, then by reason
    notes: dict[str, Tally]
    shares: list[Share] = []
    losses: list[Loss] = []

    @property
    def token_files(self) -> list[str]:
        return list(map(tokens_file, range(math.ceil(self.num_units / self.units_per_file))))

    @property
    def file_names(self) -> list[str]:
        optional = [ORIGINS] * self.has_origins + [IMAGES] * bool(self.images)
        optional += [WINDOWS] * bool(self.window)
        return [PART, UNITS, CATALOG, LEDGER, *self.token_files, *optional]
