"""hsdump's own format: a safetensors file for each unit, in which conversations share rows."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hsdump.common.dtypes import ELEMENTS
from hsdump.common.errors import DamagedError
from hsdump.common.lazy import torch
from hsdump.store.containers import segments
from hsdump.store.containers.checksums import check_safetensors, check_tensors
from hsdump.store.containers.safetensors import TensorFile, held_open
from hsdump.store.formats.base import Format, Place, Planned, check_planned
from hsdump.store.formats.contents import (
    Contents,
    EncodedStates,
    Output,
    check_facts,
    safetensors_contents,
)
from hsdump.store.states.conversation import Conversation, Ranges
from hsdump.store.states.findings import Findings, find_flaw, is_float
from hsdump.store.states.layout import POST, PRE, Layout, Plane, StateSpec, slot_label
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.rows import ShardRows, shard_rows
from hsdump.store.states.stored import Encoded, MismatchError, check_tokens, find_rows
from hsdump.store.states.windows import kept_positions, positions_of, runs_of

CACHED_SHARDS = 256  # only their tables are cached, a few kB each; no file stays open
WINDOW_VERSION = 3  # only with a window, so that older readers can still read the other shards


class Shard:
    """One file's tables, read and checked. Its states are read on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = file = TensorFile(path)
        try:
            self.slots: tuple[str, ...] = tuple(file.facts["slots"])
            self.norm = self._read_norm()
            self.window = operator.index(file.facts["window"]) if "window" in file.facts else None
            indexes = self._table("conversation_index").tolist()
            self.positions: dict[int, int] = {index: at for at, index in enumerate(indexes)}
            self._id_bytes = self._table("id_bytes", "uint8").numpy().tobytes()
            self._ranges = [(row, count) for row, count in self._table("ranges").tolist()]
            self._spans = {
                name: list(itertools.pairwise(self._table(f"{name}_offsets").tolist()))
                for name in ("id", "token", "range")
            }
        except (KeyError, TypeError, ValueError):
            raise DamagedError(f"{path} has a damaged header") from None
        self.states = EncodedStates(file, "states")
        if not self.states.has_slots(self.slots):
            shape = list(file.entry("states").shape)
            raise DamagedError(f"{path} has states {shape} for {len(self.slots)} slots")
        if any(len(spans) != len(self.positions) for spans in self._spans.values()):
            raise DamagedError(f"{path} has tables of unequal length")
        for name in file.facts.get("crc32", {}):  # else a lost norm_bias would go unnoticed
            file.entry(name)
        self._crcs: dict[str, np.ndarray] = {}  # of each part's segments
        if file.facts.get("format_version") != 1:  # version 1 has no segment checksums
            self._read_segments()

    def tokens(self, index: int) -> tuple[str, torch.Tensor, torch.Tensor]:
        """Read a conversation's id, token ids and mask."""
        name = self._id_bytes[self._span("id", index)].decode(errors="replace")
        tokens = self._span("token", index)
        rows = [(tokens.start, tokens.stop - tokens.start)]
        return name, self.file.rows("input_ids", rows), self.file.rows("loss_mask", rows)

    def ranges(self, index: int) -> Ranges:
        return self._ranges[self._span("range", index)]

    def read(self, index: int, position_ids: np.ndarray | None = None) -> Encoded:
        """Read all the states that the shard has of a conversation, or those of some tokens."""
        name, input_ids, loss_mask = self.tokens(index)
        ranges, states = self.ranges(index), self.states
        held = kept_positions(loss_mask.numpy(), self.window)
        self.check_ranges(index, len(held))
        if position_ids is None:
            parts = self._read_runs(ranges)
            position_ids = held if self.window else None
        else:
            parts = self._read_rows(positions_of(ranges)[find_rows(self.path, held, position_ids)])
        encoding = states.dtype, parts, states.hidden_size, self.slots
        return Encoded(self.path, name, input_ids, loss_mask, *encoding, self.norm, position_ids)

    def check_ranges(self, index: int, num_rows: int) -> None:
        ranges, limit = self.ranges(index), self.states.num_rows
        inside = all(0 <= row < row + count <= limit for row, count in ranges)
        if not inside or sum(count for _, count in ranges) != num_rows:
            name = self.tokens(index)[0]
            raise DamagedError(f"{self.path} does not have one row for each token of {name!r}")

    def _read_rows(self, rows: np.ndarray) -> list[torch.Tensor]:
        """Read and check the segments that hold these rows, and return only the rows."""
        if not self._crcs:
            return self._read_runs(runs_of(rows))
        runs = segments.covering(self._segments, rows)
        wanted = runs_of(positions_of(runs).searchsorted(rows))
        return [_take(part, wanted) for part in self._read_runs(runs)]

    def _read_runs(self, ranges: Ranges) -> list[torch.Tensor]:
        """Read whole segments of each part, and check their checksums if the shard has them."""
        parts = [self.file.rows(name, ranges) for name in self.states.names]
        for (name, crcs), part in zip(self._crcs.items(), parts, strict=False):
            rows = part.view(torch.uint8).view(len(part), -1).numpy()
            row = segments.first_bad_row(self._segments, crcs, ranges, rows)
            if row is not None:
                raise DamagedError(f"{self.path} fails the checksum of {name!r} from row {row} on")
        return parts

    def check_segment_tables(self) -> None:
        """Check that the segments' checksums combine into those of the whole tensors."""
        for name, crcs in self._crcs.items():
            entry = self.file.entry(name)
            sizes = np.diff(self._segments) * ((entry.stop - entry.start) // self.states.num_rows)
            if segments.join(crcs, sizes) != self.file.facts["crc32"][name]:
                raise DamagedError(f"{self.path} has wrong checksums for the rows of {name!r}")

    def describe_row(self, row: int) -> str:
        for index in self.positions:
            at = 0
            for first, count in self.ranges(index):
                if first <= row < first + count:
                    name, _, loss_mask = self.tokens(index)
                    held = kept_positions(loss_mask.numpy(), self.window)
                    self.check_ranges(index, len(held))
                    return f"token {held[at + row - first]} of {name!r}"
                at += count
        return f"row {row}"

    def _span(self, table: str, index: int) -> slice:
        return slice(*self._spans[table][self.positions[index]])

    def _read_segments(self) -> None:
        damaged = DamagedError(f"{self.path} has checksums that do not fit its rows")
        try:
            self._segments = offsets = self._table(segments.OFFSETS).numpy()
            self._crcs = {n: self._table(segments.table_name(n)).numpy() for n in self.states.names}
        except TypeError:
            raise damaged from None
        if offsets.ndim != 1 or any(c.shape != (len(offsets) - 1,) for c in self._crcs.values()):
            raise damaged
        ends = offsets[0], offsets[-1]
        if ends != (0, self.states.num_rows) or len(offsets) < 2 or np.diff(offsets).min() <= 0:
            raise damaged

    def _table(self, name: str, element: str = "int64") -> torch.Tensor:
        if self.file.entry(name).dtype != ELEMENTS[element].dtype:
            raise TypeError(name)
        return self.file.read_checked(name)

    def _read_norm(self) -> FinalNorm | None:
        if "norm" not in self.file.facts:
            return None
        numbers = {"weight": self._table("norm_weight", "fp32").numpy()}
        if "norm_bias" in self.file.entries:
            numbers["bias"] = self._table("norm_bias", "fp32").numpy()
        return FinalNorm.model_validate(self.file.facts["norm"] | numbers)


def _take(part: torch.Tensor, runs: Ranges) -> torch.Tensor:
    """Join these runs of rows. One run is not copied, and no other rows are pickled with it."""
    data = part.view(torch.uint8).numpy()
    pieces = [data[row : row + count] for row, count in runs]
    return torch.from_numpy(np.concatenate(pieces) if pieces[1:] else pieces[0]).view(part.dtype)


@contextlib.contextmanager
def open_shard(path: Path) -> Iterator[Shard]:
    """Open the file once, for its tables and for all that the block reads."""
    with held_open(path) as descriptor:
        status = os.fstat(descriptor)  # a repair and a new run can put another file under the name
        yield _cached_shard(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(CACHED_SHARDS)
def _cached_shard(path: Path, identity: tuple[int, ...]) -> Shard:
    return Shard(path)


class Shards(Format):
    name = "shards"
    suffix = commit_suffix = ".safetensors"
    commit_folder = "shards"
    folders = (commit_folder,)
    file_per_unit = True
    token_bytes = 5
    newest_version = 2
    needs_final_state = False
    holds_windows = True

    @classmethod
    def planes(cls, spec: StateSpec, norm_is_derivable: bool) -> Sequence[Plane]:
        final = (PRE,) if norm_is_derivable else (PRE, POST)
        return [Plane("states", spec.layer_slots + (final if spec.final_state else ()), "stacked")]

    @classmethod
    def outputs(
        cls,
        layout: Layout,
        conversations: Sequence[Conversation],
        norm: FinalNorm | None,
        share_prefixes: bool,
        window: int | None,
    ) -> list[Output]:
        rows = shard_rows(conversations, share_prefixes, window)
        contents = functools.partial(_contents, layout, conversations, norm, rows, window)
        return [Output(rows.written, rows.num_rows, contents)]

    def unwritten(
        self, unit: int, number: int, conversations: Sequence[Conversation]
    ) -> tuple[list[str], list[Conversation]]:
        return [str(self.commit_path(unit, number).relative_to(self.root))], list(conversations)

    def committed_indexes(self, commit: Path) -> list[int]:
        try:
            with held_open(commit):
                return TensorFile(commit).read_integers("conversation_index")
        except DamagedError:
            raise self.damaged(commit) from None

    def committed_bytes(self, commit: Path) -> int:
        return commit.stat().st_size

    def load(
        self, place: Place, norm: FinalNorm | None, position_ids: np.ndarray | None
    ) -> Encoded:
        for path in self._likely_passes(place):
            with open_shard(path) as shard:
                if place.conversation_index in shard.positions:
                    self._check_slots(shard)
                    return shard.read(place.conversation_index, position_ids)
        raise DamagedError(f"{self.commit_path(place.unit)} lacks {place.id!r}")

    def _likely_passes(self, place: Place) -> Iterator[Path]:
        expected = self.commit_path(place.unit, place.pass_number)
        if not place.pass_number or expected.exists():  # a repair may have merged the passes
            yield expected
        yield from self.passes(place.unit)

    @classmethod
    def check_bytes(cls, path: Path, *, foreign: bool = False) -> None:
        check_safetensors(path, foreign=foreign)

    def files_of(self, unit: int, conversations: Sequence[Conversation]) -> list[Path]:
        return self.passes(unit) if conversations else []

    def check_unit(
        self,
        unit: int,
        commits: Sequence[Path],
        planned: Planned,
        norm: FinalNorm | None,
        findings: Findings,
        removed: np.ndarray,
    ) -> set[int]:
        present: set[int] = set()
        for commit in commits:
            with findings.checking(commit), held_open(commit):
                shard = Shard(commit)
                findings.num_bytes += commit.stat().st_size
                _check_states(shard, findings)
                indexes = check_planned(commit, set(shard.positions), planned)
                self.check_tables(commit, [planned[index] for index in indexes], norm)
                shard.check_segment_tables()
                shortest = min(indexes, key=lambda index: len(planned[index]))
                shard.read(shortest).decoded()  # shows that the codec can decode this file
                present |= indexes
        return present

    def found_files(
        self, unit: int, commits: Sequence[Path], planned: Planned, findings: Findings
    ) -> Iterator[tuple[Path, list[Conversation]]]:
        for commit in commits:
            conversations = []
            with findings.checking(commit):
                indexes = self.committed_indexes(commit)
                check_planned(commit, set(indexes), planned)
                conversations = [planned[index] for index in indexes]
            if conversations:
                yield commit, conversations

    def check_tables(
        self, path: Path, conversations: Sequence[Conversation], norm: FinalNorm | None
    ) -> None:
        shard = Shard(path)
        for conversation in conversations:
            _check_conversation(shard, conversation)
        self._check_slots(shard)
        check_facts(shard.file, shard.slots)
        if shard.norm and norm and shard.norm.model_dump() != norm.model_dump():
            raise MismatchError(f"{path} has another final norm than engine.json")

    def _check_slots(self, shard: Shard) -> None:
        layers, slots = self.spec.layer_slots, shard.slots
        if slots not in (layers, (*layers, PRE), (*layers, PRE, POST)):
            raise MismatchError(
                f"{shard.path} has the slots {list(slots)}, not dump.json's {list(layers)}"
            )
        if shard.window != self.spec.window:
            raise MismatchError(
                f"{shard.path} has the window {shard.window}, not dump.json's {self.spec.window}"
            )
        if PRE in slots and POST not in slots and not shard.norm:
            raise DamagedError(f"{shard.path} lacks the final norm")
        shard.states.check_spec(self.spec, len(layers), has_final=slots != layers)


def _contents(
    layout: Layout,
    conversations: Sequence[Conversation],
    norm: FinalNorm | None,
    rows: ShardRows,
    window: int | None,
) -> Contents:
    ranges = rows.kept
    ids = [conversation.id.encode() for conversation in conversations]
    tables = {
        "conversation_index": np.array([c.index for c in conversations], np.int64),
        "id_offsets": _offsets(ids),
        "token_offsets": _offsets(conversations),
        "range_offsets": _offsets(ranges),
        "ranges": np.array([span for spans in ranges for span in spans], np.int64),
        "input_ids": np.concatenate([c.input_ids for c in conversations], dtype=np.int32),
    }
    offsets = segments.offsets_of(span for spans in ranges for span in spans)
    tables[segments.OFFSETS] = offsets
    for tensor in layout.tensors:  # the writer fills these in
        tables[segments.table_name(tensor.name)] = np.zeros(len(offsets) - 1, np.int64)
    facts: dict[str, Any] = {"window": window} if window else {}
    if norm:
        facts["norm"] = {"kind": norm.kind, "eps": norm.eps}
        tables["norm_weight"] = norm.weight
        if norm.bias is not None:
            tables["norm_bias"] = norm.bias
    tables["loss_mask"] = np.concatenate([c.loss_mask for c in conversations]).astype(np.uint8)
    tables["id_bytes"] = np.frombuffer(b"".join(ids), np.uint8)
    version = WINDOW_VERSION if window else Shards.newest_version
    return safetensors_contents(layout, rows.num_rows, tables, version, **facts)


def _offsets(items: Sequence[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, items)], dtype=np.int64)


def _check_states(shard: Shard, findings: Findings) -> None:
    """Check the checksums and the values of a shard, reading it only once."""
    labels = [slot_label(slot) for slot in shard.slots]
    has_flaw = False

    def inspect(name: str, first_row: int, block: torch.Tensor) -> None:
        nonlocal has_flaw
        if has_flaw or name not in shard.states.names or not is_float(block):
            return
        if flaw := find_flaw([block], labels):
            has_flaw = True
            place = shard.describe_row(first_row + flaw.row)
            findings.add_damaged(shard.path, f"{shard.path} {flaw.describe(place)}")

    check_tensors(shard.file, inspect)


def _check_conversation(shard: Shard, planned: Conversation) -> None:
    name, input_ids, loss_mask = shard.tokens(planned.index)
    if name != planned.id:
        raise DamagedError(f"{shard.path} holds {name!r}, not {planned.id!r}")
    check_tokens(shard.path, input_ids, loss_mask, planned)
    shard.check_ranges(planned.index, len(kept_positions(planned.loss_mask, shard.window)))
