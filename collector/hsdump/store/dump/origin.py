"""export.json: where an export came from. Its states are no finer than they were stored there."""

from pathlib import Path
from typing import Self

from hsdump.store.codecs import CodecName
from hsdump.store.dump.record import DumpRecord


class Origin(DumpRecord):
    file_name = "export.json"
    if_damaged = "move it away and export again"

    source: str
    earlier_dtypes: list[CodecName]  # what the states have been stored as, oldest first

    def conflict(self, wanted: Self, root: Path) -> str | None:
        if self.earlier_dtypes == wanted.earlier_dtypes:  # the source itself may have moved
            return None
        return (
            f"{root} was exported from {self.source}, which stores its states in another type: "
            "use another --output-dir"
        )
