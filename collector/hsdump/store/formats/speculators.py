"""speculators' format: a safetensors file for each row of an Arrow dataset.

speculators names a file after its row and needs consecutive rows, so a writer cannot know the
name. It puts the file in incoming/. Then `publish` gives it a row, writes that Arrow row, moves the
file, and last lists the Arrow file. Any worker can repeat any of these steps. If a row is
removed from its input, all rows are taken back and numbered anew.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hsdump.common.commit import (
    commit_bytes,
    commit_if_changed,
)
from hsdump.common.errors import RESTORE, DamagedError, UsageError
from hsdump.common.globs import matching_in
from hsdump.common.lazy import pyarrow as pa
from hsdump.common.lazy import torch
from hsdump.common.outages import exists, list_folder
from hsdump.store.codecs.base import Codec
from hsdump.store.containers.checksums import check_safetensors
from hsdump.store.containers.safetensors import TensorFile
from hsdump.store.formats import arrow_dataset
from hsdump.store.formats.base import ForeignFolder, Place, PlanTables
from hsdump.store.formats.contents import Contents, EncodedStates, check_facts, safetensors_contents
from hsdump.store.formats.per_conversation import (
    STILL_LOADED,
    FilePerConversation,
    move_files,
    numbered_files,
)
from hsdump.store.formats.speculators_rows import (
    ADDITIONS,
    ARROW_FILE,
    INCOMING,
    INCOMING_SUFFIX,
    PUBLISHED,
    ROW_FILE,
    RowNumbers,
    incoming_name,
    unpublish_if,
)
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.findings import Findings
from hsdump.store.states.layout import PRE, Layout, Plane, StateSpec
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import Stored, check_tokens

PIECE_TOKENS = 2**24  # an Arrow file, built in memory, takes 5 bytes a token
HOLDOUT = 0.1  # the share of its rows on which speculators validates by default
_ADDITION = re.compile(r"(\d{7})\.json")
_COLUMNS = "input_ids", "loss_mask", "seq_len"
OpenPlan = Callable[[], PlanTables]


class Speculators(FilePerConversation):
    name = "speculators"
    suffix = INCOMING_SUFFIX
    folders = FilePerConversation.commit_folder, INCOMING, PUBLISHED, ADDITIONS
    holds_masks = False
    guess_rank = 0

    def __init__(self, root: Path, spec: StateSpec) -> None:
        super().__init__(root, spec)
        self.rows = RowNumbers(root)

    @classmethod
    def planes(cls, spec: StateSpec, norm_is_derivable: bool) -> Sequence[Plane]:
        return [Plane("hidden_states", (*spec.layer_slots, PRE), "stacked")]

    @classmethod
    def takes(cls, codec: Codec) -> bool:
        return codec.is_plain or codec.name == "fp8"

    @classmethod
    def contents(cls, layout: Layout, conversation: Conversation) -> Contents:
        ids = conversation.input_ids.astype(np.int64)
        return safetensors_contents(layout, len(ids), {"token_ids": ids}, cls.newest_version)

    def file_name(self, place: Place) -> str:
        return incoming_name(place.conversation_index)

    def path(self, place: Place) -> Path:
        return self.rows.path(place.conversation_index)

    def possible_paths(self, place: Place) -> list[Path]:
        paths = self.root / self.file_name(place), self.path(place)
        return list(dict.fromkeys(paths))

    def lost(self, listed: Mapping[int, np.ndarray], plan: PlanTables) -> list[int]:
        # incoming/ is listed first, so that a file that moves meanwhile is not missed.
        incoming, published = (
            set(_incoming(self.root)),
            numbered_files(self.root / PUBLISHED, ROW_FILE),
        )
        self.rows.refresh()
        moved = (i for indexes in listed.values() for i in indexes.tolist() if i not in incoming)
        return [index for index in moved if self.rows.row(index) not in published]

    def publish(self, open_plan: OpenPlan) -> None:
        # These numbers are a copy, which no other thread refreshes before `propose`.
        numbers = unpublish_if(self.root, partial(self._is_misnumbered, open_plan))
        self.rows = RowNumbers(self.root)
        super().publish(open_plan)
        self._number_committed(open_plan, numbers)
        listed = 0
        # Another worker may add rows meanwhile, and our state.json may then replace its newer one.
        while listed < len(numbers.additions):
            listed = len(numbers.additions)
            _write_arrow_files(open_plan, numbers)
            _move_files(numbers)
            for name, data in arrow_dataset.state_files(numbers.additions, _COLUMNS).items():
                commit_if_changed(self.root, self.root / name, data)
            numbers.refresh()

    def read_file(self, path: Path, norm: FinalNorm | None) -> Stored:
        return _read_file(path, norm)

    @classmethod
    def has_files_in(cls, root: Path) -> bool:
        return (root / PUBLISHED).is_dir()

    @classmethod
    def open_foreign(cls, root: Path, hidden_size: int | None) -> ForeignFolder:
        return _SpeculatorsFolder(root)

    @classmethod
    def check_bytes(cls, path: Path, *, foreign: bool = False) -> None:
        check_safetensors(path, foreign=foreign)

    def check_records(self) -> None:
        self.rows.refresh()

    def check_file(self, path: Path) -> int:
        size = super().check_file(path)
        check_facts(TensorFile(path), self.layout(self.spec).slots)
        return size

    def check_tables(
        self, path: Path, conversations: Sequence[Conversation], norm: FinalNorm | None
    ) -> None:
        file, slots = TensorFile(path), self.layout(self.spec).slots
        check_tokens(path, file.read_checked("token_ids"), None, conversations[0])
        check_facts(file, slots)
        EncodedStates(file, "hidden_states").check_spec(self.spec, len(slots) - 1, has_final=True)

    def check_folder(self, open_plan: OpenPlan, findings: Findings) -> None:
        # The row numbers are read last, since a running job writes them first.
        root, waiting = self.root, _incoming(self.root)
        state = arrow_dataset.read_state(root)
        rows, pieces = numbered_files(root / PUBLISHED, ROW_FILE), numbered_files(root, ARROW_FILE)
        additions = numbered_files(root / ADDITIONS, _ADDITION)
        numbers = RowNumbers(root)
        numbers.refresh()
        count = len(numbers.additions)
        for found, limit in (additions, count), (pieces, count), (rows, numbers.num_rows):
            for path in (found[number] for number in sorted(found) if number >= limit):
                findings.add_damaged(path, f"{path} is beyond what {root / ADDITIONS} lists")
        listed = sorted(pieces.keys() & range(count))
        for number, table in _arrow_tables(open_plan, numbers, listed):
            if not arrow_dataset.holds(pieces[number], table):
                findings.add_damaged(pieces[number], f"{pieces[number]} differs from the plan")
        for name in arrow_dataset.unexpected_state(state, numbers.additions, _COLUMNS):
            findings.add_damaged(root / name, f"{root / name} is not what hsdump wrote")
        wanted = [*arrow_dataset.STATE_FILES, *map(arrow_dataset.piece_name, range(count))]
        missing = [name for name in wanted if count and not exists(root / name)]
        findings.unfinished += [f"{root / name} is missing" for name in missing]
        if count and not missing and arrow_dataset.count_pieces(state) < count:
            findings.unfinished.append(f"{root / arrow_dataset.STATE_FILE} lacks the last rows")
        plan = open_plan()
        for row in _removed(plan, numbers.indexes).tolist():
            findings.unfinished.append(f"{numbers.published_path(row)} {STILL_LOADED}")
        for index in waiting:
            if index >= len(plan.removed):
                findings.add_foreign(root / incoming_name(index), "is not in the plan")
        if waiting:
            findings.unfinished.append(
                f"{len(waiting)} files in {root / INCOMING} are not in speculators' dataset yet"
            )

    def _is_misnumbered(self, open_plan: OpenPlan, indexes: np.ndarray) -> bool:
        """Whether a row was removed from its input, or new rows would follow held-out ones."""
        plan = open_plan()
        if len(_removed(plan, indexes)):
            return True
        waiting = np.setdiff1d(_incoming(self.root), indexes)
        if not len(waiting):
            return False
        is_held = plan.holdout_ranks(HOLDOUT) < 0
        planned = indexes[indexes < len(is_held)]
        waiting = self._committed(plan, waiting) if is_held[planned].any() else planned[:0]
        if not len(waiting):
            return False
        in_order = np.concatenate([is_held[planned], np.sort(is_held[waiting])])
        return bool((in_order[:-1] > in_order[1:]).any())

    def _number_committed(self, open_plan: OpenPlan, numbers: RowNumbers) -> None:
        """Assign rows to the committed files in incoming/ that have none yet.

        speculators validates on the last rows, so held-out ones wait until all units are there.
        The groups that came closest to being held out go just before them. So the split is also
        fair with a somewhat lower --train-data-ratio, and while the dump is unfinished.
        """
        if all(numbers.row(index) is not None for index in _incoming(self.root)):
            return
        plan = open_plan()
        units, lengths = (c.to_numpy() for c in plan.catalog(["unit", "num_tokens"]).columns)
        is_whole = self.commits().keys() >= set(units[~plan.removed].tolist())
        ranks, incoming = plan.holdout_ranks(HOLDOUT), np.array(_incoming(self.root), np.int64)
        incoming = incoming[incoming < len(ranks)]
        ready = self._committed(plan, incoming if is_whole else incoming[ranks[incoming] >= 0])
        waiting = ready[np.argsort(-np.minimum(ranks[ready], 2 * HOLDOUT), kind="stable")].tolist()
        while waiting := [index for index in waiting if numbers.row(index) is None]:
            piece = waiting[: np.searchsorted(lengths[waiting].cumsum(), PIECE_TOKENS) + 1]
            numbers.propose(piece, int((ranks[piece] < 0).sum()))

    def _committed(self, plan: PlanTables, waiting: np.ndarray) -> np.ndarray:
        """Keep those of these conversations that their unit's commits list."""
        units, commits = plan.catalog(["unit"])["unit"].to_numpy(), self.commits()
        committed: set[int] = set()
        waiting = waiting[waiting < len(units)]
        for unit in np.unique(units[waiting]).tolist():
            committed |= self.indexes_in(self.up_to_gap(unit, commits.get(unit, [])))
        return np.asarray(waiting[np.isin(waiting, list(committed)) & ~plan.removed[waiting]])


