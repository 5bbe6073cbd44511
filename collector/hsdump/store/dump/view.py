"""Views, and the rule for which dumps can share one.

A view is a folder whose view.json lists planned conversations of one or more dumps. It holds no
states. Its dumps must come from the same model, tokenizer, layers and engine settings.
"""

import base64
import itertools
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from pydantic import BaseModel
from tqdm import tqdm

from hsdump.common.errors import DamagedError, UsageError
from hsdump.common.weights import same_weights
from hsdump.store.dump import plan_part
from hsdump.store.dump.engine_record import EngineRecord, logged_engines
from hsdump.store.dump.folder import Dump
from hsdump.store.dump.image_setup import ImageSetup
from hsdump.store.dump.names import VIEW
from hsdump.store.dump.ownership import is_view
from hsdump.store.dump.plan import Plan, part_folder
from hsdump.store.dump.record import DumpRecord
from hsdump.store.dump.settings import DumpSettings
from hsdump.store.states.conversation import Conversation

VIEW_VERSION = 1
_HASHED = _WEIGHTS, _ADAPTER = "the model's revision or weights", "the LoRA adapter"
LAYERS = "the layers"  # a key of `Provenance.facts`
_STATE_SETTINGS = {"format", "dtype", "lora", "layers", "final_state"}


def require_alike(dumps: Sequence[Dump]) -> None:
    """Raise UsageError unless the dumps' states can be trained on together.

    Every pair is compared, since one dump may lack a fact on which two others differ.
    """
    if len(dumps) < 2:
        return
    for one, other in itertools.combinations(map(Provenance.of, dumps), 2):
        if lines := list(one.differences(other)):
            lead = (
                f"{one.name} and {other.name} cannot share a view. Dump one of them again with the "
                "other's settings, or give them the same layers with `hsdump export`:"
            )
            raise UsageError("\n".join([lead, *lines]))


class Provenance:
    """What is recorded about the model and engine behind some states. None means unknown."""

    def __init__(
        self,
        name: str,
        settings: DumpSettings,
        engine: EngineRecord | None,
        tokenizer: str | None,
        images: ImageSetup | None,
    ) -> None:
        self.name, self.model, self.engine, self.tokenizer = name, settings.model, engine, tokenizer
        self.images = images
        self.revision = settings.revision or (engine.revision if engine else None)
        self.facts = {
            _WEIGHTS: self.revision,
            "the model's depth": settings.num_layers,
            "the model's width": settings.hidden_size,
            "the model's vocabulary": settings.vocab_size,
            _ADAPTER: settings.lora or "none",
            "the tokenizer": tokenizer,
            "images": images and str(images),
            LAYERS: ",".join(map(str, settings.layers)) or "none",
            "the final state": "stored" if settings.final_state else "left out",
        }

    @classmethod
    def of(cls, dump: Dump) -> Self:
        plan = dump.plan()
        return cls(
            str(dump.root), dump.settings, _all_engines(dump), tokenizer_of(plan), plan.images
        )

    def differences(self, other: "Provenance") -> Iterator[str]:
        if self.model != other.model and not same_weights(self.revision, other.revision):
            yield f"  the model: {self.model} in the first, {other.model} in the second"
        for name, value in self.facts.items():
            theirs = other.facts[name]
            is_same = same_weights(str(value), str(theirs)) if name in _HASHED else value == theirs
            if None not in (value, theirs) and not is_same:
                yield f"  {name}: {value} in the first, {theirs} in the second"
        for one, two in (self, other), (other, self):  # a missing norm shows only one way round
            if not (one.engine and two.engine):
                return
            if lines := one.engine.differences(two.engine, f"in {one.name}", f"in {two.name}"):
                yield "  the engines' settings differ:"
                yield from (f"  {line}" for line in lines)
                return


def tokenizer_of(plan: Plan) -> str | None:
    """Return the hash of the plan's tokenizer, or None if it records none."""
    hashes = (part.tokenizer for part in plan.parts if part.num_conversations)
    return next(filter(None, hashes), None)


def _all_engines(dump: Dump) -> EngineRecord | None:
    """Return engine.json, with the conditions that only later engines have recorded."""
    first = EngineRecord.load(dump.root)
    if not first:
        return None
    conditions: dict[str, str] = {}
    for engine in [*logged_engines(dump.root).values(), first]:
        conditions |= engine.conditions
    return first.model_copy(update={"conditions": conditions})


