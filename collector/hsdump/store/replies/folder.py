"""The hidden folder beside an output file, which any number of workers fill without a lock.

A worker appends each outcome to a log of its own. When it has finished a unit, or must stop, it
commits a *pass*: the unit's last pass together with the new outcomes. The first writer of a pass
wins, and a row keeps its first final outcome, so no row is ever answered twice in the output.
The logs of a killed worker go into the next pass of whoever takes its units up.
"""

import contextlib
import gzip
import itertools
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from hsdump.common.commit import commit_bytes, make_folder, storage_errors
from hsdump.common.errors import DamagedError
from hsdump.common.outages import (
    list_folder,
    open_stored,
    raise_if_outage,
    read_if_present,
    refresh_name,
)
from hsdump.store.dump.names import PLAN
from hsdump.store.dump.plan import part_folder
from hsdump.store.replies.records import Outcome, ReplyCounts, ReplyPlan, ReplyRecord

PLAN_FILE, ROWS, UNUSABLE = "plan.json", "rows.gz", "unusable.gz"  # in a plan's folder
FROM_JOURNAL, WRITTEN = "journal.gz", "written"
_PASS_OR_LOG = re.compile(r"(\d+)\.(?:(\d+)\.gz|[0-9a-f]+\.log)")
_REMOVE = "restore it from a copy, or move it away to have its rows answered again"
_DAMAGE = FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, TypeError, KeyError


def folder_of(output: Path) -> Path:
    real = output.resolve()
    return real.with_name(f".{real.name}.replies")


def pack(values: Iterable[Any]) -> bytes:
    """Return JSON lines as one gzip member, which has a checksum. Members can be concatenated."""
    return pack_lines(map(json.dumps, values))


def pack_lines(lines: Iterable[str]) -> bytes:
    return gzip.compress("".join(line + "\n" for line in lines).encode(), 1)


class IndexSet:
    """A set of rows' indexes, at a bit each."""

    def __init__(self) -> None:
        self._bits = bytearray()

    def __contains__(self, index: int) -> bool:
        return index >> 3 < len(self._bits) and bool(self._bits[index >> 3] >> (index & 7) & 1)

    def add(self, index: int) -> None:
        self._bits.extend(bytes(max(0, (index >> 3) + 1 - len(self._bits))))
        self._bits[index >> 3] |= 1 << (index & 7)