class _SpeculatorsFolder(ForeignFolder):
    format = Speculators
    has_index = True

    def __init__(self, root: Path) -> None:
        state = arrow_dataset.STATE_FILE
        if not exists(root / state):
            raise UsageError(f"{root} is not a speculators folder: it has no {state}")
        self.root, self._rows = root, arrow_dataset.load_dataset(root, ["input_ids", "loss_mask"])
        self.names = [f"{PUBLISHED}/hs_{row}.safetensors" for row in range(len(self._rows))]

    def read(self, position: int) -> Stored:
        stored, row = _read_file(self.root / self.names[position], None), self._rows[position]
        if not torch.equal(torch.tensor(row["input_ids"]), stored.input_ids.long()):
            raise DamagedError(f"{stored.path} has other token ids than Arrow row {position}")
        name = str(row.get("conversation_id", position))
        return dataclasses.replace(stored, id=name, loss_mask=torch.tensor(row["loss_mask"]))

    def listing_faults(self) -> list[str]:
        names, files = set(self.names), matching_in(self.root / PUBLISHED, "*.safetensors")
        return [f"{p} has no Arrow row" for p in files if f"{PUBLISHED}/{p.name}" not in names]


def _read_file(path: Path, norm: FinalNorm | None) -> Stored:
    file = TensorFile(path)
    encoded = EncodedStates(file, "hidden_states")
    states, ids = encoded.read(), file.read("token_ids")
    return Stored(path, None, ids, None, encoded.dtype, states[:, :-1], states[:, -1], None, norm)


