"""teacher.json: in a dump of a trainer's format, what that trainer would get wrong by itself."""

from pathlib import Path
from typing import Self

from hsdump.store.dump.record import DumpRecord

STOCK_TEACHER = "teacher"  # the dump's teacher folder


class TeacherFlaw(DumpRecord):
    file_name = "teacher.json"
    if_damaged = "move it away, and run the command that made the dump"

    what: str  # completes "its trainer would"
    has_folder: bool = False  # whether the teacher folder makes it right

    def conflict(self, wanted: Self, root: Path) -> str | None:
        """Each run and export finds the flaw anew."""
        return None
