"""What only a loaded model can tell, such as its final norm and its start-up proofs.

The first engine writes engine.json, and later ones must agree with it. engines/ has a record of
each kind of engine that has worked on the dump, since the first may have recorded less.
"""

import json
import re
from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import BaseModel

from hsdump.common import long_rope
from hsdump.common.commit import commit_bytes
from hsdump.common.errors import DamagedError, HsdumpError, UsageError
from hsdump.common.outages import list_folder, open_stored, raise_if_outage
from hsdump.common.weights import same_weights, sampled_part
from hsdump.common.wire import Float32Array, Int32Array
from hsdump.store.dump.names import ENGINES
from hsdump.store.dump.record import DumpRecord
from hsdump.store.states.norm import FinalNorm

_LOG_NAME = re.compile(r"[0-9a-f]{16}\.json")


class KnownState(BaseModel):
    """A test prompt's last state, and the engine's log-probabilities for some next tokens.

    `hsdump train` proves a trainer's teacher against it.
    """

    pre: Float32Array  # before the final norm
    post: Float32Array
    token_ids: Int32Array
    logprobs: Float32Array
    dtype: str  # in which the engine computed

    def __eq__(self, other: object) -> bool:  # pydantic cannot compare arrays
        return isinstance(other, KnownState) and self.model_dump() == other.model_dump()


class Proofs(BaseModel):
    """What an engine's start-up proofs measured. All is None if it skipped them."""

    head: float | None = None  # the largest error of a log-probability; None without a final state
    head_tolerance: float | None = None
    step: float | None = None  # the largest median change of a slot, as a share of its length
    step_tolerance: float | None = None
    layer: float | None = None  # the same against its witness; only with pipeline parallelism
    known_state: KnownState | None = None

    @property
    def skipped(self) -> bool:
        return self.step is None

    def __str__(self) -> str:
        if self.skipped:
            return "skipped"
        step = f"step {self.step:.2g} of {self.step_tolerance:.2g} allowed"
        if self.layer is not None:
            step += f", layer {self.layer:.2g}"
        if self.head is None:
            return step
        return f"head {self.head:.2g} of {self.head_tolerance:.2g}, {step}"


class EngineRecord(DumpRecord):
    file_name = "engine.json"
    if_damaged = "restore it from a copy, or move it away and run the same command again"

    engine: str  # its name and version, for people
    revision: str | None = None  # dump.json lacks it when the plan was made without the weights
    overrides: dict[str, str] = {}  # vLLM's flags that change the states
    norm: FinalNorm | None = None  # None without a final state, or when no formula fits
    # Other things that change the states. Only the keys that both engines have are compared, so
    # Transformers can continue a dump that vLLM began.
    conditions: dict[str, str] = {}
    proofs: Proofs | None = None

    def hash_for_stamps(self, settings: Any) -> str:
        """Hash a dump's settings together with what this engine adds to them."""
        own = self.model_dump(mode="json", include={"overrides", "norm"})
        own["revision"] = sampled_part(self.revision)
        return xxhash.xxh3_64_hexdigest(json.dumps([settings, own], sort_keys=True).encode())

    def server_flags(self, max_seq_len: int) -> dict[str, str]:
        """Return vLLM's flags with which a server computes the states that this engine did."""
        return self.overrides | long_rope.server_flags(self.conditions, max_seq_len)

    def conflict(self, wanted: Self, root: Path) -> str | None:
        differences = self.differences(wanted)
        if not differences:
            return None
        lead = (
            f"{root} was made by an engine with other settings. Use those, or another --output-dir:"
        )
        return "\n".join([lead, *differences])

    def differences(self, wanted: Self, here: str = "in the dump", there: str = "now") -> list[str]:
        """Give a line for each reason why `wanted` cannot continue this engine's work."""
        lines = [
            f"  {name}: {self.overrides.get(name, 'not set')} {here}, "
            f"{wanted.overrides.get(name, 'not set')} {there}"
            for name in sorted(self.overrides.keys() | wanted.overrides.keys())
            if self.overrides.get(name) != wanted.overrides.get(name)
        ]
        lines += [
            f"  {name}: {value} {here}, {wanted.conditions[name]} {there}"
            for name, value in self.conditions.items()
            if wanted.conditions.get(name, value) != value
        ]
        if self.revision and wanted.revision and not same_weights(self.revision, wanted.revision):
            lines.append(
                f"  the model's weights: {self.revision} {here}, {wanted.revision} {there}"
            )
        if self.norm and not wanted.norm:
            lines.append(f"  the model's final norm: known {here}, unknown {there}")
        elif self.norm and wanted.norm and not self.norm.same_as(wanted.norm):
            fields = " and ".join(self.norm.differences(wanted.norm))
            lines.append(f"  the model's final norm differs in its {fields}")
        return lines


def admit_engine(root: Path, record: EngineRecord) -> EngineRecord:
    """Check an engine against all earlier ones and log it. Return the dump's engine.json."""
    first = record.claim(root)
    for earlier in logged_engines(root).values():
        if message := earlier.conflict(record, root):
            raise UsageError(message)
    log_engine(root, record)
    return first


def log_engine(root: Path, record: EngineRecord) -> None:
    """Add a record to engines/, unless one of the same kind is there."""
    skipped = record.proofs and record.proofs.skipped
    kind = record.engine, record.revision, sorted(record.conditions.items()), skipped
    path = root / ENGINES / f"{xxhash.xxh3_64_hexdigest(repr(kind).encode())}.json"
    if not path.exists():
        own = record.model_dump(include={"engine", "revision", "overrides", "conditions", "proofs"})
        commit_bytes(root, path, EngineRecord(**own).as_bytes())


def logged_engines(root: Path) -> dict[Path, EngineRecord]:
    """Read the records in engines/. A damaged one is an error, since it could hide a conflict."""
    found = {}
    for name in filter(_LOG_NAME.fullmatch, list_folder(root / ENGINES)):
        path = root / ENGINES / name
        try:
            with open_stored(path) as file:
                found[path] = EngineRecord.parse(file.read(), root)
        except FileNotFoundError:  # another process is planning the dump anew
            continue
        except (ValueError, IsADirectoryError):
            raise DamagedError(
                f"{path} is damaged, so no engine can be checked against the one that wrote it: "
                "restore it from a copy, or move it away if the engine's settings have not changed"
            ) from None
        except OSError as error:
            raise_if_outage(error, path)
            raise HsdumpError(f"cannot read {path}: {error.strerror}") from None
    return found
