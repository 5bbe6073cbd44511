"""hsdump's own format: a safetensors file for each unit, in which conversations share rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hsdump.common.errors import DamagedError
from hsdump.common.lazy import torch
from hsdump.store.containers import segments
from hsdump.store.containers.checksums import check_safetensors, check_tensors
from hsdump.store.formats.base import Format, Place, Planned, check_planned
from hsdump.store.formats.contents import (
    Contents,
    Output,
    check_facts,
    safetensors_contents,
)
from hsdump.store.formats.shard_file import Shard, open_shard
from hsdump.store.states.conversation import Conversation, Ranges, assign_rows
from hsdump.store.states.encoded import Encoded
from hsdump.store.states.findings import Findings
from hsdump.store.states.layout import POST, PRE, Layout, Plane, StateSpec, slot_label
from hsdump.store.states.norm import FinalNorm
from hsdump.store.states.stored import MismatchError, check_tokens
from hsdump.store.states.values import find_flaw, is_float


class Shards(Format):
    name = "shards"
    suffix = commit_suffix = ".safetensors"
    commit_folder = "shards"
    folders = (commit_folder,)
    file_per_unit = True
    token_bytes = 5
    newest_version = 2
    needs_final_state = False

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
    ) -> list[Output]:
        ranges, num_rows = assign_rows(conversations, share_prefixes)
        contents = functools.partial(_contents, layout, conversations, norm, ranges, num_rows)
        return [Output(ranges, num_rows, contents)]

    def unwritten(
        self, unit: int, number: int, conversations: Sequence[Conversation]
    ) -> tuple[list[str], list[Conversation]]:
        return [str(self.commit_path(unit, number).relative_to(self.root))], list(conversations)

    def committed_indexes(self, commit: Path) -> list[int]:
        try:
            with safe_open(commit, "np") as shard:  # not `Shard`, which would import torch
                return shard.get_tensor("conversation_index").tolist()
        except SafetensorError:
            raise self.damaged(commit) from None

    def committed_bytes(self, commit: Path) -> int:
        return commit.stat().st_size

    def load(self, place: Place, norm: FinalNorm | None) -> Encoded:
        for number in itertools.count():
            path = self.commit_path(place.unit, number)
            if number and not path.exists():
                break
            if place.conversation_index in (shard := open_shard(path)).positions:
                self._check_slots(shard)
                return shard.read(place.conversation_index)
        raise DamagedError(f"{self.commit_path(place.unit)} lacks {place.id!r}")

    @classmethod
    def check_bytes(cls, path: Path, *, foreign: bool = False) -> None:
        check_safetensors(path, foreign=foreign)

    def files_of(self, unit: int, conversations: Sequence[Conversation]) -> list[Path]:
        return self.passes(unit) if conversations else []

    def check_commit(
        self, commit: Path, planned: Planned, norm: FinalNorm | None, findings: Findings
    ) -> set[int]:
        shard = Shard(commit)
        findings.num_bytes += commit.stat().st_size
        _check_states(shard, findings)
        indexes = check_planned(commit, set(shard.positions), planned)
        self.check_tables(commit, [planned[index] for index in indexes], norm)
        shard.check_segment_tables()
        shard.read(min(indexes, key=lambda index: len(planned[index]))).decoded()
        return indexes

    def found_files(
        self, unit: int, commits: Sequence[Path], planned: Planned, findings: Findings
    ) -> Iterator[tuple[Path, list[Conversation]]]:
        for commit in commits:
            conversations = []
            with findings.checking(commit):
                check_planned(commit, set(indexes := self.committed_indexes(commit)), planned)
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
        if PRE in slots and POST not in slots and not shard.norm:
            raise DamagedError(f"{shard.path} lacks the final norm")
        shard.states.check_spec(self.spec, len(layers), has_final=slots != layers)


def _contents(
    layout: Layout,
    conversations: Sequence[Conversation],
    norm: FinalNorm | None,
    ranges: Sequence[Ranges],
    num_rows: int,
) -> Contents:
    ids = [conversation.id.encode() for conversation in conversations]
    tables = {
        "conversation_index": np.array([c.index for c in conversations], np.int64),
        "id_offsets": _offsets(ids),
        "token_offsets": _offsets(conversations),
        "range_offsets": _offsets(ranges),
        "ranges": np.array([span for spans in ranges for span in spans], np.int64),
        "input_ids": np.concatenate([c.input_ids for c in conversations], dtype=np.int32),
    }
    if layout.version > 1:
        offsets = segments.offsets_of(span for spans in ranges for span in spans)
        tables[segments.OFFSETS] = offsets
        for tensor in layout.tensors:  # the writer fills these in
            tables[segments.table_name(tensor.name)] = np.zeros(len(offsets) - 1, np.int64)
    facts = {}
    if norm:
        facts["norm"] = {"kind": norm.kind, "eps": norm.eps}
        tables["norm_weight"] = norm.weight
        if norm.bias is not None:
            tables["norm_bias"] = norm.bias
    tables["loss_mask"] = np.concatenate([c.loss_mask for c in conversations]).astype(np.uint8)
    tables["id_bytes"] = np.frombuffer(b"".join(ids), np.uint8)
    return safetensors_contents(layout, num_rows, tables, **facts)


def _offsets(items: Sequence[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, items)], dtype=np.int64)


def _check_states(shard: Shard, findings: Findings) -> None:
    """Checksums and values, in one reading."""
    labels = [slot_label(slot) for slot in shard.slots]
    has_flaw = False

    def inspect(name: str, first_row: int, block: torch.Tensor) -> None:
        nonlocal has_flaw
        is_wanted = name in shard.states.names and is_float(block) and not has_flaw
        if is_wanted and (flaw := find_flaw([block], labels)):
            has_flaw, place = True, shard.describe_row(first_row + flaw.row)
            findings.blame(shard.path, f"{shard.path} {flaw.describe(place)}")

    check_tensors(shard.file, inspect)


def _check_conversation(shard: Shard, planned: Conversation) -> None:
    name, input_ids, loss_mask = shard.tokens(planned.index)
    if name != planned.id:
        raise DamagedError(f"{shard.path} holds {name!r}, not {planned.id!r}")
    check_tokens(shard.path, input_ids, loss_mask, planned)
    rows, counts = np.array(shard.ranges(planned.index)).T
    inside = rows.min() >= 0 and counts.min() > 0 and (rows + counts).max() <= shard.states.num_rows
    if not inside or counts.sum() != len(input_ids):
        raise DamagedError(f"{shard.path} does not have one row for each token of {name!r}")
