"""The committed conversations of a dump. Opening reads the plan's tables, and no state."""

from functools import cached_property
from pathlib import Path

import numpy as np

from hsdump.core.errors import DamagedError
from hsdump.dump.folder import Dump
from hsdump.formats.base import Place
from hsdump.reading.states import StateReader
from hsdump.states.stored import Stored


class DumpSource:
    def __init__(self, root: Path) -> None:
        dump = Dump(root)
        self.root, self.settings, self.layers = dump.root, dump.settings, dump.settings.layers
        self._reader = StateReader(dump)
        survey = dump.survey()
        self._plan, self._hashes = survey.plan, survey.plan.token_hashes()
        catalog = self._plan.catalog(["id", "unit", "num_tokens"])
        # Arrays, not lists: forked workers would each copy the pages of a million Python objects.
        self._ids, self._units = catalog["id"].combine_chunks(), catalog["unit"].to_numpy()
        self._indexes = np.flatnonzero(survey.dumped | survey.lost)  # reading a lost one says so
        self.lengths = catalog["num_tokens"].to_numpy()[self._indexes].astype(np.int64)

    def __len__(self) -> int:
        return len(self._indexes)

    @cached_property
    def ids(self) -> list[str]:
        return list(self._ids.take(self._indexes).to_pylist())

    def read(self, position: int) -> Stored:
        index = int(self._indexes[position])
        unit, name = int(self._units[index]), self._ids[index].as_py()
        if not self._reader.dump.format.holds_masks:
            return self._reader.read_planned(unit, self._plan.read_conversation(unit, index))
        stored = self._reader.read(Place(unit, index, name))
        if not stored.has_tokens(self._hashes[index].tobytes()):
            raise DamagedError(
                f"{stored.path} differs from the plan in the ids or mask of {name!r}"
            )
        return stored
