"""What `--reference` and `--teacher` draw their sample from, in a dump or a view's part of one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hsdump.dump.view import Member
from hsdump.reading.dump_source import DumpSource
from hsdump.states.stored import Stored


class MemberSource:
    def __init__(self, member: Member) -> None:
        self._all = DumpSource(member.dump.root)
        self.root, self.layers = member.dump.root, member.dump.settings.layers
        self._positions = np.arange(len(self._all))
        if member.indexes is not None:
            chosen = member.dump.plan().catalog(["id"])["id"].take(member.indexes)
            is_chosen = pc.is_in(pa.array(self._all.ids, pa.string()), chosen)
            self._positions = np.flatnonzero(is_chosen.to_numpy(zero_copy_only=False))
        self.lengths = self._all.lengths[self._positions]

    def __len__(self) -> int:
        return len(self._positions)

    def read(self, position: int) -> Stored:
        return self._all.read(int(self._positions[position]))
