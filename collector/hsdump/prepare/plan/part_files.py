"""Writing a part's Parquet files, a row group at a time."""

import contextlib
import itertools
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hsdump.prepare.plan.units import PackedUnit
from hsdump.store.dump import plan_part as layout
from hsdump.store.dump.plan import read_ledger
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.rows import shard_rows

UNITS_PER_FILE = 256


@contextlib.contextmanager
def parquet_writer(path: Path, schema: pa.Schema) -> Iterator[Any]:
    with (
        path.open("xb") as file,
        pq.ParquetWriter(
            file,
            schema,
            compression="zstd",
            use_dictionary=["file", "status", "reason", "notes"],
            write_statistics=False,
            write_page_checksum=True,
        ) as writer,
    ):
        yield writer


def table_of(rows: list[tuple], schema: pa.Schema) -> pa.Table:
    columns = zip(*rows, strict=True) if rows else [[]] * len(schema)
    return pa.table(dict(zip(schema.names, columns, strict=True)), schema)


def write_units(
    folder: Path,
    units: Iterable[PackedUnit],
    first_index: int,
    *,
    takes_images: bool,
    share_prefixes: bool = False,
    window: int | None = None,
) -> np.ndarray:
    """Write the token files and the units' sizes. Return the unit of each new conversation."""
    sizes: list[tuple] = []
    schema = layout.IMAGE_TOKENS_SCHEMA if takes_images else layout.TOKENS_SCHEMA
    indexes, num_kept = array("q"), array("i")
    files = itertools.groupby(enumerate(units), lambda each: each[0] // UNITS_PER_FILE)
    for number, group in files:
        with parquet_writer(folder / layout.tokens_file(number), schema) as writer:
            for _, unit in group:
                rows = [_tokens_row(each)[: len(schema)] for each in unit.conversations]
                writer.write_table(table_of(rows, schema))
                masks = np.concatenate([each.loss_mask for each in unit.conversations])
                num_rows = unit.num_stored_rows
                if window:  # units are packed as without one, since all tokens are computed
                    stored = shard_rows(unit.conversations, share_prefixes, window)
                    num_rows = stored.num_rows
                    num_kept.extend(sum(count for _, count in each) for each in stored.kept)
                sizes.append((len(rows), len(masks), np.count_nonzero(masks), num_rows))
                indexes.extend(each.index - first_index for each in unit.conversations)
    with parquet_writer(folder / layout.UNITS, layout.UNITS_SCHEMA) as writer:
        writer.write_table(table_of(sizes, layout.UNITS_SCHEMA))
    if window:
        with parquet_writer(folder / layout.WINDOWS, layout.WINDOWS_SCHEMA) as writer:
            by_index = np.asarray(num_kept)[np.argsort(indexes)]
            writer.write_table(pa.table([by_index], schema=layout.WINDOWS_SCHEMA))
    unit_of = np.empty(len(indexes), np.int32)
    counts = np.array([size[0] for size in sizes], int)
    unit_of[np.asarray(indexes)] = np.arange(len(sizes), dtype=np.int32).repeat(counts)
    return unit_of


def _tokens_row(conversation: Conversation) -> tuple:
    """Return a row of IMAGE_TOKENS_SCHEMA, whose first columns are those of TOKENS_SCHEMA."""
    ids = conversation.input_ids.astype("<i4", copy=False).tobytes()
    row = conversation.index, conversation.id, ids, conversation.loss_mask.tobytes()
    prompt = conversation.image_prompt
    if not prompt:
        return *row, None, None
    return *row, prompt.token_ids.astype("<i4").tobytes(), list(map(vars, prompt.images))


def write_catalog(folder: Path, first_index: int, unit_of: np.ndarray) -> None:
    """Write the catalog from the ledger, which lists the new conversations in index order."""
    columns = ["conversation_id", "index", "num_tokens", "num_trained"]
    with parquet_writer(folder / layout.CATALOG, layout.CATALOG_SCHEMA) as writer:
        for table in read_ledger(folder, columns):
            new = table.filter(pc.greater_equal(table["index"], first_index))
            units = unit_of[new["index"].to_numpy() - first_index]
            catalog = [new["conversation_id"], units, new["num_tokens"], new["num_trained"]]
            writer.write_table(pa.table(catalog, schema=layout.CATALOG_SCHEMA))
