"""Writing a `datasets` folder, as `save_to_disk` would, one Arrow file (a piece) at a time."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hsdump.common.errors import DamagedError
from hsdump.common.lazy import pyarrow as pa
from hsdump.common.outages import open_stored, raise_if_outage, read_if_present, unless_outage

STATE_FILES = STATE_FILE, INFO_FILE = "state.json", "dataset_info.json"


def piece_name(number: int) -> str:
    return f"data-{number:07d}.arrow"


def to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def holds(path: Path, table: pa.Table) -> bool:
    """Whether an Arrow file is readable, and holds exactly this table."""
    with unless_outage(OSError, ValueError, pa.ArrowException), open_stored(path) as file:
        found = pa.ipc.open_stream(file.read()).read_all()
        found.validate(full=True)
        return bool(found.equals(table))
    return False


def read_state(root: Path) -> dict[str, bytes]:
    found = {name: read_if_present(root / name) for name in STATE_FILES}
    return {name: data for name, data in found.items() if data is not None}


def count_pieces(state: Mapping[str, bytes]) -> int:
    """Count the Arrow files that state.json lists, or return 0 if it is unreadable."""
    try:
        return len(json.loads(state[STATE_FILE])["_data_files"])
    except (ValueError, KeyError, TypeError):
        return 0


def unexpected_state(
    state: Mapping[str, bytes], pieces: Sequence[np.ndarray], columns: Sequence[str]
) -> list[str]:
    """Name the state files that `state_files` would not give for the listed pieces."""
    expected = state_files(pieces[: count_pieces(state) or 1], columns) if pieces else {}
    return [name for name, data in state.items() if data != expected.get(name)]


def state_files(pieces: Sequence[np.ndarray], columns: Sequence[str]) -> dict[str, bytes]:
    """Make the JSON files of a dataset that gives `columns` as torch tensors.

    Each piece is given as the conversation indexes of its rows.
    """
    state = {
        "_data_files": [{"filename": piece_name(number)} for number in range(len(pieces))],
        "_fingerprint": xxhash.xxh3_64_hexdigest(np.concatenate(pieces).tobytes()),
        "_format_columns": list(columns),
        "_format_kwargs": {},
        "_format_type": "torch",
        "_output_all_columns": False,
        "_split": None,
    }
    # With no features given, `datasets` takes them from the Arrow files, in every version.
    documents = {INFO_FILE: {}, STATE_FILE: state}
    return {name: json.dumps(each, indent=2).encode() + b"\n" for name, each in documents.items()}


def load_dataset(root: Path, columns: Sequence[str]) -> Any:
    from datasets import load_from_disk

    try:
        dataset = load_from_disk(str(root)).with_format(None)
    except Exception as error:  # Arrow, JSON and datasets share no base class
        raise_if_outage(error, root)
        raise DamagedError(f"the Arrow dataset in {root} is damaged: {error}") from None
    if lacking := set(columns) - set(dataset.column_names):
        raise DamagedError(f"the Arrow dataset in {root} has no column {min(lacking)!r}")
    return dataset