@dataclass(frozen=True, eq=False)
class Member:
    """One dump of a view, and the conversations that the view takes from it."""

    dump: Dump
    indexes: np.ndarray | None = None  # ascending; None is all of the dump, also as it grows
    id_prefix: str = ""  # keeps the ids of a merge apart

    def indexes_in(self, plan: Plan) -> np.ndarray:
        """Return `indexes`, or all of the plan's, without those removed from their input."""
        if self.indexes is None:
            return np.flatnonzero(~plan.removed)
        return np.asarray(self.indexes[~plan.removed[self.indexes]])

    def mask_in(self, plan: Plan) -> np.ndarray:
        """Mark the plan's conversations that the view takes."""
        chosen = np.zeros(plan.num_conversations, bool)
        chosen[self.indexes_in(plan)] = True
        return chosen

    def units_in(self, plan: Plan) -> list[int]:
        """List the units that hold the view's conversations, in ascending order."""
        units = plan.catalog(["unit"])["unit"].to_numpy()
        return list(np.unique(units[self.indexes_in(plan)]).tolist())

    def read_units(self, plan: Plan, task: str) -> Iterator[list[Conversation]]:
        """Yield the view's conversations a unit at a time, under a progress bar for `task`."""
        chosen = self.mask_in(plan)
        for unit in tqdm(self.units_in(plan), task, unit="unit", disable=None, leave=False):
            yield [each for each in plan.read_unit(unit) if chosen[each.index]]


def members_of(root: Path) -> list[Member]:
    """List a view's members in order. A dump is its own only member.

    Raises DamagedError if one of the dumps is missing or was planned anew.
    """
    root = Path(root).absolute()
    record = ViewRecord.load(root) if is_view(root) else None
    if not record:
        return [Member(Dump(root))]
    members = [entry.open(root) for entry in record.members]
    try:  # a dump may have had no engine yet when the view was made
        require_alike([member.dump for member in members])
    except UsageError as error:
        raise DamagedError(f"the dumps of the view {root} have changed: {error}") from None
    return members


def plan_fingerprint(dump: Dump, num_parts: int) -> str:
    """Hash what the indexes of a plan's first parts mean. A dump's growth does not change it."""
    settings = dump.settings
    own = [settings.model_dump(include=_STATE_SETTINGS), settings.revision or settings.model]
    digest = xxhash.xxh3_128(json.dumps(own, sort_keys=True).encode())
    for number in range(num_parts):
        for name in (plan_part.PART, plan_part.CATALOG):
            digest.update((part_folder(dump.root, number) / name).read_bytes())
    return digest.hexdigest()


class _MemberRecord(BaseModel):
    path: str  # from the view's folder, with links resolved at both ends
    num_parts: int
    plan: str
    id_prefix: str
    conversations: str  # base64 of zlib of a bit for each index

    @classmethod
    def of(cls, member: Member, plan: Plan, root: Path) -> Self:
        bits = np.packbits(member.mask_in(plan)).tobytes()
        return cls(
            path=os.path.relpath(member.dump.root.resolve(), root.resolve()),
            num_parts=len(plan.parts),
            plan=plan_fingerprint(member.dump, len(plan.parts)),
            id_prefix=member.id_prefix,
            conversations=base64.b64encode(zlib.compress(bits)).decode(),
        )

    def indexes(self) -> np.ndarray:
        try:
            bits = zlib.decompress(base64.b64decode(self.conversations, validate=True))
        except zlib.error as error:
            raise ValueError(error) from None
        return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))

    def open(self, root: Path) -> Member:
        path = (root.resolve() / self.path).resolve()
        if not DumpSettings.exist_in(path):
            raise DamagedError(
                f"the view {root} needs the dump {path}, which is missing. A view moves with its "
                f"dumps: put it at {self.path} from the view, or a link to it, or select again"
            )
        dump = Dump(path)
        try:
            is_same = plan_fingerprint(dump, self.num_parts) == self.plan
        except FileNotFoundError:
            is_same = False
        if not is_same:
            raise DamagedError(
                f"the dump {path} has changed since the view {root} was made: its plan or its "
                "settings are not the same. Restore the dump, or select again"
            )
        return Member(dump, self.indexes(), self.id_prefix)


class ViewRecord(DumpRecord):
    file_name = VIEW
    if_damaged = "move it away, and run the `hsdump select` that made it"

    format_version: int
    members: list[_MemberRecord]

    @classmethod
    def of(cls, members: Sequence[tuple[Member, Plan]], root: Path) -> Self:
        entries = [_MemberRecord.of(member, plan, root) for member, plan in members]
        return cls(format_version=VIEW_VERSION, members=entries)

    @classmethod
    def parse(cls, data: bytes, root: Path) -> Self:
        document = json.loads(data)
        version = document["format_version"]
        if version > VIEW_VERSION:
            raise UsageError(f"{root} is a view of version {version}: upgrade hsdump to open it")
        record = cls.model_validate(document)
        if not record.members or not all(len(entry.indexes()) for entry in record.members):
            raise ValueError("no conversation")
        return record

    def as_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=2).encode() + b"\n"  # a path need not be UTF-8

    def conflict(self, wanted: Self, root: Path) -> str | None:
        if self._contents() == wanted._contents():
            return None
        return f"{root} is a view of other conversations: remove it, or use another --output-dir"

    def _contents(self) -> list[tuple[str, str, bytes]]:
        """Return what identifies the view, even if its dumps have grown since."""
        return [(each.path, each.id_prefix, each.indexes().tobytes()) for each in self.members]
