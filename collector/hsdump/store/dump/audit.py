"""Checking a dump's plan against itself, and its files against its records, before a run.

Only stamps and small tables are read, never states. `verify` adds the check of every byte.
"""

import contextlib
import functools
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from hsdump.common.errors import RESTORE, DamagedError, HsdumpError, is_the_machines_fault
from hsdump.common.outages import confirm_absent, exists, raise_if_outage
from hsdump.common.tasks import check_all
from hsdump.store.containers.checksums import Stamp
from hsdump.store.dump.engine_record import EngineRecord, logged_engines
from hsdump.store.dump.folder import Dump, require_planned
from hsdump.store.dump.image_places import check_places
from hsdump.store.dump.names import PLAN
from hsdump.store.dump.ownership import has_states
from hsdump.store.dump.plan import Plan
from hsdump.store.dump.plan_part import ORIGINS_SCHEMA
from hsdump.store.formats.base import Planned
from hsdump.store.states.conversation import Conversation, ImagePrompt, contents_hash
from hsdump.store.states.findings import Findings
from hsdump.store.states.stored import MismatchError

SHOWN_FAULTS = 10


class _LazyConversation(Conversation):
    """A conversation from the catalog. Its unit's tokens are read only on demand."""

    _hash: bytes
    _read_unit: Callable[[], dict[int, Conversation]]

    def __init__(
        self,
        index: int,
        id: str,
        token_hash: bytes,
        read_unit: Callable[[], dict[int, Conversation]],
    ) -> None:
        vars(self).update(index=index, id=id, _hash=token_hash, _read_unit=read_unit)

    @property
    def token_hash(self) -> bytes:
        return self._hash

    @property
    def input_ids(self) -> np.ndarray:
        return self._read_unit()[self.index].input_ids

    @property
    def loss_mask(self) -> np.ndarray:
        return self._read_unit()[self.index].loss_mask

    @property
    def image_prompt(self) -> ImagePrompt | None:
        return self._read_unit()[self.index].image_prompt


