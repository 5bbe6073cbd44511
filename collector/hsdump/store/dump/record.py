"""The base of a dump's records: small JSON files that the first writer makes and others check."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel

from hsdump.common.commit import commit_bytes
from hsdump.common.errors import RESTORE, DamagedError, UsageError
from hsdump.common.outages import exists, read_if_present


class DumpRecord(BaseModel):
    file_name: ClassVar[str]
    if_damaged: ClassVar[str] = RESTORE

    @abstractmethod
    def conflict(self, wanted: Self, root: Path) -> str | None:
        """Return an error message if `wanted` cannot continue a folder with this record."""

    @classmethod
    def load(cls, root: Path) -> Self | None:
        """Return None if the file is missing. Raise DamagedError if it cannot be parsed."""
        path = root / cls.file_name
        try:
            data = read_if_present(path)
            return None if data is None else cls.parse(data, root)
        except (ValueError, KeyError, TypeError, IsADirectoryError):
            raise DamagedError(f"{path} is damaged: {cls.if_damaged}") from None

    @classmethod
    def parse(cls, data: bytes, root: Path) -> Self:
        return cls.model_validate_json(data)

    def as_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"

    def save(self, root: Path, *, replace: bool = False) -> bool:
        """Commit this record. Return False if another writer was first."""
        return commit_bytes(root, root / self.file_name, self.as_bytes(), replace=replace)

    def claim(self, root: Path) -> Self:
        """Save this record, or check it against the saved one. Return the saved one."""
        if not exists(root / self.file_name):
            self.save(root)
        stored = self.load(root) or self
        if message := stored.conflict(self, root):
            raise UsageError(message)
        return stored