class ReplyFolder:
    """A folder's newest plan and its outcomes, as far as one listing and this process know them."""

    def __init__(self, output: Path) -> None:
        self.output, self.root = output.absolute(), folder_of(output)
        numbers = [int(name) for name in list_folder(self.root / PLAN) if name.isdecimal()]
        self.num_plans = max(numbers, default=-1) + 1
        self._part = part_folder(self.root, self.num_plans - 1)
        self.plan = ReplyPlan(earlier=[n for n in list_folder(self.root) if n == FROM_JOURNAL])
        if numbers:
            with _reading(self._part / PLAN_FILE) as file:
                self.plan = ReplyPlan.model_validate_json(file.read())
        self._replies, self._writer = self._part / self.plan.identity, os.urandom(8).hex()
        self._num_passes: dict[int, int] = defaultdict(int)
        self.logs: dict[int, set[Path]] = defaultdict(set)  # of other processes, by unit
        self.refresh()

    @property
    def units(self) -> range:
        return range(len(self.plan.units))

    def is_begun(self, unit: int) -> bool:
        return self._num_passes[unit] > 0

    def rows(self, unit: int) -> list[dict[str, Any]]:
        offset, size, _ = self.plan.units[unit]
        with _reading(self._part / ROWS) as file:
            file.seek(offset)
            return list(map(json.loads, gzip.decompress(file.read(size)).splitlines()))

    def outcomes(self, unit: int) -> dict[int, Outcome]:
        """Return a unit's committed outcomes, by index."""
        while self._pass(unit, self._num_passes[unit]).exists():  # a stale "no" only costs work
            self._num_passes[unit] += 1
        passes = [self._last_pass(unit)] if self.is_begun(unit) else []
        return {outcome.index: outcome for outcome in self.read(passes)}

    def read(self, files: Iterable[Path | str], remedy: str = _REMOVE) -> Iterator[Outcome]:
        for name in files:
            with _reading(self.root / name, remedy) as raw, gzip.open(raw) as file:
                lines = map(json.loads, file)
                yield from (Outcome(**line) for line in lines if "counts" not in line)

    def earlier(self) -> Iterator[Outcome]:
        """Yield the outcomes under earlier plans. Only the final ones still hold."""
        return (outcome for outcome in self.read(self.plan.earlier) if outcome.is_final)

    def unanswered(self) -> Iterator[Outcome]:
        """Yield the outcome of each row that has a reason in place of an answer."""
        passes = [self._last_pass(unit) for unit in self.units if self.count([unit]).reasons]
        earlier = self.earlier() if self.plan.settled.reasons else ()
        unusable = self.read([self._part / UNUSABLE], ReplyRecord.if_damaged)
        every = itertools.chain(earlier, unusable, self.read(passes))
        return (outcome for outcome in every if outcome.reason)

    def committed_files(self) -> list[str]:
        passes = map(self._last_pass, filter(self.is_begun, self.units))
        return [*self.plan.earlier, *(str(path.relative_to(self.root)) for path in passes)]

    def count(self, units: Iterable[int], *, with_settled: bool = False) -> ReplyCounts:
        """Count these units' rows. This reads only the first line of each pass."""
        counts = self.plan.settled.model_copy(deep=True) if with_settled else ReplyCounts()
        for unit in units:
            counts.rows += self.plan.units[unit][2]
            if self.is_begun(unit):
                path = self._last_pass(unit)
                with _reading(path, _REMOVE) as raw, gzip.open(raw) as file:
                    header = json.loads(file.readline())
                    counts.merge(ReplyCounts.model_validate(header["counts"][path.name]))
        return counts

    def has_pending(self) -> bool:
        """Usually this takes only a few reads, since the last units are the last to be finished."""
        if not all(map(self.is_begun, self.units)):
            return True
        return any(self.count([unit]).pending for unit in reversed(self.units))

    def log(self, unit: int, outcomes: Sequence[Outcome]) -> None:
        """Make these outcomes outlast a kill, without committing them."""
        path = self._own_log(unit)
        with storage_errors(path):
            make_folder(path.parent)
            with path.open("ab") as file:
                file.write(pack(map(vars, outcomes)))
                file.flush()
                os.fsync(file.fileno())

    def commit(self, unit: int, own: Sequence[Outcome] = ()) -> dict[int, Outcome]:
        """Commit all of this process's outcomes, and the others' logs. Return the unit's."""
        logs = self.logs.get(unit, set())
        new = [*(outcome for path in sorted(logs) for outcome in _read_log(path)), *own]
        while True:
            known = self.outcomes(unit)
            final = {index: outcome for index, outcome in known.items() if outcome.is_final}
            merged = known | {o.index: o for o in sorted(new, key=lambda o: o.is_final)} | final
            if merged == known or self._commit_pass(unit, merged):
                break
            self.refresh()
        self.logs.pop(unit, None)
        for path in (*logs, self._own_log(unit)):
            with contextlib.suppress(OSError):
                path.unlink()
        return merged

    def mark_written(self, counts: ReplyCounts, output: os.stat_result) -> None:
        """Record that no row is pending, and that this version of the output has every answer."""
        data = f"{self._state(output)}\n{counts.model_dump_json()}".encode()
        commit_bytes(self.root, self.root / WRITTEN, data, replace=True)

    def counts_if_written(self) -> ReplyCounts | None:
        """Return the counts of `mark_written`, unless a pass or the output has changed since."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            state, counts = (read_if_present(self.root / WRITTEN) or b"").decode().split("\n")
            refresh_name(self.output)
            with self.output.open("rb") as file:  # opening asks the server, and `stat` may not
                is_current = state == self._state(os.fstat(file.fileno()))
            if is_current:
                return ReplyCounts.model_validate_json(counts)
        return None

    def _state(self, output: os.stat_result) -> str:
        facts = [self.plan.identity, self.committed_files(), output.st_size, output.st_mtime_ns]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    def _commit_pass(self, unit: int, outcomes: dict[int, Outcome]) -> bool:
        counts, ordered = ReplyCounts(), [outcomes[index] for index in sorted(outcomes)]
        for outcome in ordered:
            counts.add(outcome)
        path = self._pass(unit, self._num_passes[unit])
        data = pack([{"counts": {path.name: counts.model_dump()}}, *map(vars, ordered)])
        won = commit_bytes(self.root, path, data)
        self._num_passes[unit] += 1
        return won

    def refresh(self) -> None:
        """Learn what other processes have written under this plan."""
        for match in filter(None, map(_PASS_OR_LOG.fullmatch, list_folder(self._replies))):
            unit = int(match[1])
            if match[2]:
                self._num_passes[unit] = max(self._num_passes[unit], int(match[2]) + 1)
            elif self._writer not in match[0]:
                self.logs[unit].add(self._replies / match[0])

    def _pass(self, unit: int, number: int) -> Path:
        return self._replies / f"{unit}.{number}.gz"

    def _last_pass(self, unit: int) -> Path:
        return self._pass(unit, self._num_passes[unit] - 1)

    def _own_log(self, unit: int) -> Path:
        return self._replies / f"{unit}.{self._writer}.log"


def _read_log(path: Path) -> Iterator[Outcome]:
    """Yield the outcomes of a log's whole members. A kill may have cut the last one short."""
    with contextlib.suppress(FileNotFoundError, zlib.error):  # another worker may have committed it
        data = path.read_bytes()
        while data:
            member = zlib.decompressobj(wbits=31)
            lines, data = member.decompress(data).splitlines(), member.unused_data
            if member.eof:
                yield from (Outcome(**json.loads(line)) for line in lines)


@contextlib.contextmanager
def _reading(path: Path, remedy: str = ReplyRecord.if_damaged) -> Iterator[BinaryIO]:
    """Open a file, and report a failure in the block as damage or as an outage."""
    try:
        with open_stored(path) as file:
            yield file
    except _DAMAGE:
        raise DamagedError(f"{path} is missing or damaged: {remedy}") from None
    except OSError as error:
        raise_if_outage(error, path)
        raise