class CheckedPlan:
    """A plan whose files agree with each other. Any disagreement is a DamagedError.

    Parquet's checksums cover only the values. Comparing the files covers footers and part.json.
    """

    def __init__(self, root: Path) -> None:
        self._folder = root / PLAN
        with self._reading():
            self.plan = plan = Plan(root)
            self.num_units = len(plan.units)
            catalog = plan.catalog()
            self._ids = catalog["id"].combine_chunks()
            self._units = catalog["unit"].to_numpy()
            self._lengths = catalog["num_tokens"].to_numpy()
            sizes = np.bincount(self._units, minlength=self.num_units)
            self._require(np.array_equal(sizes, plan.units.num_conversations), "catalog and units")
            counted = len(catalog), self.num_units
            stated = plan.num_conversations, sum(part.num_units for part in plan.parts)
            self._require(counted == stated, "catalog and part.json")
            statuses: Counter[str] = Counter()
            for table in plan.ledger():
                statuses.update(table["status"].to_pylist())
            counts = Counter(plan.parts[-1].counts if plan.parts else {})
            self._require(statuses == counts, "ledger and part.json")
            self._hashes = plan.token_hashes()
            for name in ORIGINS_SCHEMA.names:  # a column at a time, to save memory
                plan.stored_origins([name])
            plan.num_kept()
            for table in plan.image_tables:
                check_places(table)
            self._members = np.argsort(self._units, kind="stable")
            self._starts = np.concatenate([[0], sizes.cumsum()])

    def list_unit(self, unit: int) -> dict[int, Conversation]:
        """Give a unit's conversations by index, without reading their tokens yet."""
        indexes = self._members[self._starts[unit] : self._starts[unit + 1]]
        read = functools.cache(lambda: {c.index: c for c in self.read_unit(unit)})
        ids, hashes = self._ids.take(indexes).to_pylist(), self._hashes[indexes].tolist()
        rows = zip(indexes.tolist(), ids, hashes, strict=True)
        return {index: _LazyConversation(index, id, hash, read) for index, id, hash in rows}

    def check_token_files(self, units: Sequence[int]) -> None:
        """Read the first and the last of these units in each file. Checksums guard the others."""
        for part in self.plan.parts:
            offsets = sorted(
                u - part.first_unit for u in units if 0 <= u - part.first_unit < part.num_units
            )
            last = {offset // part.units_per_file: offset for offset in offsets}
            first = {offset // part.units_per_file: offset for offset in reversed(offsets)}
            for offset in {*first.values(), *last.values()}:
                self.read_unit(part.first_unit + offset)

    def read_unit(self, unit: int) -> list[Conversation]:
        with self._reading():
            conversations = self.plan.read_unit(unit)
            found = [(unit, c.id, len(c), c.token_hash) for c in conversations]
            listed = [
                (self._units[i], self._ids[i].as_py(), self._lengths[i], self._hashes[i].tobytes())
                for i in (c.index for c in conversations)
            ]
            whole = len(found) == self.plan.units.num_conversations[unit]
            self._require(whole and found == listed, f"catalog and the tokens of unit {unit}")
        return conversations

    def _require(self, agree: bool, what: str) -> None:
        if not agree:
            raise DamagedError(f"{self._folder} is damaged (its {what} disagree): {RESTORE}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except HsdumpError:
            raise
        except Exception as error:  # a damaged footer gives other columns, of any name and type
            raise_if_outage(error, self._folder)
            if is_the_machines_fault(error):
                raise
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise DamagedError(f"{self._folder} is damaged ({cause}): {RESTORE}") from None


def audit(dump: Dump, units: Sequence[int], *, units_only: bool = False) -> None:
    """Raise DamagedError unless the records explain every file of these units.

    Files that belong to no unit are checked too, unless `units_only`. A missing file is no fault.
    """
    commits = dump.format.commits()  # before the plan, which a running job may extend
    plan = CheckedPlan(dump.root)
    require_planned(commits, plan.num_units)
    dump.format.check_records()
    logged_engines(dump.root)  # raises for a damaged record, before an engine is started
    plan.check_token_files(units)

    def check(unit: int) -> Findings:
        return audit_unit(dump, unit, commits.get(unit, []), plan.list_unit(unit), record)

    record, findings = EngineRecord.load(dump.root), Findings()
    for found in check_all(check, units, unit="unit"):
        findings.add(found)
    if not units_only:
        dump.format.check_folder(dump.plan, findings)
    if findings.contradicts_records and len(units) < plan.num_units:
        audit(dump, range(plan.num_units))  # blame the records only if no file at all agrees
    if findings.faults:
        confirm_absent(findings.missing)
        raise _refusal(dump.root, findings)
    if findings.num_agreeing:
        require_engine_record(dump.root)


def audit_unit(
    dump: Dump, unit: int, commits: Sequence[Path], planned: Planned, record: EngineRecord | None
) -> Findings:
    """Compare each of a unit's files with the plan: by its stamp, or else by its tables."""
    findings = Findings()
    settings_hash = dump.settings.hash_for_stamps(record) if record else None
    for path, conversations in dump.format.found_files(unit, commits, planned, findings):
        with findings.checking(path):
            try:
                stamp = Stamp.read(path)
                if not stamp:
                    dump.format.check_tables(path, conversations, record.norm if record else None)
                elif settings_hash and stamp.settings_hash != settings_hash:
                    raise MismatchError(f"{path} was made with other settings or another model")
                elif stamp.contents != contents_hash(conversations):
                    raise MismatchError(f"{path} holds other tokens than the plan has for it")
            except FileNotFoundError:
                if path.is_symlink():
                    raise
                continue  # another worker has just published it
            findings.num_agreeing += 1
    return findings


def require_engine_record(root: Path) -> None:
    path = root / EngineRecord.file_name
    if has_states(root) and not exists(path):
        raise DamagedError(
            f"{path} is missing: restore it from a copy, or have `hsdump run --output-dir "
            f"{shlex.quote(str(root))}` write it again, on a machine that can start the model"
        )


def describe_suspect_records(root: Path) -> str:
    return (
        f"no file agrees with dump.json, engine.json and plan/ in {root}, so one of those may be "
        "what is wrong. Restore them from a copy, or start again in another --output-dir"
    )


def _refusal(root: Path, findings: Findings) -> DamagedError:
    lines = [f"{root} holds files that its records do not explain, so nothing was dumped:"]
    lines += [f"  {fault}" for fault in findings.faults[:SHOWN_FAULTS]]
    if more := len(findings.faults[SHOWN_FAULTS:]):
        lines.append(f"  and {more:,} more, which `hsdump verify` lists")
    if findings.contradicts_records:
        lines.append(f"In fact {describe_suspect_records(root)}")
    elif findings.damaged or findings.mismatched:
        repair = f"hsdump verify --repair {shlex.quote(str(root))}"
        lines.append(f"Run `{repair}` to set them aside, then the same command to redo them")
    return DamagedError("\n".join(lines))
