"""A plan whose files are read in full and must agree with each other."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from hsdump.common.errors import RESTORE, DamagedError, HsdumpError, is_the_machines_fault
from hsdump.store.dump.image_places import check_places
from hsdump.store.dump.names import PLAN
from hsdump.store.dump.plan import Plan
from hsdump.store.states.conversation import Conversation
from hsdump.store.states.images import ImagePrompt


class _Listed(Conversation):
    """A conversation as the catalog has it. Its unit's tokens are read only if someone asks."""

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
    """Parquet's checksums cover the values. Comparing the files covers footers and part.json."""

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
            for table in plan.image_tables:
                check_places(table)
            self._members = np.argsort(self._units, kind="stable")
            self._starts = np.concatenate([[0], sizes.cumsum()])

    def list_unit(self, unit: int) -> dict[int, Conversation]:
        """By index, without reading tokens: those of a large dump take gigabytes."""
        indexes = self._members[self._starts[unit] : self._starts[unit + 1]]
        read = functools.cache(lambda: {c.index: c for c in self.read_unit(unit)})
        columns = (
            indexes.tolist(),
            self._ids.take(indexes).to_pylist(),
            self._hashes[indexes].tolist(),
        )
        return {
            index: _Listed(index, id, hash, read) for index, id, hash in zip(*columns, strict=True)
        }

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

    def _require(self, agree: bool, parties: str) -> None:
        if not agree:
            raise DamagedError(f"{self._folder} is damaged (its {parties} disagree): {RESTORE}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except HsdumpError:
            raise
        except Exception as error:  # a damaged footer gives other columns, of any name and type
            if is_the_machines_fault(error):
                raise
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise DamagedError(f"{self._folder} is damaged ({cause}): {RESTORE}") from None
