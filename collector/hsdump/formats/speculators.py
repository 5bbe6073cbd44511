"""Turning committed conversations into the rows of speculators' dataset.

speculators names a file after its row, and rows may have no gaps, so a writer cannot know the
name. It puts the file in incoming/, and `publish` takes it from there in steps that can each be
repeated, by anyone: number it, write its Arrow row, move it, and last list the Arrow file.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from hsdump.core.errors import DamagedError
from hsdump.dump.folder import Dump
from hsdump.dump.plan import Plan
from hsdump.files.commit import commit_bytes, make_folder, storage_errors, sync
from hsdump.formats import speculators_dataset
from hsdump.formats.speculators_rows import (
    ADDITIONS,
    INCOMING,
    PUBLISHED,
    RowNumbers,
    incoming_name,
)
from hsdump.states.layout import SUFFIXES

PIECE_TOKENS = 2**24  # an Arrow file, built in memory, takes 5 bytes a token


def locate(dump: Dump) -> Callable[[int], Path]:
    """A picklable function from a conversation's index to its file, published or not."""
    return dump.row_numbers


def publish(dump: Dump, plan: Plan) -> int:
    """Bring the dataset up to date with the committed units. Return its number of rows."""
    numbers = RowNumbers(dump.root)  # our own: it must not advance between a check and a proposal
    numbers.refresh()
    _number_committed(dump, plan, numbers)
    listed = 0
    # Looking again last means that whoever wrote an outdated state.json also corrects it.
    while listed < len(numbers.additions):
        listed = len(numbers.additions)
        _write_arrow_files(numbers)
        _move_files(numbers)
        speculators_dataset.write_state(dump.root, numbers.additions)
        numbers.refresh()
    return numbers.num_rows


def stale_arrow_files(dump: Dump) -> list[Path]:
    """The dataset's files that are missing or differ from the plan. `publish` remakes lost ones."""
    state = dump.root / speculators_dataset.STATE_FILE
    listed = speculators_dataset.count_pieces(dump.root)  # first: it is written last
    numbers = RowNumbers(dump.root)
    numbers.refresh()
    if not numbers.additions and not state.exists():
        return []
    if not listed or listed > len(numbers.additions):
        return [state]
    paths = _arrow_paths(numbers)
    return [
        paths[number]
        for number, table in _arrow_tables(numbers, range(listed))
        if not speculators_dataset.holds(paths[number], table)
    ]


def _incoming(root: Path) -> list[int]:
    stems = (path.stem for path in (root / INCOMING).glob("*" + SUFFIXES["speculators"]))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _number_committed(dump: Dump, plan: Plan, numbers: RowNumbers) -> None:
    waiting = [index for index in _incoming(dump.root) if numbers.row(index) is None]
    if not waiting:
        return
    units, lengths = (column.to_numpy() for column in plan.catalog(["unit", "num_tokens"]).columns)
    waiting = [index for index in waiting if index < len(units)]  # not of a plan part after ours
    committed: set[int] = set()
    for unit in np.unique(units[waiting]).tolist():
        committed |= dump.indexes_in(dump.passes(unit))
    while waiting := [i for i in waiting if i in committed and numbers.row(i) is None]:
        count = np.searchsorted(lengths[waiting].cumsum(), PIECE_TOKENS) + 1
        numbers.propose(waiting[:count])


def _write_arrow_files(numbers: RowNumbers) -> None:
    paths = _arrow_paths(numbers)
    missing = [number for number, path in enumerate(paths) if not path.exists()]
    for number, table in _arrow_tables(numbers, missing):
        commit_bytes(numbers.root, paths[number], speculators_dataset.to_bytes(table))


def _arrow_paths(numbers: RowNumbers) -> list[Path]:
    return [numbers.root / speculators_dataset.piece_name(n) for n in range(len(numbers.additions))]


def _arrow_tables(numbers: RowNumbers, wanted: Sequence[int]) -> Iterator[tuple[int, pa.Table]]:
    if not wanted:
        return
    plan = Plan(numbers.root)  # anew: another worker may have numbered rows of a later part
    units = plan.catalog(["unit"])["unit"].to_numpy()
    for number in wanted:
        indexes = numbers.additions[number].tolist()
        places = {index: place for place, index in enumerate(indexes)}
        holders = set(units[[index for index in indexes if index < len(units)]].tolist())
        # Where prefixes are shared, these are scattered over many units: keep only what is ours.
        read = (c for unit in holders for c in plan.read_unit(unit))
        ours = sorted((c for c in read if c.index in places), key=lambda c: places[c.index])
        if len(ours) != len(indexes):
            raise DamagedError(f"{numbers.root / ADDITIONS} does not fit the plan: restore it")
        yield number, speculators_dataset.to_table(ours)


def _move_files(numbers: RowNumbers) -> None:
    rows = {index: numbers.row(index) for index in _incoming(numbers.root)}
    moves = {index: row for index, row in rows.items() if row is not None}
    if not moves:
        return
    with storage_errors(numbers.root / PUBLISHED):
        make_folder(numbers.root / PUBLISHED)
        for index, row in moves.items():
            with contextlib.suppress(FileNotFoundError):  # another worker has moved it
                (numbers.root / incoming_name(index)).replace(numbers.published_path(row))
        sync(numbers.root / PUBLISHED)
        sync(numbers.root / INCOMING)
