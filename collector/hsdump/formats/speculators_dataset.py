"""The files of a `datasets` folder, as `save_to_disk` leaves them, written a piece at a time."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from hsdump.files.commit import commit_if_changed
from hsdump.states.conversation import Conversation

STATE_FILE, INFO_FILE = "state.json", "dataset_info.json"


def piece_name(number: int) -> str:
    return f"data-{number:07d}.arrow"


def to_table(conversations: Sequence[Conversation]) -> pa.Table:
    """The torch format widens every integer to int64, so these can be narrow."""
    lengths = np.array([len(c) for c in conversations], np.int64)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    ids = np.concatenate([c.input_ids for c in conversations], dtype=np.int32)
    mask = np.concatenate([c.loss_mask for c in conversations]).astype(np.int8)
    return pa.table(
        {
            "input_ids": pa.ListArray.from_arrays(offsets, ids),
            "loss_mask": pa.ListArray.from_arrays(offsets, mask),
            "seq_len": lengths,
            "conversation_id": pa.array([c.id for c in conversations], pa.string()),
        }
    )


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


def write_state(root: Path, pieces: Sequence[np.ndarray]) -> None:
    """Make the folder a dataset of the first pieces, each given as its conversations' indexes."""
    state = {
        "_data_files": [{"filename": piece_name(number)} for number in range(len(pieces))],
        "_fingerprint": xxhash.xxh3_64_hexdigest(np.concatenate(pieces).tobytes()),
        "_format_columns": ["input_ids", "loss_mask", "seq_len"],
        "_format_kwargs": {},
        "_format_type": "torch",
        "_output_all_columns": False,
        "_split": None,
    }
    # With no features given, `datasets` takes them from the Arrow files, in every version.
    for name, document in (INFO_FILE, {}), (STATE_FILE, state):
        commit_if_changed(root, root / name, json.dumps(document, indent=2).encode() + b"\n")
