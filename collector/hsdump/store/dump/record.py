"""A small JSON file that its first writer makes, and that everyone after must agree with."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel

from hsdump.common.commit import commit_bytes
from hsdump.common.errors import RESTORE, DamagedError, UsageError


class DumpRecord(BaseModel):
    file_name: ClassVar[str]
    if_damaged: ClassVar[str] = RESTORE

    @abstractmethod
    def conflict(self, wanted: Self, root: Path) -> str | None:
        """The error message, if a folder with this record cannot go on as `wanted`."""

    @classmethod
    def load(cls, root: Path) -> Self | None:
        path = root / cls.file_name
        try:
            return cls.parse(path.read_bytes(), root)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, IsADirectoryError):
            raise DamagedError(f"{path} is damaged: {cls.if_damaged}") from None

    @classmethod
    def parse(cls, data: bytes, root: Path) -> Self:
        return cls.model_validate_json(data)

    def as_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"

    def save(self, root: Path, *, replace: bool = False) -> bool:
        """Return whether the file is now this one, and not an earlier writer's."""
        return commit_bytes(root, root / self.file_name, self.as_bytes(), replace=replace)

    def claim(self, root: Path) -> Self:
        """Save this record, or check it against the saved one. Return the saved one."""
        if not (root / self.file_name).exists():
            self.save(root)
        stored = self.load(root) or self
        if message := stored.conflict(self, root):
            raise UsageError(message)
        return stored
