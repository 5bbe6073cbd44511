"""export.json: where an export came from. Its states are no finer than they were stored there."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from hsdump.config import Dtype
from hsdump.core.errors import DamagedError, UsageError
from hsdump.files.commit import commit_bytes

FILE_NAME = "export.json"


class Origin(BaseModel):
    source: str
    earlier_dtypes: list[Dtype]  # what the states have been stored as, oldest first

    @classmethod
    def load(cls, root: Path) -> "Origin | None":
        try:
            return cls.model_validate_json((root / FILE_NAME).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise DamagedError(
                f"{root / FILE_NAME} is damaged: delete it and export again"
            ) from None

    def claim(self, root: Path) -> None:
        """Record this origin, or check it against the recorded one. The source may have moved."""
        if not (root / FILE_NAME).exists():
            commit_bytes(root, root / FILE_NAME, self.model_dump_json(indent=2).encode() + b"\n")
        stored = self.load(root) or self
        if stored.earlier_dtypes != self.earlier_dtypes:
            raise UsageError(
                f"{root} was exported from {stored.source}, which stores its states in another "
                "type: use another --output-dir"
            )
