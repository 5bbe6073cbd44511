"""The files of a `datasets` folder, as `save_to_disk` leaves them, written a piece at a time."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hsdump.core.errors import DamagedError
from hsdump.core.lazy import pyarrow as pa
from hsdump.files.commit import commit_if_changed

STATE_FILE, INFO_FILE = "state.json", "dataset_info.json"


def piece_name(number: int) -> str:
    return f"data-{number:07d}.arrow"


def to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def holds(path: Path, table: pa.Table) -> bool:
    try:
        found = pa.ipc.open_stream(path.read_bytes()).read_all()
        found.validate(full=True)
        return bool(found.equals(table))
    except (OSError, ValueError, pa.ArrowException):
        return False


def count_pieces(root: Path) -> int:
    """How many Arrow files the dataset lists; 0 when it cannot be loaded."""
    try:
        json.loads((root / INFO_FILE).read_bytes())
        return len(json.loads((root / STATE_FILE).read_bytes())["_data_files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return 0


def write_state(root: Path, pieces: Sequence[np.ndarray], columns: Sequence[str]) -> None:
    """Make the folder a dataset of the first pieces, each given as its rows' keys.

    Loaded, it gives `columns` as torch tensors.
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
    for name, document in (INFO_FILE, {}), (STATE_FILE, state):
        commit_if_changed(root, root / name, json.dumps(document, indent=2).encode() + b"\n")


def load_dataset(root: Path, columns: Sequence[str]) -> Any:
    from datasets import load_from_disk

    try:
        dataset = load_from_disk(str(root)).with_format(None)
    except Exception as error:  # Arrow, JSON and datasets share no base class
        raise DamagedError(f"the Arrow dataset in {root} is damaged: {error}") from None
    if lacking := set(columns) - set(dataset.column_names):
        raise DamagedError(f"the Arrow dataset in {root} has no column {min(lacking)!r}")
    return dataset
