"""Checking one committed unit against the plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from hsdump.core.errors import DamagedError
from hsdump.dump.folder import Dump
from hsdump.files.checksums import check_file, check_tensors
from hsdump.files.safetensors_reader import TensorFile
from hsdump.formats.shards import Shard
from hsdump.reading.states import StateReader, check_tokens
from hsdump.states.conversation import Conversation
from hsdump.states.layout import PRE, slot_label
from hsdump.states.norm import FinalNorm
from hsdump.states.stored import MismatchError
from hsdump.states.values import Flaw, check_values, find_flaw
from hsdump.verification.findings import Findings

Planned = Mapping[int, Conversation]


class UnitChecker:
    def __init__(self, dump: Dump) -> None:
        self._dump, self._reader = dump, StateReader(dump)
        self._norm = self._reader.norm()

    def check(
        self, unit: int, passes: Sequence[Path], conversations: Sequence[Conversation]
    ) -> Findings:
        dump, findings = self._dump, Findings()
        planned = {conversation.index: conversation for conversation in conversations}
        shards = dump.settings.format == "shards"
        present: set[int] = set()
        for number in range(len(passes)):
            path = dump.commit_path(unit, number)
            with findings.checking(path):
                if shards:
                    present |= self._check_shard(path, planned, findings)
                else:
                    present |= _all_planned(path, dump.indexes_in([path]), planned)
        if not findings.faults:
            self._check_nothing_is_lost(unit, passes, planned.keys() - present, findings)
        if not shards:
            # A run trusts the files that it finds, so those of a damaged marker are checked too.
            unknown = bool(findings.faults)
            for conversation in conversations:
                path = dump.conversation_path(unit, conversation.index, conversation.id)
                if conversation.index in present or (unknown and path.exists()):
                    self._check_conversation(unit, conversation, findings)
        findings.num_conversations = len(present)
        return findings

    def _check_nothing_is_lost(
        self, unit: int, passes: Sequence[Path], absent: set[int], findings: Findings
    ) -> None:
        failures = self._dump.root / "failures"
        lost = [index for index in absent if not (failures / f"{unit}-{index}.json").exists()]
        if lost and len(self._dump.passes(unit)) <= len(passes):  # else a run has just added them
            fault = f"{passes[0]} lacks {len(lost)} of its unit's conversations"
            findings.blame(passes[0], f"{fault}, and they are not recorded as failed")

    def _check_conversation(self, unit: int, planned: Conversation, findings: Findings) -> None:
        place = unit, planned.index, planned.id
        path = self._dump.conversation_path(*place)
        with findings.checking(path):
            try:
                findings.num_bytes += self._check_bytes(path)
            except FileNotFoundError:  # a speculators file moves once, when it is published
                findings.num_bytes += self._check_bytes(self._dump.conversation_path(*place))
            check_values(self._reader.read_planned(unit, planned), self._dump.settings.layers)

    def _check_bytes(self, path: Path) -> int:
        check_file(path)
        if self._dump.settings.format == "speculators":
            self._check_facts(TensorFile(path), [*map(str, self._dump.settings.layers), PRE])
        return path.stat().st_size

    def _check_shard(self, path: Path, planned: Planned, findings: Findings) -> set[int]:
        shard = Shard(path)
        findings.num_bytes += path.stat().st_size
        _check_states(shard, findings)
        indexes = _all_planned(path, set(shard.places), planned)
        num_rows = shard.file.entry("states").shape[0]
        for index in indexes:
            name, input_ids, loss_mask = shard.tokens(index)
            if name != planned[index].id:
                raise DamagedError(f"{path} holds {name!r}, not {planned[index].id!r}")
            check_tokens(path, input_ids, loss_mask, planned[index])
            rows, counts = np.array(shard.ranges(index)).T
            inside = rows.min() >= 0 and counts.min() > 0 and (rows + counts).max() <= num_rows
            if not inside or counts.sum() != len(input_ids):
                raise DamagedError(f"{path} does not have one row for each token of {name!r}")
        self._reader.check_slots(path, shard.slots)
        self._reader.check_layout(shard.read(min(indexes, key=lambda index: len(planned[index]))))
        self._check_facts(shard.file, shard.slots)
        if shard.norm and self._norm and not _identical(shard.norm, self._norm):
            raise MismatchError(f"{path} has another final norm than engine.json")
        return indexes

    def _check_facts(self, file: TensorFile, slots: Sequence[str]) -> None:
        wanted = {"format_version": self._dump.settings.format_version, "slots": list(slots)}
        for name, value in wanted.items():
            if (found := file.facts.get(name)) != value:
                raise MismatchError(f"{file.path} has {name} {found}, but dump.json says {value}")


def _check_states(shard: Shard, findings: Findings) -> None:
    """Checksums and values, in one reading."""
    labels = [slot_label(slot) for slot in shard.slots]
    flaws: list[Flaw] = []

    def inspect(name: str, first_row: int, block: torch.Tensor) -> None:
        if name in ("states", "states_scales") and not flaws and (f := find_flaw([block], labels)):
            flaws.append(Flaw(first_row + f.row, f.label))
            findings.blame(shard.path, f"{shard.path} {f.describe(_place(shard, flaws[0].row))}")

    check_tensors(shard.file, inspect)


def _place(shard: Shard, row: int) -> str:
    for index in shard.places:
        token = 0
        for first, count in shard.ranges(index):
            if first <= row < first + count:
                return f"token {token + row - first} of {shard.tokens(index)[0]!r}"
            token += count
    return f"row {row}"


def _all_planned(path: Path, indexes: set[int], planned: Planned) -> set[int]:
    if not indexes or not indexes <= planned.keys():
        raise DamagedError(f"{path} lists other conversations than its unit has in the plan")
    return indexes


def _identical(a: FinalNorm, b: FinalNorm) -> bool:
    return a.model_dump() == b.model_dump()