def _incoming(root: Path) -> list[int]:
    names = (name for name in list_folder(root / INCOMING) if name.endswith(INCOMING_SUFFIX))
    stems = (name.removesuffix(INCOMING_SUFFIX) for name in names)
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _removed(plan: PlanTables, indexes: np.ndarray) -> np.ndarray:
    """Find the rows whose conversations were removed from their input."""
    return np.flatnonzero(np.isin(indexes, np.flatnonzero(plan.removed)))


def _write_arrow_files(open_plan: OpenPlan, numbers: RowNumbers) -> None:
    paths = [numbers.root / arrow_dataset.piece_name(n) for n in range(len(numbers.additions))]
    present = set(list_folder(numbers.root))
    missing = [number for number, path in enumerate(paths) if path.name not in present]
    for number, table in _arrow_tables(open_plan, numbers, missing):
        commit_bytes(numbers.root, paths[number], arrow_dataset.to_bytes(table))


def _arrow_tables(
    open_plan: OpenPlan, numbers: RowNumbers, wanted: Sequence[int]
) -> Iterator[tuple[int, pa.Table]]:
    if not wanted:
        return
    plan = open_plan()  # read again: another worker may have numbered rows of a later part
    units = plan.catalog(["unit"])["unit"].to_numpy()
    for number in wanted:
        indexes = numbers.additions[number].tolist()
        places = {index: place for place, index in enumerate(indexes)}
        holders = set(units[[index for index in indexes if index < len(units)]].tolist())
        # With shared prefixes the rows are scattered over many units, so keep only those needed.
        read = (c for unit in holders for c in plan.read_unit(unit))
        ours = sorted((c for c in read if c.index in places), key=lambda c: places[c.index])
        if len(ours) != len(indexes):
            raise DamagedError(f"{numbers.root / ADDITIONS} does not fit the plan: {RESTORE}")
        yield number, _to_table(ours)


def _move_files(numbers: RowNumbers) -> None:
    rows = {index: numbers.row(index) for index in _incoming(numbers.root)}
    move_files(
        (numbers.root / incoming_name(index), numbers.published_path(row))
        for index, row in rows.items()
        if row is not None
    )


def _to_table(conversations: Sequence[Conversation]) -> pa.Table:
    """Build the Arrow rows. Narrow integers suffice, since `datasets` widens them for torch."""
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
