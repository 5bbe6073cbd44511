"""What only a loaded model can tell, such as its final norm and its proofs.

The first engine writes engine.json, and later ones must agree with it. engines/ has a record of
each kind of engine that has worked on the dump, since the first may have recorded less.
"""

import contextlib
import json
import re
from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import BaseModel

from hsdump.common.commit import commit_bytes, list_folder
from hsdump.common.errors import UsageError
from hsdump.store.dump.names import ENGINES
from hsdump.store.dump.record import DumpRecord
from hsdump.store.states.norm import FinalNorm


class Proofs(BaseModel):
    """What an engine showed at its start. All is None if that was skipped."""

    head: float | None = None  # the largest error of a log-probability; None without a final state
    head_tolerance: float | None = None
    step: float | None = None  # the largest median change of a slot, as a share of its length
    step_tolerance: float | None = None

    @property
    def skipped(self) -> bool:
        return self.step is None

    def __str__(self) -> str:
        if self.skipped:
            return "skipped"
        step = f"step {self.step:.2g} of {self.step_tolerance:.2g} allowed"
        return (
            step
            if self.head is None
            else f"head {self.head:.2g} of {self.head_tolerance:.2g}, {step}"
        )


class EngineRecord(DumpRecord):
    file_name = "engine.json"
    if_damaged = "restore it from a copy, or move it away and run the same command again"

    engine: str  # its name and version, for people
    revision: str | None = None  # dump.json lacks it when the plan was made without the weights
    overrides: dict[str, str] = {}  # vLLM's flags that change the states
    norm: FinalNorm | None = None  # None without a final state, or when no formula fits
    # More that changes the states. Only what two engines both know is compared, so that dumps of
    # version 0.1 resume, and so that Transformers can go on where vLLM began.
    conditions: dict[str, str] = {}
    proofs: Proofs | None = None

    def hash_for_stamps(self, settings: Any) -> str:
        """A hash of these settings, and of what this engine adds to them."""
        own = self.model_dump(mode="json", include={"revision", "overrides", "norm"})
        return xxhash.xxh3_64_hexdigest(json.dumps([settings, own], sort_keys=True).encode())

    def conflict(self, wanted: Self, root: Path) -> str | None:
        differences = [
            f"  {name}: {self.overrides.get(name, 'not set')} in the dump, "
            f"{wanted.overrides.get(name, 'not set')} now"
            for name in sorted(self.overrides.keys() | wanted.overrides.keys())
            if self.overrides.get(name) != wanted.overrides.get(name)
        ]
        differences += [
            f"  {name}: {value} in the dump, {wanted.conditions[name]} now"
            for name, value in self.conditions.items()
            if wanted.conditions.get(name, value) != value
        ]
        if self.revision and wanted.revision and self.revision != wanted.revision:
            differences.append(
                f"  the model's weights: {self.revision} in the dump, {wanted.revision} now"
            )
        if self.norm and not (wanted.norm and self.norm.same_as(wanted.norm)):
            differences.append("  the weights of the model's final norm differ")
        if not differences:
            return None
        lead = (
            f"{root} was made by an engine with other settings. Use those, or another --output-dir:"
        )
        return "\n".join([lead, *differences])


_NAME = re.compile(r"[0-9a-f]{16}\.json")


def admit_engine(root: Path, record: EngineRecord) -> EngineRecord:
    """Check an engine against all before it, note it, and return the dump's own record."""
    first = record.claim(root)
    for earlier in logged_engines(root).values():
        if message := earlier.conflict(record, root):
            raise UsageError(message)
    log_engine(root, record)
    return first


def log_engine(root: Path, record: EngineRecord) -> None:
    kind = record.engine, sorted(record.conditions.items()), record.proofs and record.proofs.skipped
    path = root / ENGINES / f"{xxhash.xxh3_64_hexdigest(repr(kind).encode())}.json"
    if not path.exists():
        own = record.model_dump(include={"engine", "overrides", "conditions", "proofs"})
        commit_bytes(root, path, EngineRecord(**own).as_bytes())


def logged_engines(root: Path) -> dict[Path, EngineRecord]:
    found = {}
    for path in (root / ENGINES / n for n in list_folder(root / ENGINES) if _NAME.fullmatch(n)):
        with contextlib.suppress(ValueError, OSError):
            found[path] = EngineRecord.parse(path.read_bytes(), root)
    return found
